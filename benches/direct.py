"""`JsonlDataset` and `StreamingDataset` beside Python loops and `datasets`."""

import argparse
import io
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tokpack
import zstandard
from measure import GPT2, check, median_seconds, print_table, run_process, seconds_of

RECORDS = 10_000_000
HANDLER = "import signal, sys; signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))\n"
STEPS = ".map(lambda r: {**r, 'm': r['n'] * 2}, %s).filter(lambda r: r['m'] %% 3, %s).filter(lambda r: r['n'] %% 2, %s)"
OUR_CHAIN = "tokpack.JsonlDataset(sys.argv[1], cache_dir=sys.argv[2])" + STEPS % (("workers=2",) * 3)
THEIR_CHAIN = "datasets.load_dataset('json', data_files=sys.argv[1], cache_dir=sys.argv[2])['train']" + STEPS % (
    ("num_proc=2",) * 3
)
HOLDER = """
import sys, time, tokpack
make = tokpack.JsonlDataset
start = time.perf_counter()
dataset = make(sys.argv[1], cache_dir=sys.argv[2])
seconds = time.perf_counter() - start
for index in range(0, len(dataset), 256):
    dataset[index]
print(seconds, flush=True)
sys.stdin.read()
"""


def python_index(path: Path) -> list[int]:
    offsets = [0]
    with path.open("rb") as lines:
        while lines.readline():
            offsets.append(lines.tell())
    return offsets


def index_memory(path: Path, cache: Path, processes: int) -> tuple[float, float]:
    """The seconds to open the cached index, and the megabytes of it that the processes hold together."""
    command = [sys.executable, "-c", HOLDER, path, cache]
    holders = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(processes)]
    seconds, kilobytes = max(float(holder.stdout.readline()) for holder in holders), 0
    for holder in holders:
        mappings = Path(f"/proc/{holder.pid}/smaps").read_text().split("offsets.npy")[1:]
        kilobytes += sum(int(mapping.split("\nPss:")[1].split()[0]) for mapping in mappings)
    for holder in holders:
        holder.communicate()
    return seconds, kilobytes * 1024 / 1e6


def records(prose: str, scratch: Path) -> Iterator[list[str]]:
    path, cache = scratch / "records.jsonl", scratch / "cache"
    with path.open("w") as out:
        out.writelines(json.dumps({"n": at, "text": prose[5 * at : 5 * at + 32]}) + "\n" for at in range(RECORDS))

    def ours() -> object:
        shutil.rmtree(cache, ignore_errors=True)
        return tokpack.JsonlDataset(path, cache_dir=cache)

    seconds = median_seconds({"loop": lambda: python_index(path), "ours": ours})
    check(len(ours()) == RECORDS, "the records")
    yield [
        "Indexing 10 million records",
        f"{seconds['ours']:.2f} s",
        f"a loop of `readline` and `tell`: {seconds['loop'] / seconds['ours']:.1f}x as long",
    ]
    (opening, alone), (_, together) = index_memory(path, cache, 1), index_memory(path, cache, 8)
    yield ["Opening the cached index", f"{opening:.3f} s", ""]
    yield ["The index in 8 processes (PSS)", f"{together:.0f} MB", f"in one: {alone:.0f} MB"]
    chain = run_process([sys.executable, "-c", f"{HANDLER}import tokpack; print(len({OUR_CHAIN}))", path, cache])
    theirs = run_process(
        [sys.executable, "-c", f"import sys, datasets; print(len({THEIR_CHAIN}))", path, scratch / "theirs"]
    )
    check(chain.output == theirs.output, "the rows kept")
    yield [
        "Load, map, filter, filter; one run",
        f"{chain.seconds:.0f} s, {chain.megabytes:.0f} MB",
        f"`datasets`: {theirs.seconds:.0f} s, {theirs.megabytes:.0f} MB",
    ]


def robustness(scratch: Path) -> Iterator[list[str]]:
    path = scratch / "small.jsonl"
    path.write_text("".join(json.dumps({"n": at}) + "\n" for at in range(60)))
    chains = run_process(
        [
            sys.executable,
            "-c",
            f"{HANDLER}import tokpack; print(sum(len({OUR_CHAIN}) for _ in range(200)))",
            path,
            scratch,
        ]
    )
    check(chains.output == "4000", "the chains")
    yield ["That chain 200 times on a small file, under a SIGTERM handler", f"{chains.seconds:.0f} s", ""]
    start = time.perf_counter()
    try:
        tokpack.JsonlDataset(path, cache_dir=scratch).map(lambda record: __import__("signal").raise_signal(9))
    except tokpack.WorkerError:
        yield ["From the call to its error, with a worker killed", f"{time.perf_counter() - start:.2f} s", ""]


def pieces(prose: str, scratch: Path) -> Iterator[list[str]]:
    path = scratch / "long.jsonl"
    path.write_text(json.dumps({"text": prose[:50_000_000]}))
    once = seconds_of(lambda: tokpack.tokenize(path, scratch / "long", tokenizer=GPT2))
    dataset = tokpack.PackedDataset(tokpack.JsonlDataset(path, tokenizer=GPT2, cache_dir=scratch), 2048)
    read = seconds_of(lambda: deque(map(dataset.__getitem__, np.random.default_rng(0).permutation(len(dataset))), 0))
    yield ["All pieces of a 50 MB record, shuffled", f"{read:.2f} s", f"tokenizing it once: {once:.2f} s"]


def stream(source: Path, scratch: Path) -> Iterator[list[str]]:
    from transformers import AutoTokenizer

    path, tokenizer = scratch / "head.jsonl.zst", AutoTokenizer.from_pretrained(GPT2, model_max_length=10**9)
    with source.open("rb") as lines:
        path.write_bytes(zstandard.compress(b"".join(lines.readlines(30_000_000))))

    def loop() -> int:
        with path.open("rb") as file:
            lines = io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(file))
            return sum(len(tokenizer(json.loads(line)["text"])["input_ids"]) + 1 for line in lines)

    def ours() -> int:
        deque(dataset := tokpack.StreamingDataset(path, tokenizer=GPT2, seq_len=4096), 0)
        return dataset.counts["tokens"]

    check(loop() == ours(), "the tokens")
    seconds = median_seconds({"loop": loop, "ours": ours})
    yield [
        "Streaming 30 MB from zstd",
        f"{seconds['ours']:.2f} s",
        f"a Python loop: {seconds['loop'] / seconds['ours']:.1f}x as long",
    ]
    script = "import sys, tokpack\nfiles = [sys.argv[1]] * int(sys.argv[2])\n"
    script += f"for _ in tokpack.StreamingDataset(files, tokenizer={GPT2!r}, seq_len=4096): pass"
    small, large = (run_process([sys.executable, "-c", script, path, times]).megabytes for times in (2, 20))
    yield ["Memory while streaming 600 MB, torch included", f"{large:.0f} MB", f"60 MB: {small:.0f} MB"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSONL with over 50 MB of prose")
    corpus = parser.parse_args().file
    with corpus.open() as file, tempfile.TemporaryDirectory() as folder:
        text, at = "".join(json.loads(line)["text"] for line in file), Path(folder)
        print_table(
            ["Job", "tokpack", "Beside"],
            itertools.chain(pieces(text, at), stream(corpus, at), records(text, at), robustness(at)),
        )
