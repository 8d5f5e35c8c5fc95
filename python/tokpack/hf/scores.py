"""What a model makes of each segment of a batch, for losses such as DPO's, KTO's and a reward model's."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._load.batch import Batch
from .._load.rows import BatchStyle
from .._pack.formats import IGNORED, shift_left
from .._pack.trees import starts_a_branch
from .._util.arguments import boolean, require
from .._util.arrays import Int64Array
from .._util.keywords import takes
from .._util.tensors import as_array, like, sums_by_group
from ..errors import ArgumentError
from . import models, probe, sharing
from .separation import segment_numbers


@takes()
def log_probs(model: Any, batch: Mapping[str, Any], *, check_separation: bool = True) -> Any:
    """Runs a language model, and returns the log-probability of each segment's trained tokens, with gradients.

    `log_probs(model, batch)[batch.pairs]` has a row for each pair: the chosen reply's, and the rejected one's.
    For a `Collator`'s batch of pairs, that is `log_probs(model, batch).view(-1, 2)`.

    Args:
        model: A PyTorch model that takes the batch's fields as keywords, and returns logits.
        batch: From a `Loader` or a `Collator`, in the `hf` format. It is moved to the model's device.
        check_separation: Run `hf.check_separation` the first time that the model gets packed rows.

    Raises:
        MismatchError: The model would get these rows wrong.
    """
    torch = require("torch", "torch")
    segments = _segments(batch)
    inputs = _inputs(model, batch, segments, check_separation)
    labels = as_array(batch["labels"])
    next_labels = shift_left(labels, IGNORED)
    has_target = next_labels != IGNORED
    logits = models.logits_at(model, inputs, has_target)
    targets = like(logits, next_labels[has_target])
    losses = torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")
    owners = shift_left(segments, -1)[has_target]
    return sums_by_group(-losses, owners >= 0, owners, int(segments.max()) + 1)


@takes()
def rewards(model: Any, batch: Batch, *, check_separation: bool = True) -> Any:
    """Runs a decoder with one label, and returns each segment's score, with gradients.

    It takes what `AutoModelForSequenceClassification` gives, which by itself would score only the end of each row.
    As in that model, the score is at the last token that is not its `pad_token_id`.

    Its arguments are those of `log_probs`, but the batch must be a `Loader`'s.
    Raises `ValueError` for an encoder or for several labels, and `MismatchError` as `log_probs` does.
    """
    if not isinstance(batch, Batch):
        raise ArgumentError("batch must be a Loader's own, which knows where each document ends")
    segments = _segments(batch)
    scores = models.token_scores(model, _inputs(model, batch, segments, check_separation))
    if scores.shape[2] != 1:
        raise ArgumentError(f"a reward model has one output, and this has {scores.shape[2]}. Load it with num_labels=1")
    is_padding = as_array(batch["input_ids"]) == getattr(models.config_of(model), "pad_token_id", None)
    return scores.flatten()[like(scores, _scored_places(segments.ravel(), is_padding.ravel()))].float()


def _scored_places(segments: Int64Array, is_padding: Any) -> Int64Array:
    """Returns the place of each segment's last token that is no padding, or else of its first."""
    numbers, firsts = np.unique(segments, return_index=True)
    places: Int64Array = firsts[numbers >= 0]
    candidates = np.flatnonzero((segments >= 0) & ~is_padding)
    np.maximum.at(places, segments[candidates], candidates)
    return places


def _segments(batch: Mapping[str, Any]) -> Int64Array:
    is_hf = batch._style.format == "hf" if isinstance(batch, Batch) else isinstance(batch, Mapping)
    if not is_hf or "input_ids" not in batch or not (isinstance(batch, Batch) or "labels" in batch):
        raise ArgumentError("batch must be a Loader's or a Collator's, in the hf format and with its labels")
    return segment_numbers(batch)


def _inputs(model: Any, batch: Mapping[str, Any], segments: Int64Array, check_separation: bool) -> dict[str, Any]:
    """Returns what to pass to the model. Raises `MismatchError` if it would get that wrong."""
    ids = as_array(batch["input_ids"])
    mask = sharing.mask_kind(batch)
    if mask or ("position_ids" in batch and starts_a_branch(as_array(batch["position_ids"])).any()):
        sharing.refuse_unfit_model(model, ids.shape[1], mask)
    inputs = models.inputs_for(model, batch)

    def small_batch() -> dict[str, Any]:
        style = BatchStyle("hf", len(ids) == 1 and not mask, "seq_idx" in batch, "np", mask)
        small = probe.batch_of(ids, style, len(ids))
        fields = {name: small[name] for name in small if name in inputs or name == "labels"}
        return small._with_fields(fields | ({"use_cache": inputs["use_cache"]} if "use_cache" in inputs else {}))

    is_packed = bool(mask) or (segments.max(axis=1) > segments[:, 0]).any()
    if boolean("check_separation", check_separation) and is_packed:
        # Other ranks may have nothing packed yet, and DDP's wrapper would wait for them.
        probe.check_once(models.without_ddp(model), mask, small_batch)
    return inputs
