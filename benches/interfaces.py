"""Every feature through Python and the command line, on a small and a large input, in million tokens a second.

All rows work on the same text, so each can be set beside JSONL. A command's time is its whole process, and so it is
set beside the command that tokenizes JSONL.
"""

import argparse
import gc
import itertools
import json
import logging
import re
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pyarrow
import pyarrow.csv
import pyarrow.parquet
import tokpack
import torch
from measure import SMOLLM3, TOKPACK, check, print_table, run_process

RECORD_CHARACTERS = 3000
SIZES = {"small": 600, "large": 60_000}
SEQ_LEN = 4096
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
JSONL = "tokenize: JSONL"
JSONL_COMMAND = "`tokpack tokenize`: JSONL"


class Inputs:
    """The same texts in every form. Each is made when a case first needs it, before the timing."""

    def __init__(self, texts: list[str], tokenizer: str, folder: Path) -> None:
        self.texts = texts
        self.tokenizer = tokenizer
        self.folder = folder
        self._numbers = itertools.count()

    def output(self, suffix: str = "") -> Path:
        """Returns a new path, which is cleared after each timing."""
        (self.folder / "out").mkdir(exist_ok=True)
        return self.folder / f"out/{next(self._numbers)}{suffix}"

    def lines(self, name: str, records: Any) -> Path:
        path = self.folder / f"{name}.jsonl"
        with path.open("w") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
        return path

    def written(self, name: str, write: Callable[[Path], object]) -> Path:
        write(self.folder / name)
        return self.folder / name

    def chats(self, characters: int) -> list[dict[str, Any]]:
        """Returns a chat of six turns of that size for each text."""
        roles = ["user", "assistant"] * 3
        turns = ([text[at * characters :][:characters] or "x" for at in range(6)] for text in self.texts)
        return [{"messages": [{"role": r, "content": c} for r, c in zip(roles, own, strict=True)]} for own in turns]

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        return [{"text": text, "url": f"site{number % 999}"} for number, text in enumerate(self.texts)]

    @cached_property
    def table(self) -> pyarrow.Table:
        return pyarrow.Table.from_pylist(self.records)

    @cached_property
    def jsonl(self) -> Path:
        return self.lines("text", self.records)

    @cached_property
    def text_files(self) -> Path:
        (self.folder / "txt").mkdir()
        for number, text in enumerate(self.texts):
            (self.folder / f"txt/{number:06}.txt").write_text(text)
        return self.folder / "txt"

    @cached_property
    def chat_file(self) -> Path:
        return self.lines("chats", self.chats(RECORD_CHARACTERS // 6))

    @cached_property
    def store(self) -> tokpack.TokenStore:
        return tokpack.tokenize(self.jsonl, self.folder / "store", tokenizer=self.tokenizer, keep=["url"])

    @cached_property
    def chat_store(self) -> tokpack.TokenStore:
        options = {"tokenizer": self.tokenizer, "chat_template": TEMPLATE}
        return tokpack.tokenize(self.chat_file, self.folder / "chat-store", **options)

    @cached_property
    def rows(self) -> tokpack.PackedDataset:
        return tokpack.PackedDataset(self.chat_store, SEQ_LEN)

    @cached_property
    def lists(self) -> list[list[int]]:
        return [ids.tolist() for ids in self.store]


class Work(NamedTuple):
    """What is timed: a call or a command. Without `tokens`, the call returns a store, whose tokens count."""

    action: Callable[[], Any] | Callable[[], list[object]]
    tokens: int | None = None
    is_a_command: bool = False


# Each has a name, and a function that makes its inputs and returns its work.
Cases = Iterator[tuple[str, Callable[[], Work]]]


def on(store: tokpack.TokenStore, action: Callable[[], Any]) -> Work:
    return Work(action, store.counts["tokens"])


def tokenizing(data: Inputs) -> Cases:
    def job(source: Any, **options: Any) -> Work:
        options = {"tokenizer": data.tokenizer, **options}
        return Work(lambda: tokpack.tokenize(source, data.output(), **options))

    def one_group(path: Path) -> None:
        pyarrow.parquet.write_table(data.table, path, row_group_size=10**9)

    def reading(folder: Path) -> Work:
        return on(data.store, lambda: sum(len(file.read_bytes()) for file in folder.iterdir()))

    def chats(source: Any, **options: Any) -> Work:
        return job(source, chat_template=TEMPLATE, **options)

    def ids(source: Any) -> Work:
        return job(source, tokenizer=None, shape="tokens")

    yield JSONL, lambda: job(data.jsonl)
    yield "tokenize: JSONL, with `keep`", lambda: job(data.jsonl, keep=["url"])
    yield (
        "tokenize: JSON array",
        lambda: job(data.written("a.json", lambda at: at.write_text(json.dumps(data.records)))),
    )
    yield "tokenize: Parquet, one row group", lambda: job(data.written("a.parquet", one_group))
    yield "tokenize: CSV", lambda: job(data.written("a.csv", lambda path: pyarrow.csv.write_csv(data.table, path)))
    yield "tokenize: a text file for each record", lambda: job(data.text_files)
    yield "text files: Python's bare `read_bytes`", lambda: reading(data.text_files)
    yield "tokenize: list of dicts", lambda: job(data.records)
    yield "tokenize: Arrow table", lambda: job(data.table)
    yield "tokenize: `datasets`", lambda: job(datasets.Dataset(data.table))
    yield "tokenize: `datasets`, shuffled", lambda: job(datasets.Dataset(data.table).shuffle(0))
    yield "tokenize: `IterableDataset`", lambda: job(datasets.Dataset(data.table).to_iterable_dataset())
    yield "ready tokens: JSONL", lambda: ids(data.lines("ids", ({"input_ids": each} for each in data.lists)))
    yield "ready tokens: Arrow table", lambda: ids(pyarrow.table({"input_ids": data.lists}))
    yield "ready tokens: list of dicts", lambda: ids([{"input_ids": each} for each in data.lists])
    yield "chats: JSONL", lambda: chats(data.chat_file)
    yield "chats: turns of 40 characters", lambda: chats(data.lines("short", data.chats(40)))
    yield "chats: `datasets`", lambda: chats(datasets.Dataset.from_list(data.chats(RECORD_CHARACTERS // 6)))
    yield "chats: `split_turns`", lambda: chats(data.chat_file, split_turns=True)


def in_memory(data: Inputs) -> Cases:
    def given(sequences: Any, action: Callable[[Any], Any]) -> Work:
        return Work(lambda: action(sequences), sum(map(len, sequences)))

    def packed(sequences: Any) -> Any:
        return tokpack.pack_tokens(sequences, SEQ_LEN)

    yield "`from_tokens`: lists", lambda: given(data.lists, tokpack.TokenStore.from_tokens)
    yield "lists: Python's bare `sum`", lambda: given(data.lists, lambda lists: sum(map(sum, lists)))
    yield "`pack_tokens`: lists", lambda: given(data.lists, packed)
    yield "`pack_tokens`: arrays", lambda: given(list(data.store), packed)
    yield "`pack_tokens`: tensors", lambda: given([*map(torch.from_numpy, data.store)], packed)
    yield "`store[i]`", lambda: on(data.store, lambda: sum(map(len, data.store)))
    yield "`decode(i)`", lambda: on(data.store, lambda: sum(map(len, map(data.store.decode, range(len(data.store))))))


def curating(data: Inputs) -> Cases:
    actions = {
        "`split`": lambda store: store.split([0.9, 0.1]),
        "`duplicates`": lambda store: store.duplicates(),
        "`clusters`": lambda store: store.clusters(),
        "`overlaps`": lambda store: store.overlaps([text[:300] for text in data.texts[:500]]),
        "`save` of a view": lambda store: store[1:].save(data.output()),
        "`save` of a view, `copy=False`": lambda store: store[1:].save(data.output(), copy=False),
        "`verify`": lambda store: store.verify(),
        "`report`": lambda store: store.report(data.output(".html")),
    }
    for name, action in actions.items():
        yield name, lambda action=action: on(data.store, lambda: action(data.store))


def exporting(data: Inputs) -> Cases:
    def export(store: tokpack.TokenStore, format: str, **options: Any) -> Work:
        return on(store, lambda: store.export(data.output(), format, **options))

    for format in "megatron", "olmo", "datatrove", "parquet":
        yield f"export: {format}", lambda format=format: export(data.store, format)
    yield "export: parquet, packed chats", lambda: export(data.chat_store, "parquet", seq_len=SEQ_LEN)
    yield "export: bridge", lambda: export(data.chat_store, "bridge", seq_len=SEQ_LEN)
    yield "export: `store.to_hf`", lambda: on(data.chat_store, data.chat_store.to_hf)
    yield "export: `dataset.to_hf`", lambda: on(data.chat_store, data.rows.to_hf)


def loading(data: Inputs) -> Cases:
    def epoch(rows: Any, use: Callable[[Any], Any] = id, **options: Any) -> Work:
        def run() -> None:
            for batch in tokpack.Loader(rows, global_batch_size=16, return_tensors="pt", **options):
                use(batch)

        return on(rows.documents, run)

    def collated() -> Work:
        loader = torch.utils.data.DataLoader(data.rows, 16, collate_fn=tokpack.hf.Collator())
        return on(data.chat_store, lambda: sum(1 for _ in loader))

    def run() -> Work:
        stage = tokpack.Stage(passes={"text": 1}, seq_len=SEQ_LEN, global_batch_size=16)
        return on(data.store, lambda: sum(1 for _ in tokpack.Loader(tokpack.Run({"text": data.store}, [stage]))))

    def stream() -> None:
        for _ in tokpack.StreamingDataset(data.jsonl, tokenizer=data.tokenizer, seq_len=SEQ_LEN):
            pass

    def indexed() -> Any:
        return tokpack.JsonlDataset(data.jsonl, tokenizer=data.tokenizer, cache_dir=data.output())

    yield "`Loader`", lambda: epoch(data.rows)
    yield "`Loader`: `padding_free`", lambda: epoch(data.rows, padding_free=True)
    yield "`Loader`: `micro_batches`", lambda: epoch(data.rows, lambda batch: list(batch.micro_batches(1)))
    yield "`Loader`: `loss_weights`", lambda: epoch(data.rows, lambda batch: batch.loss_weights("sample"))
    yield "`Loader`: `context_slice`", lambda: epoch(data.rows, lambda batch: batch.context_slice(0, 2, "zigzag"))
    yield "`Loader`: `share_prefix`", lambda: epoch(tokpack.PackedDataset(data.chat_store, SEQ_LEN, share_prefix=True))
    yield "`Loader`: a `Run`", run
    yield "`DataLoader` with a `Collator`", collated
    yield "`StreamingDataset`", lambda: on(data.store, stream)
    yield "`JsonlDataset` with a tokenizer", lambda: on(data.store, indexed)


def commands(data: Inputs) -> Cases:
    def command(*words: object, suffix: str | None = "") -> Work:
        def line() -> list[object]:
            return [*TOKPACK, *words, *([] if suffix is None else ["--output", data.output(suffix)])]

        return Work(line, data.store.counts["tokens"], is_a_command=True)

    def split() -> Work:
        line = [*TOKPACK, "split", data.store.path, "--fractions", 0.9, 0.1, "--output"]
        return Work(lambda: [*line, data.output(), data.output()], data.store.counts["tokens"], is_a_command=True)

    yield JSONL_COMMAND, lambda: command("tokenize", data.jsonl, "-t", data.tokenizer)
    yield "`tokpack tokenize`: text files", lambda: command("tokenize", data.text_files, "-t", data.tokenizer)
    yield "`tokpack filter --similarity`", lambda: command("filter", data.store.path, "--similarity", 0.8)
    yield "`tokpack split`", split
    yield "`tokpack pack`", lambda: command("pack", data.store.path, "--seq-len", SEQ_LEN)
    for format in "megatron", "parquet":
        yield f"`tokpack export`: {format}", lambda own=format: command("export", data.store.path, "--format", own)
    yield "`tokpack verify`", lambda: command("verify", data.store.path, suffix=None)
    yield "`tokpack info`", lambda: command("info", data.store.path, suffix=None)
    yield "`tokpack report`", lambda: command("report", data.store.path, suffix=".html")


class Timing(NamedTuple):
    rate: float
    cores: float


def timed(work: Work, data: Inputs) -> Timing:
    if work.is_a_command:
        seconds, _, cpu_seconds, _ = run_process(work.action())
        tokens = work.tokens
    else:
        start, cpu_start = time.perf_counter(), time.process_time()
        result = work.action()
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        tokens = work.tokens or result.counts["tokens"]
    check(tokens, "the tokens")
    shutil.rmtree(data.folder / "out", ignore_errors=True)
    return Timing(tokens / seconds / 1e6, cpu_seconds / seconds)


def measured(data: Inputs, only: str, rounds: int) -> Iterator[tuple[str, Timing, float]]:
    """Yields each case's median, and its ratio to JSONL, with which it takes turns."""
    groups = tokenizing, in_memory, curating, exporting, loading, commands
    cases = dict(itertools.chain.from_iterable(group(data) for group in groups))
    for name in filter(re.compile(only).search, cases):
        work = cases[name]()
        jsonl = cases[JSONL_COMMAND if work.is_a_command else JSONL]()
        # Otherwise the collector would go through all the inputs during a timing.
        gc.freeze()
        own, beside = zip(*((timed(work, data), timed(jsonl, data)) for _ in range(rounds)), strict=True)
        median = statistics.median_low(own)
        yield name, median, median.rate / statistics.median_low(beside).rate


def texts_of(path: Path, count: int) -> list[str]:
    with path.open("rb") as lines:
        texts = (json.loads(line)["text"] for line in lines)
        parts = (text[at : at + RECORD_CHARACTERS] for text in texts for at in range(0, len(text), RECORD_CHARACTERS))
        return list(itertools.islice(parts, count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSONL with up to 180 MB of text")
    parser.add_argument("--tokenizer", default=SMOLLM3)
    parser.add_argument("--only", default="", metavar="REGEX", help="time only the rows that match it")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    datasets.disable_progress_bars()
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as folder:
            data = Inputs(texts_of(arguments.file, SIZES[size]), arguments.tokenizer, Path(folder))
            header = [
                f"{data.store.counts['tokens'] / 1e6:.1f} million tokens",
                "Million a second",
                "Of JSONL",
                "Cores",
            ]
            results = measured(data, arguments.only, arguments.rounds)
            print_table(
                header, ([name, f"{own.rate:,.1f}", f"{ratio:.2f}", f"{own.cores:.1f}"] for name, own, ratio in results)
            )


if __name__ == "__main__":
    main()
