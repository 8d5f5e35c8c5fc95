"""What a model makes of each segment of a batch, for losses such as DPO's, KTO's and a reward model's."""

from typing import Any

from .._load.batch import Batch
from .._pack.formats import IGNORED, shift_left
from .._util.arguments import require
from .._util.keywords import takes
from .._util.tensors import as_array, like
from ..errors import ArgumentError
from . import models, sharing


@takes()
def log_probs(model: Any, batch: Batch) -> Any:
    """Runs a language model, and returns the log-probability of each segment's trained tokens, with gradients.

    `log_probs(model, batch)[batch.pairs]` has a row for each pair: the chosen reply's, and the rejected one's.

    Raises `ValueError` unless the batch is a `Loader`'s in the `hf` format, and `MismatchError` if it has shared
    prefixes and the model's configuration rules those out.
    """
    torch = require("torch", "torch")
    inputs = _inputs(model, batch)
    labels = as_array(batch["labels"])
    logits = models.logits_at(model, inputs, shift_left(labels, IGNORED) != IGNORED)
    targets = like(logits, labels[:, 1:])
    is_trained = targets != IGNORED
    losses = torch.nn.functional.cross_entropy(logits.float(), targets[is_trained], reduction="none")
    by_token = losses.new_zeros(labels.shape)
    by_token[:, 1:][is_trained] = -losses
    return batch.sum_by_segment(by_token)


@takes()
def rewards(model: Any, batch: Batch) -> Any:
    """Runs a model with one label, and returns its score at each segment's last token, with gradients.

    It takes what `AutoModelForSequenceClassification` gives, which by itself would score only the end of each row.
    It raises what `log_probs` does, and `ValueError` for a model with several labels.
    """
    scores = models.token_outputs(model, _inputs(model, batch))
    if scores.shape[2] != 1:
        raise ArgumentError(f"a reward model has one output, and this has {scores.shape[2]}. Load it with num_labels=1")
    return batch.last_by_segment(scores[..., 0]).float()


def _inputs(model: Any, batch: Batch) -> dict[str, Any]:
    if not isinstance(batch, Batch) or batch._style.format != "hf":
        raise ArgumentError("batch must be a Loader's own, in the hf format. It is moved to the model's device here")
    if batch._style.tree_mask:
        sharing.refuse_unfit_model(model, batch._rows.seq_len, batch._style.tree_mask)
    return models.inputs_for(model, batch)
