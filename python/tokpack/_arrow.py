"""Packed rows as Arrow tables."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._arguments import StrPath, require
from ._arrays import Int64Array
from ._dataset import PackedDataset
from ._publishing import published

BATCH_TOKENS = 1 << 22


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


def ragged_rows(dataset: PackedDataset, most_rows: int = BATCH_TOKENS) -> Iterator[RaggedRows]:
    plan, align = dataset.plan, dataset.plan.options["align"]
    step = min(most_rows, BATCH_TOKENS // dataset.seq_len + 1)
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
