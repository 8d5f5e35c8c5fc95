"""Documents and packed rows as Arrow tables."""

from collections.abc import Iterator, Mapping
from typing import Any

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
from ..errors import ArgumentError, TokenLossWarning
from ..options import MAX_LENGTH

BATCH_TOKENS = 1 << 22
# Megatron-Bridge loads a whole row group to read one row.
BRIDGE_GROUP_ROWS = 500


def _integer_array(values: NDArray[Any], dtype: Any) -> Any:
    """Returns what `pyarrow.array` would. That imports pandas, which takes longer than most exports."""
    pyarrow = require("pyarrow", "hf")
    buffer = pyarrow.py_buffer(np.ascontiguousarray(values, dtype))
    return pyarrow.Array.from_buffers(pyarrow.from_numpy_dtype(dtype), len(values), [None, buffer])


def list_array(values: NDArray[Any], lengths: NDArray[Any], dtype: Any) -> Any:
    offsets = _integer_array(np.concatenate([[0], lengths.cumsum()]), np.int32)
    return require("pyarrow", "hf").ListArray.from_arrays(offsets, _integer_array(values, dtype))


def nested_array(values: NDArray[Any], lengths: NDArray[Any]) -> Any:
    """Returns a token column as lists of those lengths. A value that is a vector becomes a list too."""
    pyarrow = require("pyarrow", "hf")
    array = pyarrow.array(values.ravel())
    for size in reversed(values.shape[1:]):
        array = pyarrow.FixedSizeListArray.from_arrays(array, size)
    return pyarrow.ListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]).astype(np.int32), array)


def packed_batches(dataset: PackedDataset, with_columns: bool = False) -> Iterator[Any]:
    """Yields the rows without their padding. A kept field becomes a list, with a value for each of a row's pieces."""
    if dataset.share_prefix:
        raise ArgumentError(
            "a table has no place for the mask that share_prefix needs. Pack without it, or use tokpack.hf.Trainer"
        )
    pyarrow = require("pyarrow", "hf")
    plan = dataset.plan
    align = plan.options["align"]
    step = BATCH_TOKENS // dataset.seq_len + 1
    for first in range(0, len(plan), step):
        show_documents(int(plan.offsets[first]), len(plan.documents))
        packs = np.arange(first, min(first + step, len(plan)))
        segments = Segments.from_table(dataset._native.segments(packs))
        offsets = segments.rows.searchsorted(np.arange(len(packs) + 1))
        segment_lengths = -(-segments.lengths // align) * align
        segments_per_row = np.diff(offsets)
        row_lengths = np.add.reduceat(segment_lengths, offsets[:-1])
        if not dataset.separate_documents:
            segment_lengths = row_lengths
            segments_per_row = np.ones_like(segments_per_row)
        input_ids, labels, _ = dataset._hf_rows(packs)
        is_token = np.arange(dataset.seq_len) < row_lengths[:, None]
        columns = {
            "input_ids": list_array(input_ids[is_token], row_lengths, np.int32),
            "labels": list_array(labels[is_token], row_lengths, np.int32),
            "seq_lengths": list_array(segment_lengths, segments_per_row, np.int32),
        }
        if with_columns:
            for name, values in kept_columns(dataset.documents, segments.documents).items():
                columns[name] = pyarrow.ListArray.from_arrays(offsets.astype(np.int32), values)
        for name in dataset.documents.token_columns if with_columns else ():
            found = read_token_values(dataset.documents._native, name, segments.pieces())
            in_rows = np.zeros((*is_token.shape, *found.shape[1:]), found.dtype)
            in_rows[segments.ids(*is_token.shape) >= 0] = found
            columns[name] = nested_array(in_rows[is_token], row_lengths)
        yield pyarrow.record_batch(columns)


def kept_columns(store: TokenStore, documents: Int64Array) -> dict[str, Any]:
    """Returns those documents' kept fields as Arrow arrays."""
    written = ("chosen_ids", "rejected_ids") if store.has_pairs else ("input_ids", "labels", "seq_lengths")
    if taken := sorted({*written}.intersection(store.columns + store.token_columns)):
        raise ArgumentError(f"the column {taken[0]!r} has the name of one that the export writes. Keep other fields")
    pyarrow = require("pyarrow", "hf")
    arrays = {}
    for name in store.columns:
        values = read_column(store._native.select(np.ascontiguousarray(documents)), name)
        kind = pyarrow.string() if values.dtype == object else None
        arrays[name] = pyarrow.array(values.data, kind, mask=np.ma.getmaskarray(values))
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
    for chunk in chunks(store.lengths, BATCH_TOKENS):
        show_documents(chunk.start, len(store))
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
        yield require("pyarrow", "hf").record_batch(columns)


def pair_batches(store: TokenStore) -> Iterator[Any]:
    """Yields a row for each pair, in the columns of TRL's `RewardTrainer`."""
    pyarrow = require("pyarrow", "hf")
    for chunk in chunks(store.lengths.reshape(-1, 2).sum(axis=1), BATCH_TOKENS):
        show_documents(2 * chunk.start, len(store))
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
        yield pyarrow.record_batch(columns)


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
    untrained = int((store.lengths == 1).sum())
    for first in range(0, len(plan), BRIDGE_GROUP_ROWS):
        offsets = plan.offsets[first : first + BRIDGE_GROUP_ROWS + 1]
        show_documents(int(offsets[0]), len(plan.documents))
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
        untrained += int(row_lengths[~has_target].sum())
        if has_target.any():
            batch = require("pyarrow", "hf").record_batch(columns)
            yield batch if has_target.all() else batch.filter(has_target)
    warn_of_untrained(untrained)


def warn_of_untrained(tokens: int) -> None:
    if tokens:
        warn(f"{tokens:,} tokens are left out, as their rows have nothing to learn", TokenLossWarning)


def _pieces(documents: NDArray[Any], starts: NDArray[Any], lengths: NDArray[Any]) -> Int64Array:
    return np.stack([documents, starts, lengths], axis=1).astype(np.int64).ravel()
