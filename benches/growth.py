"""Costs that must grow no faster than the job: each at one size, and at ten times it. `limits.py` runs this too.

Each case is a generator in a new process: it sets up, yields, and then does its work.
"""

import argparse
import contextlib
import datetime
import io
import json
import multiprocessing
import pickle
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.dataset
import tokpack
from measure import GPT2, check, peak_growth, print_table
from tokpack.cli import main

# It yields how many units of work follow, where the time is to be given for one.
Case = Iterator[int]


def random_documents(count: int, length: int = 8) -> tokpack.TokenStore:
    ids = np.random.default_rng(0).integers(1, 50_000, count * length, np.uint16)
    return tokpack.TokenStore.from_tokens(ids, offsets=length * np.arange(count + 1), eos_id=0)


def write_lines(path: Path, records: Iterator[dict] | list[dict]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def filter_views(documents: int, folder: Path) -> Case:
    store = random_documents(documents).save(folder / "store")
    buckets = np.random.default_rng(0).integers(0, 480, documents, np.int16)
    yield 1
    views = [store.filter(buckets == bucket) for bucket in range(480)]
    check(sum(map(len, pickle.loads(pickle.dumps(views)))) == documents, "the views")


def revisions(appends: int, folder: Path) -> Case:
    for day in range(appends + 1):
        path = write_lines(folder / f"{day}.jsonl", [{"input_ids": [day, 1]}])
        store = tokpack.tokenize(path, folder / "store", shape="tokens", append=True)
    yield 1
    check(len(store.revisions) == appends + 1 and len(store.revisions[appends // 2]) == appends // 2 + 1, "a revision")
    with contextlib.redirect_stdout(io.StringIO()):
        check(main(["info", str(store.path)]) == 0, "info")


def wide_records(columns: int, folder: Path) -> Case:
    names = [f"score_{number}" for number in range(columns)]
    count = 5_000_000 // columns
    path = write_lines(folder / "wide.jsonl", ({"text": "A"} | dict.fromkeys(names, row) for row in range(count)))
    tokpack.tokenize([{"text": "A"}], folder / "first", tokenizer=GPT2)
    yield count
    store = tokpack.tokenize(path, folder / "store", tokenizer=GPT2, keep=names)
    check(store.column(names[-1])[-1] == count - 1, "the last column")


def namesakes(files: int, folder: Path) -> Case:
    for number in range(2 * files):
        write_lines(folder / f"{number // files}/{number}/part.jsonl", [{"text": f"Document {number:09}"}])
    tokpack.tokenize(folder / "0", folder / "store", tokenizer=GPT2)
    yield 1
    store = tokpack.tokenize([folder / "0", folder / "1"], folder / "store", tokenizer=GPT2, append=True)
    check(len(store) == 2 * files, "the appended files")


def joined_views(views: int, folder: Path) -> Case:
    store = random_documents(1_000_000, 100).save(folder / "store")
    joined = tokpack.TokenStore.concat([store[start::views] for start in range(views)])
    yield 1
    check(joined.verify()["documents"] == len(store), "what was verified")


def splits_and_joins(rounds: int, folder: Path) -> Case:
    store = random_documents(100_000).save(folder / "store")
    yield 1
    for seed in range(rounds):
        store = tokpack.TokenStore.concat(store.split([0.5, 0.5], seed))
    check(np.array_equal(np.sort(store.indices), np.arange(100_000)), "the documents")


def loader_with_columns(documents: int, folder: Path) -> tokpack.Loader:
    numbers = np.arange(documents)
    store = random_documents(documents, 80).with_column("score", numbers / 7)
    store = store.with_column("url", [f"https://example.org/{number}" for number in range(documents)])
    dataset = tokpack.PackedDataset(store.save(folder / "store"), 4096)
    return tokpack.Loader(dataset, global_batch_size=8, prefetch=0)


def batch_columns(documents: int, folder: Path) -> Case:
    batches = iter(loader_with_columns(documents, folder))
    first, *others = (next(batches) for _ in range(51))
    first.column("score")
    yield len(others)
    check(all(len(batch.column("score")) == 408 for batch in others), "a value for each segment")


def traces(documents: int, folder: Path) -> Case:
    loader = loader_with_columns(documents, folder)
    loader.trace(0)
    yield 20
    for piece in (piece for step in range(1, 21) for piece in loader.trace(step)):
        check(piece["columns"]["score"] == piece["document"] / 7, "a traced column")


def string_column(documents: int, folder: Path) -> Case:
    """The strings are the names of Hive partitions, and a timestamp is kept beside them."""
    hours = np.arange(documents) % 24
    times = np.datetime64("2026-01-01T00:00:00") + 3600 * hours
    table = pyarrow.table({"text": ["A"] * documents, "crawl": [f"CC-MAIN-{hour}" for hour in hours], "seen": times})
    pyarrow.dataset.write_dataset(
        table, folder / "data", format="parquet", partitioning=["crawl"], partitioning_flavor="hive"
    )
    store = tokpack.tokenize(folder / "data", folder / "store", tokenizer=GPT2, keep=["crawl", "seen"])
    check(store[:1].column("seen")[0] == datetime.datetime(2026, 1, 1).isoformat(), "the timestamp")
    yield 1
    column = store.column("crawl")
    check(len(set(map(id, column.data[::101]))) == 24, "one object for each string")


CASES: dict[str, tuple[Callable[[int, Path], Case], list[int]]] = {
    "480 `filter` views, pickled and back; by documents": (filter_views, [2_000_000]),
    "`revisions` and `info`; by appends": (revisions, [365]),
    "`keep`, for one record; by columns": (wide_records, [50, 500]),
    "Appending files of one name and size; by files": (namesakes, [2_000, 20_000]),
    "`verify` of joined views of one store; by views": (joined_views, [100]),
    "`split` and `concat` of 100,000 documents; by rounds": (splits_and_joins, [20]),
    "`batch.column`, for one batch; by documents": (batch_columns, [300_000, 3_000_000]),
    "`trace` with two columns, for one step; by documents": (traces, [3_000_000]),
    "A column of 24 different strings; by documents": (string_column, [1_000_000]),
}


def measured(case: Callable[[int, Path], Case], size: int) -> tuple[float, int]:
    """Returns the seconds for one unit of a case's work, and the most private memory that all of it adds."""
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        work = case(size, Path(folder))
        units = next(work)
        seconds = []

        def timed() -> None:
            start = time.perf_counter()
            next(work, None)
            seconds.append(time.perf_counter() - start)

        memory = peak_growth(timed)
    return seconds[0] / units, memory


def row(name: str) -> list[str]:
    case, sizes = CASES[name]
    sizes = [*sizes, 10 * sizes[-1]]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        seconds, memory = zip(*(pool.apply(measured, [case, size]) for size in sizes), strict=True)
    unit, scale = ("s", 1) if seconds[-1] > 1 else ("ms", 1e3)
    times = "; ".join(f"{scale * each:.3g}" for each in seconds)
    megabytes = "; ".join(f"{each / 1e6:,.0f}" for each in memory)
    return [name, "; ".join(f"{size:,}" for size in sizes), f"{times} {unit}", f"{megabytes} MB"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[case.__name__ for case, _ in CASES.values()])
    only = parser.parse_args().only
    names = [name for name, (case, _) in CASES.items() if not only or case.__name__ in only]
    print_table(["Work", "Sizes", "Time", "Memory"], map(row, names))
