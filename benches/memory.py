"""The memory figures of `docs/limits.md`. `limits.py` runs this, where a bucket can be had.

Each case is a generator in a new process: it sets up, yields, and then does its work. The figure is how far the
process's private memory rises above what it had at the yield, which leaves out mapped files.
"""

import multiprocessing
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tokpack
from measure import BENCHES, GPT2, peak_growth, print_table

sys.path.insert(0, str(BENCHES.parent / "tests/interop"))
from servers import s3_variables, seaweedfs

DOCUMENTS = 10_000_000
FEWER = 3_000_000
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|endoftext|>{% endfor %}"

Case = Iterator[None]


def short_documents(count: int, **structure: Any) -> tokpack.TokenStore:
    """Returns random documents of about 80 tokens, which all begin alike."""
    generator = np.random.default_rng(0)
    offsets = np.append(0, (generator.lognormal(4, 0.8, count).astype(np.int64) + 6).cumsum())
    tokens = generator.integers(1, 50_000, offsets[-1], np.uint16)
    tokens[offsets[:-1, None] + np.arange(3)] = 1
    return tokpack.TokenStore.from_tokens(tokens, offsets=offsets, eos_id=0, **structure)


def packing(**options: Any) -> Case:
    store = tokpack.open("store")
    yield
    tokpack.pack(store, 4096, **options)


def packing_pairs(**options: Any) -> Case:
    store = short_documents(FEWER, pairs=True)
    yield
    tokpack.pack(store, 4096, **options)


def opening_a_plan(is_a_view: bool) -> Case:
    store = tokpack.open("store")
    store = store.select(np.arange(DOCUMENTS)) if is_a_view else store
    yield
    tokpack.PackedDataset(store, 4096, plan="store.plan")[0]


def running(sources: int, window: int | None, traces: bool = False) -> Case:
    store = tokpack.open("store")
    size = DOCUMENTS // sources
    parts = {f"{number}": store.select(np.arange(number * size, (number + 1) * size)) for number in range(sources)}
    stage = tokpack.Stage(sum(part.counts["tokens"] for part in parts.values()), seq_len=4096, global_batch_size=8)
    yield
    loader = tokpack.Loader(tokpack.Run(parts, [stage], window=window))
    for step, _ in enumerate(loader):
        if traces and step % 100 == 0:
            loader.trace(step)


def tokenizing(source: str, **options: Any) -> Case:
    tokpack.tokenize([{"text": "Imports"}], "out/first", tokenizer=GPT2)
    yield
    # Five times, so that there is work for every thread.
    tokpack.tokenize([source] * 5, "out/store", tokenizer=GPT2, **options)


def splitting_turns(turns: int) -> Case:
    messages = [{"role": ("user", "assistant")[at % 2], "content": f"Turn {at}. " * 20} for at in range(turns)]
    yield
    tokpack.tokenize([{"messages": messages}], "out", tokenizer=GPT2, chat_template=TEMPLATE, split_turns=True)


def exporting(format: str) -> Case:
    store = tokpack.open("fewer")
    yield
    store.export("out/export", format)


def reporting() -> Case:
    store = tokpack.open("store")
    store.select(range(100)).report("out/imports.html")
    yield
    store.report("out/report.html")


def training(place: str) -> Case:
    rows = tokpack.PackedDataset(tokpack.open(place, cache_dir="out", cache_bytes=50_000_000), 4096)
    yield
    for _ in zip(range(80), tokpack.Loader(rows, global_batch_size=8), strict=False):
        pass


def cases(prose: str) -> Iterator[tuple[str, int | None, Callable[..., Case], dict[str, Any]]]:
    """Yields each case's name, the documents that its figure is divided by, its function and the arguments."""
    for strategy in ("best-fit", "tight", "concat"):
        yield f"`pack`, `{strategy}`", DOCUMENTS, packing, {"strategy": strategy}
    yield "`pack` to a file, in windows of a million", 1_000_000, packing, {"window": 1_000_000, "output": "out/plan"}
    yield "`pack` of pairs", FEWER, packing_pairs, {}
    yield "`pack` of pairs, with `share_prefix`", FEWER, packing_pairs, {"share_prefix": True}
    yield "Opening a saved plan", DOCUMENTS, opening_a_plan, {"is_a_view": False}
    yield "Opening a saved plan on a view", DOCUMENTS, opening_a_plan, {"is_a_view": True}
    yield "A `Run` of 10 sources, start to end", None, running, {"sources": 10, "window": None}
    large_windows = {"sources": 10, "window": 200_000}
    yield "That with windows of 200,000, by the documents in them", 2_000_000, running, large_windows
    yield "That with `trace`", 2_000_000, running, large_windows | {"traces": True}
    for threads in (1, 2, 16, 64):
        yield f"`tokenize`, `threads={threads}`", None, tokenizing, {"source": prose, "threads": threads}
    yield "`tokenize` from a bucket, `threads=1`", None, tokenizing, {"source": "s3://data/prose.jsonl", "threads": 1}
    for turns in (1000, 2000):
        yield f"`split_turns` on one chat of {turns:,} turns", None, splitting_turns, {"turns": turns}
    for format in ("megatron", "olmo", "parquet"):
        yield f"`export` as `{format}`", FEWER, exporting, {"format": format}
    yield "`report`", DOCUMENTS, reporting, {}
    yield "A `Loader` on a disk", None, training, {"place": "long"}
    yield "A `Loader` on a bucket", None, training, {"place": "s3://data/long"}


def perform(function: Callable[..., Case], arguments: dict[str, Any]) -> int:
    warnings.simplefilter("ignore")
    case = function(**arguments)
    next(case)
    return peak_growth(lambda: next(case, None))


def rise_in_bytes(function: Callable[..., Case], arguments: dict[str, Any]) -> int:
    shutil.rmtree("out", ignore_errors=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(perform, function, arguments).result()


def rows(prose: str) -> Iterator[list[str]]:
    store = short_documents(DOCUMENTS).save("store")
    tokpack.pack(store, 4096, output="store.plan")
    store.select(range(FEWER)).save("fewer")
    tokpack.tokenize(prose, "long", tokenizer=GPT2).save("s3://data/long")
    for name, documents, function, arguments in cases(prose):
        rise = rise_in_bytes(function, arguments)
        for_each = f"{rise / documents:.0f} bytes for each of {documents:,}" if documents else ""
        yield [name, f"{rise / 1e6:,.0f} MB", for_each]


if __name__ == "__main__":
    source = os.path.abspath(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.mkdir("s3")
        with seaweedfs(Path(folder, "s3")) as (port, client):
            os.environ.update(s3_variables(port))
            client.upload_file(source, "data", "prose.jsonl")
            print_table(["Work", "Private memory that it adds", "By documents"], rows(source))
