"""Cuts a batch's fields as they are now, so that what a user has added or replaced is kept."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._pack.batch_rows import BOUNDARY_FIELDS, BatchRows
from .._pack.trees import block_mask, is_block_mask
from .._util.arrays import Int64Array
from .._util.tensors import as_array, extended, to_device_of
from ..errors import ArgumentError
from ..options import ContextLayout

# Megatron's are shaped like rows, but have nothing to do with single tokens.
PER_ROW_FIELDS = ("cu_seqlens", "max_seqlen", "doc_lens", "max_doc_lens")
# Padding comes in segments of this length, or of `align` if that is larger.
PADDING_SEGMENT = 256


class Sizes(NamedTuple):
    """How much a batch has of each thing that a field may have a value for."""

    tokens: tuple[int, int]
    rows: int
    segments: int


class Part(NamedTuple):
    """Where a micro-batch lies in a field that has a value for each token, row or segment."""

    tokens: tuple[slice, slice]
    rows: slice
    segments: slice


def shape_of(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple):
        return (len(value),)
    return tuple(getattr(value, "shape", ()))


def refuse_changed_boundaries(fields: Mapping[str, Any], built: Mapping[str, Any]) -> None:
    """Raises `ValueError` if a field that must be built anew for each part is no longer what the loader built."""
    for name in sorted(fields.keys() & built.keys() & BOUNDARY_FIELDS):
        if not np.array_equal(as_array(fields[name]), built[name]):
            raise ArgumentError(f"{name!r} has been changed, and the parts would lose that. Change it in each part")


def part_of(name: str, value: Any, sizes: Sizes, part: Part) -> Any:
    """Returns a micro-batch's share of one field. A single value, such as a flag, goes to all."""
    shape = shape_of(value)
    if is_block_mask(value):
        if not hasattr(value, "subtree_ends"):
            raise ArgumentError(f"{name!r} is not the loader's own BlockMask. Add it to each micro-batch instead")
        return block_mask(value.subtree_ends[part.rows], value.kv_indices.device)
    if not shape and not isinstance(value, Mapping):
        return value
    if shape[:2] == sizes.tokens:
        return value[part.tokens]
    is_surely_for_rows = name in PER_ROW_FIELDS or sizes.tokens[1] in shape[1:]
    if shape[:1] == (sizes.rows,) == (sizes.segments,) and part.rows != part.segments and not is_surely_for_rows:
        raise ArgumentError(
            f"{name!r} has {sizes.rows} values, which could be one for each row or one for each segment, since this "
            "batch has as many of both. Add it to each micro-batch instead"
        )
    if shape[:1] == (sizes.rows,):
        return value[part.rows]
    if shape[:1] == (sizes.segments,):
        return value[part.segments]
    raise ArgumentError(
        f"{name!r} cannot be divided: it has no value for each token {sizes.tokens}, row ({sizes.rows}) "
        f"or segment ({sizes.segments}). Add it to each micro-batch instead"
    )


def has_token_values(name: str, value: Any, tokens: tuple[int, int]) -> bool:
    """Returns whether a context slice must cut this field. Raises `ValueError` if it must and cannot."""
    if name in PER_ROW_FIELDS:
        return False
    shape = shape_of(value)
    is_cut = shape[:2] == tokens and shape[2:] != tokens[1:]
    if not is_cut and ({tokens[1], tokens[1] - 1} & set(shape[1:]) or isinstance(value, Mapping)):
        raise ArgumentError(
            f"{name!r} cannot be cut like the ids, whose shape is {tokens}. Add it to the slice instead"
        )
    return is_cut


def padded(value: Any, built: Any, length: int) -> Any:
    """Returns a field of one long row at `length`. It ends as `built` does, or in zeros if it is a user's own."""
    own_length = value.shape[1]
    tail = np.zeros((1, length - own_length, *value.shape[2:])) if built is None else built[:, own_length:]
    return extended(value, tail) if tail.size else value


def context_columns(rows: BatchRows, rank: int, size: int, layout: ContextLayout) -> Int64Array:
    """Returns which tokens of each row a rank gets. Raises `ValueError` if the parts cannot be equal."""
    part_count = count_parts(size, layout)
    if layout == "zigzag-documents":
        lengths = np.diff(rows.bounds)
        if (lengths % part_count).any():
            fits_padding = PADDING_SEGMENT % part_count == 0
            align = part_count if fits_padding else PADDING_SEGMENT + -PADDING_SEGMENT % part_count
            raise ArgumentError(f"not every document can be cut into {part_count} equal parts. Pack with align={align}")
    elif rows.seq_len % part_count:
        raise ArgumentError(f"seq_len {rows.seq_len} cannot be cut into {part_count} equal parts")
    else:
        lengths = np.full(len(rows.ends), rows.seq_len)

    parts = np.tile(np.arange(part_count), len(lengths))
    part_of_token = np.repeat(parts, np.repeat(lengths // part_count, part_count))
    # With contiguous parts there is no part with the second number.
    is_own = (part_of_token == rank) | (part_of_token == 2 * size - 1 - rank)
    return (np.flatnonzero(is_own) % rows.seq_len).reshape(len(rows.ends), -1)


def count_parts(size: int, layout: ContextLayout) -> int:
    return size if layout == "contiguous" else 2 * size


def at_columns(value: Any, columns: Int64Array) -> Any:
    rows = np.arange(len(columns))[:, None]
    return value[to_device_of(value, rows), to_device_of(value, columns)]
