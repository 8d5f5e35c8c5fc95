"""The jobs behind the golden samples in `data/format-1/shards`: a compressed file in several shards, and sources.

`python tests/support/released_shards.py FOLDER` writes the samples with the installed tokpack. Those in `data/` stand
for what users have on disk: never write them anew.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import tokpack
import zstandard
from common import jsonl, write
from released_growing import TOKENIZER


def tokenize(inputs, output, **options):
    # A manifest names its tokenizer's folder, so this is the copy beside the samples and not the checkout's.
    return tokpack.tokenize(inputs, output, tokenizer=output.parent / "tokenizer", unit_bytes=1_000_000, **options)


def described(store):
    """Returns all that a later release must find again."""
    origins = [(os.path.basename(file), line) for file, line in map(store.origin, range(len(store)))]
    return {"counts": store.counts, "fingerprint": store.fingerprint, "origins": json.dumps(origins)}


def write_samples(folder):
    shutil.copytree(TOKENIZER, folder / "tokenizer")
    # A shard has at least one block of input, so the records have a long field that is not read.
    records = [{"text": f"Record {number}", "unread": " " * 200_000} for number in range(20)]
    text = write(folder / "text.jsonl.zst", zstandard.compress(jsonl(records[:15]) + b"broken\n" + jsonl(records[15:])))
    with contextlib.suppress(tokpack.InputError):
        tokenize(text, folder / "half-done", threads=1)
    plain = write(folder / "plain.jsonl", [record["text"] for record in records])
    with tempfile.TemporaryDirectory() as cache:
        stores = {
            "finished": tokenize(text, folder / "finished", on_error="skip"),
            "filtered": tokenize(tokpack.JsonlDataset(plain, cache_dir=cache).select([9, 2, 3]), folder / "filtered"),
        }
    (folder / "expected.json").write_text(json.dumps({name: described(store) for name, store in stores.items()}))


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]))
