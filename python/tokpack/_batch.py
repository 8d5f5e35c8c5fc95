"""One rank's rows for one step, as a model takes them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._arguments import choice, integer, require
from ._arrays import Int64Array
from ._formats import FORMATS, IGNORED, shift_left

# The formats whose batches have flash attention's fields, and can go without padding.
FLAT_FORMATS = ("hf", "shifted")


class Style(NamedTuple):
    format: str
    padding_free: bool
    return_tensors: str


class Rows(NamedTuple):
    arrays: Int64Array
    """Ids, labels and positions, each with a row along its first axis."""
    bounds: NDArray[np.int32]
    """The segments of attention, over the rows taken one after another."""
    ends: Int64Array
    """Where each row's padding starts."""

    def part(self, first: int, count: int) -> "Rows":
        start, end = (at * self.arrays.shape[2] for at in (first, first + count))
        bounds = self.bounds[(self.bounds >= start) & (self.bounds <= end)] - np.int32(start)
        return Rows(self.arrays[:, first : first + count], bounds, self.ends[first : first + count])

    def without_padding(self) -> "Rows":
        """One long row. A model cannot take an empty one, so rows of nothing but padding leave a segment of it."""
        ends = self.ends if self.ends.any() else np.array([self.bounds[1]])
        joined = np.concatenate([self.arrays[:, row : row + 1, :end] for row, end in enumerate(ends)], axis=2)
        return Rows(joined, bounds_of(joined[2]), np.array([joined.shape[2]]))


def bounds_of(position_ids: Int64Array) -> NDArray[np.int32]:
    return np.append(np.flatnonzero(position_ids == 0), position_ids.size).astype(np.int32)


def attention_fields(bounds: NDArray[np.int32]) -> dict[str, Any]:
    longest = int((bounds[1:] - bounds[:-1]).max())
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}


def as_tensors(fields: dict[str, Any]) -> dict[str, Any]:
    from_numpy = require("torch", "torch").from_numpy
    return {name: from_numpy(value) if isinstance(value, np.ndarray) else value for name, value in fields.items()}


class Batch(dict[str, Any]):
    """A dict for the model. In the `hf` format it has the four fields that keep flash attention within documents."""

    step: int
    """Its number in the run, from 0."""
    _rows: Rows
    _style: Style
    _targets: int | Callable[[], int]

    @classmethod
    def _of(cls, rows: Rows, style: Style, step: int, targets: int | Callable[[], int]) -> "Batch":
        shown = rows.without_padding() if style.padding_free else rows
        fields: dict[str, Any] = FORMATS[style.format](*shown.arrays)
        if style.format in FLAT_FORMATS:
            fields |= attention_fields(shown.bounds)
        elif style.format == "olmo":
            fields["max_doc_lens"] = fields["doc_lens"].max(axis=1).tolist()
        batch = cls(as_tensors(fields) if style.return_tensors == "pt" else fields)
        batch.step, batch._rows, batch._style, batch._targets = step, rows, style, targets
        return batch

    @property
    def global_targets(self) -> int:
        """The trained tokens of this step, on all ranks together. It is worked out here, with no communication."""
        if callable(self._targets):
            self._targets = self._targets()
        return self._targets

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_targets": self.global_targets}

    def to(self, device: Any, non_blocking: bool = False) -> dict[str, Any]:
        """The fields, with their tensors on `device`. Take micro-batches and context slices first."""
        tensors = as_tensors(self).items()
        return {
            name: each.to(device, non_blocking=non_blocking) if hasattr(each, "to") else each for name, each in tensors
        }

    def micro_batches(self, size: int) -> list["Batch"]:
        """Batches of `size` rows each. `size` must divide this rank's rows."""
        count = len(self._rows.ends)
        if count % integer("size", size, least=1):
            raise ValueError(f"size {size} must divide this rank's {count} rows")
        return [
            Batch._of(self._rows.part(first, size), self._style, self.step, self._targets)
            for first in range(0, count, size)
        ]

    def context_slice(self, rank: int, size: int, layout: str = "contiguous") -> dict[str, Any]:
        """One of `size` parts of every row, for context parallelism.

        A slice cannot shift its own labels, so in the `hf` format it also has `shift_labels`. The segment lengths
        stay those of the whole rows. `"zigzag"` is Megatron's layout, which evens out the work of causal attention:
        of `2 * size` parts, a rank gets one from each end.
        """
        rank = integer("rank", rank, most=integer("size", size, least=1) - 1)
        parts = (
            [rank]
            if choice("layout", layout, ("contiguous", "zigzag")) == "contiguous"
            else [rank, 2 * size - 1 - rank]
        )
        rows, style, count = self._rows, self._style, size * len(parts)
        if style.padding_free:
            joined = rows.without_padding().arrays
            filler = np.arange(-joined.shape[2] % count)
            padding = np.stack([np.full_like(filler, joined[0, 0, -1]), np.full_like(filler, IGNORED), filler])
            joined = np.concatenate([joined, padding[:, None]], axis=2)
            rows = Rows(joined, bounds_of(joined[2]), np.array([joined.shape[2]]))
        if rows.arrays.shape[2] % count:
            raise ValueError(f"seq_len {rows.arrays.shape[2]} cannot be cut into {count} equal parts")
        fields = dict(Batch._of(rows, Style(style.format, False, "np"), self.step, 0))
        if style.format == "hf":
            fields["shift_labels"] = shift_left(fields["labels"], IGNORED)
        for name in fields.keys() & {
            "input_ids",
            "tokens",
            "labels",
            "shift_labels",
            "position_ids",
            "loss_mask",
            "label_mask",
        }:
            chunks = np.split(fields[name], count, axis=1)
            fields[name] = np.concatenate([chunks[part] for part in parts], axis=1)
        return as_tensors(fields) if style.return_tensors == "pt" else fields
