"""Documents and packed rows as Arrow tables."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._pack.dataset import PackedDataset
from .._pack.formats import IGNORE_INDEX
from .._pack.overflow import BY_TURNS, decided_overflow
from .._pack.packing import checked_settings, quiet_pack
from .._pack.segments import Segments
from .._pack.stats import warn_of_loss
from .._store.columns import read_column
from .._store.store import TokenStore
from .._store.token_columns import read_token_values
from .._util.arguments import require
from .._util.arrays import Int64Array
from .._util.notices import warn
from .._util.progress import show_documents
from .._util.threads import map_ahead
from ..errors import ArgumentError, TokenLossWarning
from ..options import MAX_LENGTH

BATCH_TOKENS = 1 << 20
MAX_THREADS = 8
# Megatron-Bridge loads a whole row group to read one row.
BRIDGE_GROUP_ROWS = 500

Result = TypeVar("Result")


def _array(values: NDArray[Any], is_null: NDArray[np.bool_] | None = None) -> Any:
    """Returns what `pyarrow.array` would. That imports pandas, which takes longer than most exports."""
    pyarrow = require("pyarrow", "hf")
    kind = pyarrow.string() if values.dtype == object else pyarrow.from_numpy_dtype(values.dtype)
    if values.dtype == object:
        texts = [text.encode() for text in values.tolist()]
        buffers = [_offsets(np.fromiter(map(len, texts), np.int64)), b"".join(texts)]
    else:
        buffers = [np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)]
    validity = None
    if is_null is not None and is_null.any():
        validity = pyarrow.py_buffer(np.packbits(~is_null, bitorder="little"))
    return pyarrow.Array.from_buffers(kind, len(values), [validity, *map(pyarrow.py_buffer, buffers)])


def _offsets(lengths: NDArray[Any]) -> NDArray[np.int32]:
    offsets = np.append(0, lengths.cumsum())
    if offsets[-1] > MAX_LENGTH:
        raise ArgumentError("a kept field has over 2 GB of text for one batch of rows. Tokenize without keeping it")
    return offsets.astype(np.int32)


def _lists(items: Any, lengths: NDArray[Any]) -> Any:
    """Returns an Arrow array as lists of those lengths."""
    return require("pyarrow", "hf").ListArray.from_arrays(_array(_offsets(lengths)), items)


def list_array(values: NDArray[Any], lengths: NDArray[Any], dtype: Any) -> Any:
    return _lists(_array(values.astype(dtype, copy=False)), lengths)


def nested_array(values: NDArray[Any], lengths: NDArray[Any]) -> Any:
    """Returns a token column as lists of those lengths. A value that is a vector becomes a list too."""
    array = _array(values.ravel())
    for size in reversed(values.shape[1:]):
        array = require("pyarrow", "hf").FixedSizeListArray.from_arrays(array, size)
    return _lists(array, lengths)


def _in_order(
    make: Callable[[slice], Result], store: TokenStore, chunks: Iterable[slice], count: int
) -> Iterator[Result]:
    """Yields what `make` returns for each chunk of `count` rows, on several threads, and shows the progress."""

    def shown() -> Iterator[slice]:
        for chunk in chunks:
            show_documents(len(store) * chunk.start // count, len(store))
            yield chunk

    # A read from a bucket may wait long, and only the main thread notices Ctrl-C.
    return map_ahead(make, shown(), 1 if store._native.is_remote else MAX_THREADS)


def _even_chunks(count: int, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


def packed_batches(dataset: PackedDataset, with_columns: bool = False) -> Iterator[Any]:
    """Yields the rows without their padding. A kept field becomes a list, with a value for each of a row's pieces."""
    if dataset.share_prefix:
        raise ArgumentError(
            "a table has no place for the mask that share_prefix needs. Pack without it, or use tokpack.hf.Trainer"
        )
    rows = _even_chunks(len(dataset.plan), BATCH_TOKENS // dataset.seq_len + 1)
    return _in_order(
        functools.partial(_packed_batch, dataset, with_columns), dataset.documents, rows, len(dataset.plan)
    )


def _packed_batch(dataset: PackedDataset, with_columns: bool, chunk: slice) -> Any:
    align = dataset.plan.options["align"]
    packs = np.arange(chunk.start, chunk.stop)
    segments = Segments.from_table(dataset._native.segments(packs))
    offsets = segments.rows.searchsorted(np.arange(len(packs) + 1))
    segment_lengths = -(-segments.lengths // align) * align
    segments_per_row = np.diff(offsets)
    row_lengths = np.add.reduceat(segment_lengths, offsets[:-1])
    if not dataset.separate_documents:
        segment_lengths = row_lengths
        segments_per_row = np.ones_like(segments_per_row)
    input_ids, labels = dataset._native.without_padding(packs)
    columns = {
        "input_ids": list_array(input_ids, row_lengths, np.int32),
        "labels": list_array(labels, row_lengths, np.int32),
        "seq_lengths": list_array(segment_lengths, segments_per_row, np.int32),
    }
    if with_columns:
        for name, values in kept_columns(dataset.documents, segments.documents).items():
            columns[name] = _lists(values, np.diff(offsets))
    for name in dataset.documents.token_columns if with_columns else ():
        found = read_token_values(dataset.documents._native, name, segments.pieces())
        is_token = np.arange(dataset.seq_len) < row_lengths[:, None]
        in_rows = np.zeros((*is_token.shape, *found.shape[1:]), found.dtype)
        in_rows[segments.ids(*is_token.shape) >= 0] = found
        columns[name] = nested_array(in_rows[is_token], row_lengths)
    return require("pyarrow", "hf").record_batch(columns)


def kept_columns(store: TokenStore, documents: Int64Array) -> dict[str, Any]:
    """Returns those documents' kept fields as Arrow arrays."""
    written = ("chosen_ids", "rejected_ids") if store.has_pairs else ("input_ids", "labels", "seq_lengths")
    if taken := sorted({*written}.intersection(store.columns + store.token_columns)):
        raise ArgumentError(f"the column {taken[0]!r} has the name of one that the export writes. Keep other fields")
    arrays = {}
    for name in store.columns:
        values = read_column(store._native.select(np.ascontiguousarray(documents)), name)
        arrays[name] = _array(values.data, np.ma.getmaskarray(values))
    return arrays


def chunks(lengths: Int64Array, max_tokens: int) -> Iterator[slice]:
    """Yields consecutive documents with up to that many tokens, or one that has more."""
    ends = lengths.cumsum()
    first = 0
    while first < len(lengths):
        start = ends[first] - lengths[first]
        last = max(int(ends.searchsorted(start + max_tokens, "right")), first + 1)
        yield slice(first, last)
        first = last


def document_batches(store: TokenStore) -> Iterator[Any]:
    def batch(chunk: slice) -> Any:
        lengths = store.lengths[chunk]
        pieces = _pieces(np.arange(chunk.start, chunk.stop), np.zeros_like(lengths), lengths)
        ids, mask = _native.gather(store._native, pieces, "split", MAX_LENGTH)
        narrow = ids.astype(np.int32)
        columns = {"input_ids": list_array(narrow, lengths, np.int32)}
        if store.has_loss_masks:
            labels = np.full_like(narrow, IGNORE_INDEX)
            np.copyto(labels, narrow, where=mask)
            columns["labels"] = list_array(labels, lengths, np.int32)
        columns |= kept_columns(store, np.arange(chunk.start, chunk.stop))
        for name in store.token_columns:
            columns[name] = nested_array(read_token_values(store._native, name, pieces), lengths)
        return require("pyarrow", "hf").record_batch(columns)

    return _in_order(batch, store, chunks(store.lengths, BATCH_TOKENS), len(store))


def pair_batches(store: TokenStore) -> Iterator[Any]:
    """Yields a row for each pair, in the columns of TRL's `RewardTrainer`."""

    def batch(chunk: slice) -> Any:
        chosen = 2 * np.arange(chunk.start, chunk.stop)
        columns = {}
        for side, documents in ("chosen", chosen), ("rejected", chosen + 1):
            lengths = store.lengths[documents]
            pieces = _pieces(documents, 0 * lengths, lengths)
            ids, _ = _native.gather(store._native, pieces, "split", MAX_LENGTH)
            columns[f"{side}_ids"] = list_array(ids, lengths, np.int32)
            for name in store.token_columns:
                columns[f"{side}_{name}"] = nested_array(read_token_values(store._native, name, pieces), lengths)
        columns |= kept_columns(store, chosen)
        if "margin" in columns:
            # TRL takes no nulls, and a margin of 0 changes no loss.
            columns["margin"] = columns["margin"].fill_null(0.0)
        return require("pyarrow", "hf").record_batch(columns)

    return _in_order(batch, store, chunks(store.lengths.reshape(-1, 2).sum(axis=1), BATCH_TOKENS), len(store) // 2)


def bridge_batches(store: TokenStore, seq_len: int, options: Mapping[str, Any]) -> Iterator[Any]:
    """Yields Megatron-Bridge's rows.

    It trains n stored tokens as n - 1 inputs. So it is the inputs that are packed, and each piece gets one more token.
    """
    if options.get("repeat_bos", False) is not False:
        raise ArgumentError('the format bridge takes no repeat_bos. Leave it out, or export to "parquet"')
    settings = checked_settings(seq_len, options, lambda: None)
    if settings["overflow"] in BY_TURNS:
        raise ArgumentError(f'the format bridge takes no overflow="{settings["overflow"]}". Export to "parquet"')
    if settings["overflow"] == "auto":
        settings["overflow"] = decided_overflow(store, settings, room=seq_len + 1)
    plan = quiet_pack((store.lengths - 1).clip(0), seq_len, settings)
    warn_of_loss(plan.stats, plan.options["overflow"])

    def batch_and_untrained_tokens(chunk: slice) -> tuple[Any, int]:
        offsets = plan.offsets[chunk.start : chunk.stop + 1]
        in_group = slice(offsets[0], offsets[-1])
        first_pieces = offsets[:-1] - offsets[0]
        pieces_per_row = np.diff(offsets)
        lengths = plan.lengths[in_group].astype(np.int64) + 1
        pieces = _pieces(plan.documents[in_group], plan.starts[in_group], lengths)
        ids, mask = _native.gather(store._native, pieces, settings["overflow"], seq_len + 1)

        piece_ends = lengths.cumsum()
        piece_starts = piece_ends - lengths
        row_starts = piece_starts[first_pieces]
        row_lengths = np.add.reduceat(lengths, first_pieces)
        # Its mask says whether the next token is trained, and a piece's last token has no next.
        next_is_trained = np.roll(mask, -1)
        next_is_trained[piece_ends - 1] = False
        columns = {
            "input_ids": list_array(ids, row_lengths, np.int32),
            "loss_mask": list_array(next_is_trained, row_lengths, np.int8),
            "seq_start_id": list_array(piece_starts - np.repeat(row_starts, pieces_per_row), pieces_per_row, np.int32),
        }
        has_target = np.logical_or.reduceat(next_is_trained, row_starts)
        batch = require("pyarrow", "hf").record_batch(columns)
        return batch if has_target.all() else batch.filter(_array(has_target)), int(row_lengths[~has_target].sum())

    untrained = int((store.lengths == 1).sum())
    groups = _even_chunks(len(plan), BRIDGE_GROUP_ROWS)
    for batch, left_out in _in_order(batch_and_untrained_tokens, store, groups, len(plan)):
        untrained += left_out
        if batch.num_rows:
            yield batch
    warn_of_untrained(untrained)


def warn_of_untrained(tokens: int) -> None:
    if tokens:
        warn(f"{tokens:,} tokens are left out, as their rows have nothing to learn", TokenLossWarning)


def _pieces(documents: NDArray[Any], starts: NDArray[Any], lengths: NDArray[Any]) -> Int64Array:
    return np.stack([documents, starts, lengths], axis=1).astype(np.int64).ravel()
