"""What a user would script around a fast tokenizer: JSONL or Parquet to one Megatron `.bin` and `.idx`.

    peer_pipeline.py ENGINE INPUT TOKENIZER_JSON EOS_ID DTYPE PREFIX

It is spared the Hub look-up, the checksums and the syncing that tokpack's time includes.
"""

import functools
import importlib
import io
import itertools
import struct
import sys
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

BATCH_BYTES = 8 << 20
BATCH_ROWS = 1000

Batch = tuple[np.ndarray, np.ndarray]
"""Flat ids, and each document's length."""


def open_lines(path: str) -> BinaryIO:
    """Opens a file with the fastest library for its compression."""
    if path.endswith(".zst"):
        import zstandard

        return io.BufferedReader(zstandard.open(path, "rb"), 1 << 20)
    if path.endswith(".gz"):
        from isal import igzip_threaded

        return igzip_threaded.open(path, "rb")
    return open(path, "rb", buffering=1 << 20)


def text_batches(path: str) -> Iterator[list[str]]:
    if path.endswith(".parquet"):
        import pyarrow.parquet

        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(BATCH_ROWS, columns=["text"]):
            yield batch["text"].to_pylist()
        return

    import orjson

    with open_lines(path) as lines:
        while batch := lines.readlines(BATCH_BYTES):
            yield [orjson.loads(line)["text"] for line in batch]


def with_tokenizers(path: str, tokenizer_json: str) -> Iterator[Batch]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(tokenizer_json).compile()
    for texts in text_batches(path):
        ids = [np.from_dlpack(encoding.ids_dlpack) for encoding in tokenizer.encode_batch(texts)]
        yield np.concatenate(ids), np.fromiter(map(len, ids), np.int64, len(ids))


def with_flat_batches(library: str, path: str, tokenizer_json: str) -> Iterator[Batch]:
    """For fastokens, and for snaptokens, which is a fork of it."""
    tokenizer = importlib.import_module(library).Tokenizer.from_file(tokenizer_json)
    for texts in text_batches(path):
        ids, offsets = tokenizer.encode_batch_flat(texts)
        yield np.frombuffer(ids, np.uint32), np.diff(np.frombuffer(offsets, np.int64))


def with_gigatoken(path: str, tokenizer_json: str) -> Iterator[Batch]:
    from gigatoken import JsonlFileSource, ParquetFileSource, Tokenizer

    source = ParquetFileSource([path]) if path.endswith(".parquet") else JsonlFileSource([path])
    layout = Tokenizer(tokenizer_json).encode_files(source).layout
    ids, offsets = np.asarray(layout.content.data), np.asarray(layout.offsets.data)
    # In stretches that stay in the cache, which is faster than all at once.
    cuts = np.unique([0, *np.searchsorted(offsets, np.arange(0, len(ids), BATCH_BYTES // 4)), len(offsets) - 1])
    for first, last in itertools.pairwise(cuts):
        yield ids[offsets[first] : offsets[last]], np.diff(offsets[first : last + 1])


ENGINES = {
    "gigatoken": with_gigatoken,
    "tokenizers": with_tokenizers,
    "fastokens": functools.partial(with_flat_batches, "fastokens"),
    "snaptokens": functools.partial(with_flat_batches, "snaptokens"),
}


def main(engine: str, path: str, tokenizer_json: str, eos_id: str, dtype_name: str, prefix: str) -> None:
    dtype, all_lengths = np.dtype(dtype_name), []
    with open(prefix + ".bin", "wb") as out:
        for ids, lengths in ENGINES[engine](path, tokenizer_json):
            lengths = lengths[lengths > 0]
            out.write(np.insert(ids.astype(dtype), lengths.cumsum(), int(eos_id)))
            all_lengths.append(lengths + 1)
    lengths = np.concatenate(all_lengths)
    with open(prefix + ".idx", "wb") as out:
        out.write(
            b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8 if dtype == np.uint16 else 4, len(lengths), len(lengths) + 1)
        )
        out.write(lengths.astype(np.int32))
        out.write((lengths.cumsum() - lengths) * dtype.itemsize)
        out.write(np.arange(len(lengths) + 1))


if __name__ == "__main__":
    main(*sys.argv[1:])
