"""Documents and packed rows as Arrow tables."""

import os
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arguments import StrPath, require
from ._arrays import Int64Array
from ._dataset import PackedDataset
from ._formats import IGNORED
from ._plan import pack, pack_options
from ._publishing import published
from ._store import TokenStore
from .errors import TokenLossWarning

BATCH_TOKENS = 1 << 22
# Megatron-Bridge loads a whole row group to read one row.
BRIDGE_GROUP_ROWS = 500


class RaggedRows(NamedTuple):
    """Rows without their padding, back to back."""

    input_ids: Int64Array
    labels: Int64Array
    row_lengths: Int64Array
    segment_lengths: Int64Array
    segments_per_row: Int64Array


def list_array(values: NDArray[Any], lengths: NDArray[Any], dtype: Any) -> Any:
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    return require("pyarrow", "hf").ListArray.from_arrays(offsets, values.astype(dtype, copy=False))


def ragged_rows(dataset: PackedDataset) -> Iterator[RaggedRows]:
    plan, align = dataset.plan, dataset.plan.options["align"]
    step = BATCH_TOKENS // dataset.seq_len + 1
    for first in range(0, len(plan), step):
        offsets = plan.offsets[first : first + step + 1]
        segments = -(-plan.lengths[offsets[0] : offsets[-1]].astype(np.int64) // align) * align
        ends, counts = np.add.reduceat(segments, offsets[:-1] - offsets[0]), np.diff(offsets)
        if not dataset.separate_documents:
            segments, counts = ends, np.ones_like(counts)
        input_ids, labels, _ = dataset._hf_rows(np.arange(first, first + len(ends)))
        is_token = np.arange(dataset.seq_len) < ends[:, None]
        yield RaggedRows(input_ids[is_token], labels[is_token], ends, segments, counts)


def packed_batches(dataset: PackedDataset) -> Iterator[Any]:
    for rows in ragged_rows(dataset):
        columns = {
            "input_ids": list_array(rows.input_ids, rows.row_lengths, np.int32),
            "labels": list_array(rows.labels, rows.row_lengths, np.int32),
            "seq_lengths": list_array(rows.segment_lengths, rows.segments_per_row, np.int32),
        }
        yield require("pyarrow", "hf").record_batch(columns)


def stretches(lengths: Int64Array, most_tokens: int) -> Iterator[slice]:
    """Consecutive documents with up to that many tokens, or one that has more."""
    ends, first = lengths.cumsum(), 0
    while first < len(lengths):
        last = max(int(ends.searchsorted(ends[first] - lengths[first] + most_tokens, "right")), first + 1)
        yield slice(first, last)
        first = last


def _gather(store: TokenStore, *columns: NDArray[Any]) -> tuple[Int64Array, NDArray[np.bool_]]:
    return _native.gather(store._native, np.stack(columns, axis=1).astype(np.int64).ravel())


def document_batches(store: TokenStore) -> Iterator[Any]:
    for stretch in stretches(store.lengths, BATCH_TOKENS):
        lengths = store.lengths[stretch]
        ids, mask = _gather(store, np.arange(stretch.start, stretch.stop), np.zeros_like(lengths), lengths)
        columns = {"input_ids": ids, **({"labels": np.where(mask, ids, IGNORED)} if store.has_loss_masks else {})}
        yield require("pyarrow", "hf").record_batch(
            {name: list_array(each, lengths, np.int32) for name, each in columns.items()}
        )


def bridge_batches(store: TokenStore, seq_len: int, **options: Any) -> Iterator[Any]:
    """Bridge trains n stored tokens as n - 1 inputs, so the inputs are packed, and each piece gets one more."""
    checked = pack_options(seq_len, store.has_loss_masks, **options)
    if checked["overflow"] == "terminate" and store.eos_id is None:
        raise ValueError('overflow="terminate" needs the documents\' eos_id')
    plan, untrained = pack((store.lengths - 1).clip(0), **checked), int((store.lengths == 1).sum())
    for first in range(0, len(plan), BRIDGE_GROUP_ROWS):
        offsets = plan.offsets[first : first + BRIDGE_GROUP_ROWS + 1]
        pieces, firsts = slice(offsets[0], offsets[-1]), offsets[:-1] - offsets[0]
        documents, starts, lengths = (
            plan.documents[pieces],
            plan.starts[pieces],
            plan.lengths[pieces].astype(np.int64) + 1,
        )
        ids, mask = _gather(store, documents, starts, lengths)
        lasts = lengths.cumsum() - 1
        if checked["overflow"] == "terminate":
            is_cut = (starts + lengths > seq_len) & (store.lengths[documents] > seq_len + 1)
            ids[lasts[is_cut & mask[lasts]]] = store.eos_id or 0
        shifted = np.roll(mask, -1)
        shifted[lasts] = False
        heads, row_lengths = lasts + 1 - lengths, np.add.reduceat(lengths, firsts)
        in_row = heads - np.repeat(heads[firsts], np.diff(offsets))
        columns = {
            "input_ids": list_array(ids, row_lengths, np.int32),
            "loss_mask": list_array(shifted, row_lengths, np.int8),
            "seq_start_id": list_array(in_row, np.diff(offsets), np.int32),
        }
        is_trained = np.logical_or.reduceat(shifted, heads[firsts])
        untrained += int(row_lengths[~is_trained].sum())
        if is_trained.any():
            yield require("pyarrow", "hf").record_batch(columns).filter(is_trained)
    if untrained:
        warnings.warn(
            f"{untrained:,} tokens are left out, as their rows have nothing to learn", TokenLossWarning, stacklevel=6
        )


def to_datasets(dataset: PackedDataset, path: StrPath | None) -> Any:
    datasets, pyarrow = require("datasets", "hf"), require("pyarrow", "hf")
    if not len(dataset):
        raise ValueError("the dataset has no rows")
    if path is None:
        return datasets.Dataset(pyarrow.Table.from_batches(packed_batches(dataset)))
    schema = pyarrow.schema(dict.fromkeys(("input_ids", "labels", "seq_lengths"), pyarrow.list_(pyarrow.int32())))
    with published(path) as draft, pyarrow.ipc.new_stream(str(draft), schema) as writer:
        for batch in packed_batches(dataset):
            writer.write_batch(batch)
    return datasets.Dataset.from_file(os.fspath(path))
