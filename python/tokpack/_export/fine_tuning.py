"""The rows and settings that LLaMA-Factory and Axolotl need to train on ready tokens.

Both take labels that are not shifted. Neither knows where a row's documents meet unless its own settings tell it to
look, so by default a row has one document.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._pack.dataset import PackedDataset
from .._pack.formats import IGNORE_INDEX
from .._store.store import TokenStore
from .._util.arguments import require
from ..errors import ArgumentError
from . import arrow
from .places import AXOLOTL_CACHE

CUTTING_OPTIONS = ("seq_len", "overflow", "repeat_bos")
PACKING_OPTIONS = ("strategy", "max_documents", "window", "seed")
# LLaMA-Factory's collator pads a batch to a multiple of this, but leaves out the positions.
PADDED_TO = 8


class Table(NamedTuple):
    """What a tool is given."""

    batches: Iterator[Any]
    settings: dict[str, Any]
    """The keys of the tool's YAML under which it trains on all of the rows, as they are."""


def for_llamafactory(store: TokenStore, folder: Path, options: Mapping[str, Any], neat_packing: bool) -> Table:
    if neat_packing:
        dataset = PackedDataset(store, **options)
        batches = _neatly_packed(dataset)
    elif unused := [name for name in options if name in PACKING_OPTIONS]:
        raise ArgumentError(f"{', '.join(unused)} would have no effect without neat_packing=True (--neat-packing)")
    else:
        dataset = _in_order(store, options)
        batches = _one_in_each_row(dataset)
    settings = {
        # The stage "pt" would replace the labels.
        "stage": "sft",
        "tokenized_path": str(folder),
        # It demands a name. Should the folder be missing, one that it does not know is an error.
        "dataset": "unused",
        "cutoff_len": dataset.seq_len,
        "neat_packing": neat_packing,
    }
    return Table(_with_targets(batches), settings)


def for_axolotl(store: TokenStore, folder: Path, options: Mapping[str, Any]) -> Table:
    dataset = _in_order(store, options)
    settings = {
        "datasets": [{"path": str(folder)}],
        # Its cache goes by the path alone. In here, that is replaced together with the rows.
        "dataset_prepared_path": str(folder / AXOLOTL_CACHE),
        "sequence_len": dataset.seq_len,
        # By default it drops a row that is too long.
        "excess_length_strategy": "raise",
    }
    return Table(_with_targets(_one_in_each_row(dataset)), settings)


def _in_order(store: TokenStore, options: Mapping[str, Any]) -> PackedDataset:
    """Returns the documents, cut to fit, in their own order.

    They are packed only to be parted again, since a padded row for each would cost far more.
    """
    return PackedDataset(store, strategy="next-fit", seed=None, **options)


def _flat(batch: Any, column: str) -> NDArray[Any]:
    values: NDArray[Any] = batch[column].flatten().to_numpy()
    return values


def _one_in_each_row(dataset: PackedDataset) -> Iterator[Any]:
    for packed in arrow.packed_batches(dataset):
        ids = _flat(packed, "input_ids")
        lengths = _flat(packed, "seq_lengths")
        # These are the types of the rows that Axolotl tokenizes itself, and it cannot join those to any other.
        columns = {
            "input_ids": arrow.list_array(ids, lengths, np.int32),
            "attention_mask": arrow.list_array(np.ones_like(ids), lengths, np.int8),
            "labels": arrow.list_array(_flat(packed, "labels"), lengths, np.int64),
        }
        yield require("pyarrow", "hf").record_batch(columns)


def _neatly_packed(dataset: PackedDataset) -> Iterator[Any]:
    """Yields padded rows whose `attention_mask` numbers their documents from 1, and is 0 on the padding."""
    pyarrow = require("pyarrow", "hf")
    width = -(-dataset.seq_len // PADDED_TO) * PADDED_TO
    for packed in arrow.packed_batches(dataset):
        row_lengths = packed["input_ids"].value_lengths().to_numpy()
        is_token = np.arange(width) < row_lengths[:, None]
        lengths = _flat(packed, "seq_lengths")
        numbers = _counts_within(packed["seq_lengths"].value_lengths().to_numpy()) + 1
        values_and_padding = {
            "input_ids": (_flat(packed, "input_ids"), dataset.pad_id),
            "attention_mask": (np.repeat(numbers, lengths), 0),
            "position_ids": (_counts_within(lengths), 0),
            "labels": (_flat(packed, "labels"), IGNORE_INDEX),
        }
        columns = {}
        for name, (values, padding) in values_and_padding.items():
            rows = np.full(is_token.shape, padding, np.int32)
            rows[is_token] = values
            columns[name] = arrow.list_array(rows.ravel(), np.full(len(rows), width), np.int32)
        columns["packing_params"] = pyarrow.array(
            [_packing_params(in_row, width) for in_row in packed["seq_lengths"].to_pylist()]
        )
        yield pyarrow.record_batch(columns)


def _counts_within(lengths: NDArray[Any]) -> NDArray[Any]:
    """Returns 0, 1, 2 and so on for each of several runs of those lengths."""
    counts: NDArray[Any] = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    return counts


def _packing_params(lengths: list[int], width: int) -> dict[str, Any]:
    """Returns the bounds from which LLaMA-Factory makes the positions anew for a model such as Qwen2-VL."""
    padding = width - sum(lengths)
    runs = [*lengths, padding] if padding else lengths
    return {"sequence_boundaries": np.cumsum([0, *runs]).tolist(), "right_padding_length": padding}


def _with_targets(batches: Iterator[Any]) -> Iterator[Any]:
    """Leaves out the rows that have no target, since a step of only those has a loss of NaN."""
    untrained = 0
    for batch in batches:
        starts = batch["labels"].offsets.to_numpy()[:-1]
        has_target = np.logical_or.reduceat(_flat(batch, "labels") != IGNORE_INDEX, starts)
        if not has_target.all():
            untrained += int(np.count_nonzero(_flat(batch.filter(~has_target), "attention_mask")))
            batch = batch.filter(has_target)
        if len(batch):
            yield batch
    arrow.warn_of_untrained(untrained)
