"""A batch's rows, and the fields that show them to a model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Int64Array
from .._util.text import counted
from ..options import ReturnTensors, RowFormat, TreeMask
from .formats import FLAT_FORMATS, IGNORE_INDEX, Mask, formatted

# The fields, of any format, that say where the segments of attention are.
BOUNDARY_FIELDS = frozenset(
    ["cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "doc_lens", "max_doc_lens"]
)
# Each target of a segment that has n of them weighs 1 over n to this power.
WEIGHT_POWERS = {"token": 0.0, "sample": 1.0, "sqrt": 0.5}
# With a cache, which is the default of most models, transformers ignores the boundaries.
WITHOUT_CACHE = {"use_cache": False}


class BatchStyle(NamedTuple):
    """The form in which a batch shows its rows."""

    format: RowFormat
    padding_free: bool
    seq_idx: bool
    return_tensors: ReturnTensors
    tree_mask: TreeMask | None = None
    """None where the rows share no prefixes."""
    has_boundaries: bool = True
    """Whether a row may hold documents that must not see each other."""


class BatchRows(NamedTuple):
    """A batch's rows in the `hf` form, from which every other follows."""

    arrays: Int64Array
    """Ids, labels and positions, each with a row along its first axis."""
    bounds: NDArray[np.int32]
    """The segments of attention, over the rows taken one after another."""
    ends: Int64Array
    """Where each row's padding starts."""

    @classmethod
    def of_one_row(cls, arrays: Int64Array) -> "BatchRows":
        return cls(arrays, bounds_of(arrays[2]), np.array([arrays.shape[2]]))

    @property
    def seq_len(self) -> int:
        return int(self.arrays.shape[2])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.ends), self.seq_len

    def __repr__(self) -> str:
        tokens = counted(int(self.ends.sum()), "token")
        return f"<BatchRows {counted(len(self.ends), 'row')} of {self.seq_len:,}, {tokens} before the padding>"

    def part(self, first: int, count: int) -> "BatchRows":
        rows = slice(first, first + count)
        start = rows.start * self.seq_len
        end = rows.stop * self.seq_len
        bounds = self.bounds[(self.bounds >= start) & (self.bounds <= end)] - np.int32(start)
        return BatchRows(self.arrays[:, rows], bounds, self.ends[rows])

    def joined(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns values that have these rows as their last two axes, as one long row without the padding.

        A model cannot take an empty row, so rows of nothing but padding leave a segment.
        """
        ends = self.ends if self.ends.any() else [self.bounds[1]]
        return np.concatenate([values[..., row : row + 1, :end] for row, end in enumerate(ends)], axis=-1)

    def without_padding(self) -> "BatchRows":
        return BatchRows.of_one_row(self.joined(self.arrays))

    def padded_to_multiple(self, count: int) -> "BatchRows":
        """Returns this one long row with a last, untrained segment that makes `count` divide its length."""
        positions = np.arange(-self.seq_len % count)
        ids = np.full_like(positions, self.arrays[0, 0, -1])
        labels = np.full_like(positions, IGNORE_INDEX)
        padding = np.stack([ids, labels, positions])[:, None]
        return BatchRows.of_one_row(np.concatenate([self.arrays, padding], axis=2))

    def fields(self, style: BatchStyle, find_tokens: Callable[[], Mask]) -> dict[str, Any]:
        """Returns the arrays and numbers that a model takes. `find_tokens` is as for `formatted`."""
        fields: dict[str, Any] = formatted(style.format, self.arrays, find_tokens)
        if style.format in FLAT_FORMATS and not style.tree_mask:
            fields |= attention_fields(self.bounds)
        elif style.format == "olmo":
            fields["max_doc_lens"] = fields["doc_lens"].max(axis=1).tolist()
        if style.seq_idx:
            fields["seq_idx"] = seq_idx_of(self.bounds, len(self.ends))
        if style.format == "hf":
            fields |= WITHOUT_CACHE
        return fields


def bounds_of(position_ids: Int64Array) -> NDArray[np.int32]:
    """Returns where each segment of attention starts, and where the last one ends."""
    return np.append(np.flatnonzero(position_ids == 0), position_ids.size).astype(np.int32)


def attention_fields(bounds: NDArray[np.int32]) -> dict[str, Any]:
    longest = int((bounds[1:] - bounds[:-1]).max())
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}


def seq_idx_of(bounds: NDArray[np.int32], row_count: int) -> NDArray[np.int32]:
    """Returns the number, within its row, of each token's segment of attention."""
    starts = bounds[:-1]
    first_in_row = starts.searchsorted(starts - starts % (bounds[-1] // row_count))
    numbers = (np.arange(len(starts)) - first_in_row).astype(np.int32)
    return np.repeat(numbers, np.diff(bounds)).reshape(row_count, -1)
