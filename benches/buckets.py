"""Shuffled training from SeaweedFS on loopback, behind a relay that adds latency, beside the same from a disk."""

import argparse
import functools
import hashlib
import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tokpack
from measure import BENCHES, check, print_table, run_process

sys.path.insert(0, str(BENCHES.parent / "tests/interop"))
from relay import Relay
from servers import s3_variables, seaweedfs

DOCUMENTS = 400_000
MEAN_LENGTH = 600
SEQ_LEN, BATCH_SIZE = 4096, 8
STEPS = 600
TOKEN_BYTES = 2
STORE_BYTES = DOCUMENTS * MEAN_LENGTH * TOKEN_BYTES


def write_store(folder: Path) -> None:
    generator = np.random.default_rng(0)
    offsets = np.append(0, (generator.gamma(2, MEAN_LENGTH / 2, DOCUMENTS).astype(np.int64) + 1).cumsum())
    tokens = generator.integers(0, 50_000, offsets[-1], np.uint16)
    tokpack.TokenStore.from_tokens(tokens, offsets=offsets).save(folder, unit_bytes=64_000_000).save("s3://data/store")


def train(place: str, kind: str) -> None:
    """Prints the seconds from `open` to the last batch, with an empty cache, and a hash of the batches."""
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        store = tokpack.open(place, cache_dir=cache, cache_bytes=STORE_BYTES // 10)
        if kind == "Run":
            stage = tokpack.Stage(DOCUMENTS * MEAN_LENGTH // 2, seq_len=SEQ_LEN, global_batch_size=BATCH_SIZE)
            loader = tokpack.Loader(tokpack.Run({"web": store}, [stage]))
        else:
            loader = tokpack.Loader(tokpack.PackedDataset(store, SEQ_LEN), global_batch_size=BATCH_SIZE)
        for batch in itertools.islice(loader, STEPS):
            for name in ("input_ids", "labels", "position_ids"):
                digest.update(batch[name])
        print(json.dumps([time.perf_counter() - start, digest.hexdigest()]))


def in_a_process(place: object, kind: str) -> list:
    return json.loads(run_process([sys.executable, __file__, "--train", place, kind]).output)


def rows(scratch: Path, port: int, latencies: list[int], rounds: int) -> Iterator[list[str]]:
    os.environ.update(s3_variables(port))
    write_store(scratch / "store")
    tokens = STEPS * BATCH_SIZE * SEQ_LEN
    on_disk = functools.cache(lambda kind: in_a_process(scratch / "store", kind))
    for latency, kind in itertools.product(latencies, ("PackedDataset", "Run")):
        relay = Relay(port, latency / 1000)
        os.environ.update(s3_variables(relay.port))
        runs = sorted(in_a_process("s3://data/store", kind) for _ in range(rounds))
        check({digest for _, digest in runs} == {on_disk(kind)[1]}, f"the batches of a {kind}")
        yield [
            f"`{kind}`",
            f"{latency} ms",
            f"{tokens / runs[-1][0]:,.0f} to {tokens / runs[0][0]:,.0f}",
            f"{relay.fetched / rounds / (tokens * TOKEN_BYTES):.2f}x",
            f"{relay.requests / rounds / (tokens / MEAN_LENGTH):.2f}",
            f"{tokens / on_disk(kind)[0]:,.0f}",
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--latencies", nargs="+", type=int, default=[30, 100], help="in milliseconds")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--train", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        sys.exit(train(*arguments.train))
    with tempfile.TemporaryDirectory() as folder, seaweedfs(Path(folder)) as (server_port, _):
        header = ["Rows of", "Latency", "Tokens a second", "Bytes over used", "Requests a document", "From a disk"]
        print_table(header, rows(Path(folder), server_port, arguments.latencies, arguments.rounds))
