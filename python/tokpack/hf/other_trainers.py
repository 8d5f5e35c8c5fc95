"""Guards transformers' own `Trainer`, and those built on it such as TRL's, when they read tokpack's rows."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from .._pack.formats import IGNORE_INDEX
from .._store.pairs import refuse_plain_loss
from .._util.arguments import require
from .._util.frameworks import Rows
from .._util.tensors import as_array
from ..errors import ArgumentError
from . import models
from .calling import PACK_AS_HF
from .preparation import prepare

# Two documents in a row, each with a prompt that is not trained.
SAMPLE_IDS = [5, 6, 7, 8, 9, 10, 11, 12]
SAMPLE_LABELS = [IGNORE_INDEX, IGNORE_INDEX, 7, 8, IGNORE_INDEX, IGNORE_INDEX, IGNORE_INDEX, 12]
SAMPLE_LENGTHS = [4, 4]
USE_COLLATOR = "Pass data_collator=tokpack.hf.Collator(), or give a Loader to tokpack.hf.Trainer"
USE_OTHER_TRAINER = "The rows of to_hf() are for TRL's SFTTrainer. Otherwise give a Loader to tokpack.hf.Trainer"

# For each trainer, the rows, models and collators that have been found to suit each other.
_guarded: WeakKeyDictionary[Any, set[tuple[Rows, int, int]]] = WeakKeyDictionary()


def guard(trainer: Any, rows: Rows) -> None:
    """Prepares a trainer's model for packed rows. Raises `ValueError` if its loss or its collator would spoil them."""
    setting = rows, id(trainer.model), id(trainer.data_collator)
    if setting in _guarded.setdefault(trainer, set()):
        return
    has_loss = has_own_loss(trainer, require("transformers", "trainer").Trainer)
    if not has_loss:
        refuse_plain_loss(rows.bad_answers)
    if not hasattr(trainer, "_signature_columns"):
        # It is still being made. It reads the rows again before its first step.
        return
    if rows.format == "hf" and models.nested_models(trainer.model):
        # The trainer would remove the positions if the model's `forward` does not name them, as in Mamba and Bloom.
        trainer._set_signature_columns_if_needed()
        trainer._signature_columns.append("position_ids")
    if rows.format == "trl":
        _check_trl_settings(trainer.args, rows)
    if rows.format == "shifted" and models.nested_models(trainer.model) and not has_loss:
        raise ArgumentError(f"the model would shift these labels a second time. {PACK_AS_HF}")
    if rows.format in ("hf", "trl"):
        _check_collator(trainer, rows)
    # tokpack's own trainer may have been told not to.
    if getattr(trainer, "_prepares", True):
        prepare(trainer.model)
    _guarded[trainer].add(setting)


def has_own_loss(trainer: Any, base: Any) -> bool:
    """Returns whether a trainer has another loss than that of the class `base`."""
    return trainer.compute_loss_func is not None or type(trainer).compute_loss is not base.compute_loss


def _check_trl_settings(args: Any, rows: Rows) -> None:
    """Raises `ValueError` if TRL has packed or cut the rows again, which loses the lengths of their documents."""
    if (getattr(args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset"):
        return
    if getattr(args, "packing", False) or (getattr(args, "max_length", None) or rows.seq_len) < rows.seq_len:
        raise ArgumentError(
            f"these rows of {rows.seq_len:,} tokens are already packed, and TRL would pack or cut them again. "
            "Give SFTConfig packing=False, max_length=None, dataset_kwargs={'skip_prepare_dataset': True}"
        )


def _check_collator(trainer: Any, rows: Rows) -> None:
    """Has the trainer collate a sample row, and raises `ValueError` if its labels or its boundaries are then lost."""
    row: dict[str, Any] = {"input_ids": SAMPLE_IDS, "labels": SAMPLE_LABELS}
    if rows.format == "trl":
        row["seq_lengths"] = SAMPLE_LENGTHS
    else:
        row["position_ids"] = np.concatenate([np.arange(length) for length in SAMPLE_LENGTHS])
        row = {name: np.array(values) for name, values in row.items()}
    collate = trainer._get_collator_with_removed_columns(trainer.data_collator)
    try:
        batch = dict(collate([row]))
    except Exception:  # A collator that needs more than this sample is the user's own, and shows its errors itself.
        return

    name = getattr(trainer.data_collator, "__name__", type(trainer.data_collator).__name__)
    cure = USE_OTHER_TRAINER if rows.format == "trl" else USE_COLLATOR
    if (
        "labels" in batch
        and (as_array(batch["labels"]) != IGNORE_INDEX).sum() > (np.array(SAMPLE_LABELS) != IGNORE_INDEX).sum()
    ):
        raise ArgumentError(
            f"the trainer's {name} replaces the labels, so prompts and padding would be trained. {cure}"
        )
    if rows.has_boundaries and (fault := _lost_boundaries(batch)):
        raise ArgumentError(f"the trainer's {name} {fault}, so packed documents would see each other. {cure}")


def _lost_boundaries(batch: dict[str, Any]) -> str | None:
    """Says how the collated sample has lost the boundary between its documents, if it has."""
    mask_axes = getattr(batch.get("attention_mask"), "ndim", 0)
    if mask_axes:
        return "adds an attention_mask" if mask_axes == 2 else None
    if "position_ids" not in batch:
        return "gives the model no position_ids"
    has_all_starts = (as_array(batch["position_ids"]) == 0).sum() >= len(SAMPLE_LENGTHS)
    return None if has_all_starts else "numbers the positions anew"
