"""Each trainer's form of a row. All follow from the `hf` form, for one row or for many along the first axis."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Int64Array
from ..options import RowFormat

IGNORE_INDEX = -100
# The formats whose batches have flash attention's fields or a tree's mask, and can go without padding.
FLAT_FORMATS = ("hf", "shifted")

Item = dict[str, NDArray[Any]]
Mask = NDArray[np.bool_]


def segment_lengths(position_ids: Int64Array) -> NDArray[np.int32]:
    """Returns the lengths of the pieces and stretches of padding, over all rows."""
    return np.diff(np.flatnonzero(position_ids == 0), append=position_ids.size).astype(np.int32)


def shift_left(values: Int64Array, last: int) -> Int64Array:
    shifted = np.empty_like(values)
    shifted[..., :-1] = values[..., 1:]
    shifted[..., -1] = last
    return shifted


def _per_row(position_ids: Int64Array, values: NDArray[np.int32], width: int | None, fill: int) -> NDArray[np.int32]:
    """Puts a value for each segment at the front of its row, and fills the rows up."""
    counts = (position_ids == 0).sum(axis=-1, keepdims=True)
    is_used = np.arange(counts.max(initial=0) if width is None else width) < counts
    table = np.full(is_used.shape, fill, np.int32)
    table[is_used] = values
    return table


def _hf(input_ids: Int64Array, labels: Int64Array, position_ids: Int64Array) -> Item:
    return {"input_ids": input_ids, "labels": labels, "position_ids": position_ids}


def _shifted(input_ids: Int64Array, labels: Int64Array, position_ids: Int64Array) -> Item:
    return _hf(input_ids, shift_left(labels, IGNORE_INDEX), position_ids)


def _megatron(input_ids: Int64Array, labels: Int64Array, position_ids: Int64Array) -> Item:
    seq_len = input_ids.shape[-1]
    starts = (np.flatnonzero(position_ids == 0) % seq_len).astype(np.int32)
    return {
        "tokens": input_ids,
        # Megatron looks every label up in the vocabulary, so even untrained ones are real ids.
        "labels": shift_left(input_ids, 0),
        "loss_mask": (shift_left(labels, IGNORE_INDEX) != IGNORE_INDEX).astype(np.float32),
        "position_ids": position_ids,
        "cu_seqlens": _per_row(position_ids, starts, seq_len + 1, seq_len),
        "max_seqlen": np.asarray(position_ids.max(axis=-1) + 1, np.int32),
    }


def _olmo(input_ids: Int64Array, labels: Int64Array, position_ids: Int64Array) -> Item:
    doc_lens = _per_row(position_ids, segment_lengths(position_ids), None, 0)
    return {"input_ids": input_ids, "label_mask": labels != IGNORE_INDEX, "doc_lens": doc_lens}


def _maxtext(input_ids: Int64Array, labels: Int64Array, position_ids: Int64Array, is_token: Mask) -> Item:
    targets = shift_left(labels, IGNORE_INDEX)
    is_trained = targets != IGNORE_INDEX
    segmentation = (position_ids == 0).cumsum(axis=-1)
    fields = {
        "inputs": input_ids,
        "inputs_position": position_ids * is_token,
        "inputs_segmentation": segmentation * is_token,
        "targets": targets * is_trained,
        "targets_position": position_ids * is_token,
        "targets_segmentation": segmentation * is_trained,
    }
    return {name: values.astype(np.int32) for name, values in fields.items()}


FORMATTERS = {"hf": _hf, "shifted": _shifted, "megatron": _megatron, "olmo": _olmo}


def formatted(format: RowFormat, arrays: Int64Array, find_tokens: Callable[[], Mask]) -> Item:
    """Returns ids, labels and positions in a trainer's form.

    `find_tokens` gives a mask that is false on padding. It is called only for a format that shows that.
    """
    input_ids, labels, position_ids = arrays[0], arrays[1], arrays[2]
    if format == "maxtext":
        return _maxtext(input_ids, labels, position_ids, find_tokens())
    return FORMATTERS[format](input_ids, labels, position_ids)


class FormatKeys(NamedTuple):
    """Where a format has its ids, and how it says which tokens are trained."""

    ids: str
    trained: str
    untrained_value: int
    is_shifted: bool


KEYS: dict[RowFormat, FormatKeys] = {
    "hf": FormatKeys("input_ids", "labels", IGNORE_INDEX, is_shifted=False),
    "shifted": FormatKeys("input_ids", "labels", IGNORE_INDEX, is_shifted=True),
    "megatron": FormatKeys("tokens", "loss_mask", 0, is_shifted=True),
    "olmo": FormatKeys("input_ids", "label_mask", 0, is_shifted=False),
    "maxtext": FormatKeys("inputs", "targets_segmentation", 0, is_shifted=True),
}
