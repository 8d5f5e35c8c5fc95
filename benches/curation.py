"""The cost of `keep` and of an append, and `duplicates` and `overlaps` beside datatrove's."""

import json
import random
import shutil
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tokpack
import with_datatrove
from measure import BENCHES, GPT2, check, in_turn, median_seconds, peak_growth, print_table, run_parts, seconds_of

sys.path.insert(0, str(BENCHES.parent / "tests/support"))
import plain_overlaps

KEEP = ["id", "source"]
SHARDS = 1000
MANY_DOCUMENTS = 10_000_000
QUESTIONS = 1000
# datatrove's search for n-grams is slow, so both search only this much of each file.
SEARCHED_BYTES = 10_000_000


def records_of(path: Path) -> Iterator[dict]:
    with path.open("rb") as lines:
        yield from map(json.loads, lines)


def write_records(path: Path, records: list[dict]) -> Path:
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    return path


def keep(files: list[Path], scratch: Path) -> None:
    def row(path: Path) -> list[str]:
        def job(**options: object) -> float:
            shutil.rmtree(scratch / "keep", ignore_errors=True)
            return seconds_of(lambda: tokpack.tokenize(path, scratch / "keep", tokenizer=GPT2, **options))

        times = in_turn({"without": job, "with": lambda: job(keep=KEEP)}, 15)
        without, with_keep = map(statistics.median, times.values())
        store = tokpack.open(scratch / "keep")
        for name in KEEP:
            check(store.column(name).tolist() == [each[name] for each in records_of(path) if each["text"]], name)
        return [path.name, f"{without:.3f} s", f"{with_keep:.3f} s", f"{with_keep / without - 1:+.1%}"]

    print_table(["Input", "Without `keep`", "With two fields", "Cost"], map(row, files))


def append(files: list[Path], scratch: Path) -> None:
    old = max(files, key=lambda path: path.stat().st_size)
    size = old.stat().st_size
    with min(files, key=lambda path: path.stat().st_size).open("rb") as lines:
        new = scratch / "new.jsonl"
        new.write_bytes(b"".join(lines.readlines(size // 100)))
    line = write_records(scratch / "line.jsonl", [{"text": "A"}])

    def seconds(inputs: list[Path], output: str) -> float:
        # A unit within one huge record gives no shard, so there are a few more.
        options = {"tokenizer": GPT2, "unit_bytes": size // (SHARDS + 20), "append": True}
        return seconds_of(lambda: tokpack.tokenize(inputs, scratch / "growing" / output, **options))

    def times() -> list[float]:
        shutil.rmtree(scratch / "growing", ignore_errors=True)
        return [seconds([line], "line"), seconds([old], "store"), seconds([old, new], "store")]

    start_up, first, appended = map(statistics.median, zip(*(times() for _ in range(5)), strict=True))
    shards = len(tokpack.open(scratch / "growing/store").revisions[0].prefixes)
    check(shards >= SHARDS, "the shards")
    share = (appended - start_up) / (first - start_up)
    figures = [*(f"{each:.3f} s" for each in (start_up, first, appended)), f"{share:.1%}"]
    print_table(["Start-up", f"First job, {shards:,} shards", "Appending 1%", "Share, start-up aside"], [figures])


def many_duplicates(scratch: Path) -> None:
    generator = np.random.default_rng(0)
    distinct = MANY_DOCUMENTS * 9 // 10
    offsets = np.append(0, generator.integers(20, 180, distinct).cumsum())
    ids = generator.integers(0, 50_000, offsets[-1], np.uint16)
    chosen = generator.permutation(MANY_DOCUMENTS) % distinct
    store = tokpack.TokenStore.from_tokens(ids, offsets=offsets).select(chosen).save(scratch / "many")
    expected = np.ones(MANY_DOCUMENTS, bool)
    expected[np.unique(chosen, return_index=True)[1]] = False
    check(np.array_equal(store.duplicates(), expected), "the duplicates")

    seconds = median_seconds({"tokpack": store.duplicates}, 5)["tokpack"]
    gigabytes = 2 * store.counts["tokens"] / 1e9
    row = [f"{gigabytes:.1f} GB", f"{seconds:.2f} s", f"{gigabytes / seconds:.1f} GB/s"]
    row.append(f"{peak_growth(store.duplicates) / MANY_DOCUMENTS:.1f}")
    print_table([f"Tokens of {MANY_DOCUMENTS:,} documents", "`duplicates`", "Rate", "Bytes for each"], [row])
    shutil.rmtree(scratch / "many")


def duplicates(files: list[Path], scratch: Path) -> list[str]:
    records = [record for path in files for record in records_of(path) if record["text"]]
    records += records[::10]
    halves = with_datatrove.write_halves(records, scratch / "repeated")
    store = tokpack.tokenize(halves, scratch / "repeated-store", tokenizer=GPT2)
    theirs = []
    contenders = {
        "tokpack": lambda: tokpack.open(store.path).duplicates(),
        "datatrove": lambda: theirs.append(with_datatrove.count_unique(halves, scratch / f"unique-{len(theirs)}")),
    }
    seconds = median_seconds(contenders)
    unique = len({record["text"] for record in records})
    check((~store.duplicates()).sum() == theirs[0] == unique, "the unique documents")
    return ratio_row("Exact duplicates", halves, seconds)


def planted(records: list[dict], generator: random.Random) -> tuple[list[str], list[int]]:
    """Puts questions into some records, in other case and spacing. Returns the questions and those records."""
    words = sorted(
        {word for each in records[::50] for word in each["text"].split() if word.isascii() and word.isalpha()}
    )
    questions = [" ".join(generator.sample(words, generator.randint(8, 30))) + "?" for _ in range(QUESTIONS)]
    hosts = generator.sample(range(len(records)), QUESTIONS)
    for question, host in zip(questions, hosts, strict=True):
        changed = "".join(word.upper() + generator.choice([" ", "  ", "\n", "\t"]) for word in question.split())
        head, _, tail = records[host]["text"].partition("\n")
        records[host] = records[host] | {"text": f"{head}\n{changed}{tail}"}
    return questions, hosts


def all_overlaps(files: list[Path], scratch: Path) -> None:
    records = [record for path in files for record in records_of(path) if record["text"]]
    questions, hosts = planted(records, random.Random(0))
    path = write_records(scratch / "planted.jsonl", records)
    store = tokpack.tokenize(path, scratch / "planted", tokenizer=GPT2)
    found = store.overlaps(questions)
    check(found[hosts].all(), "the planted questions")
    check(found.tolist() == plain_overlaps.overlaps((each["text"] for each in records), questions), "plain Python")
    seconds = median_seconds({"tokpack": lambda: store.overlaps(questions)})["tokpack"]
    row = [f"{path.stat().st_size / 1e6:,.0f} MB", f"{seconds:.2f} s", f"{found[hosts].sum():,}", f"{found.sum():,}"]
    print_table(["Text", "`overlaps`", f"Found of {QUESTIONS:,} planted", "Marked, as in plain Python"], [row])


def overlaps(files: list[Path], scratch: Path) -> list[str]:
    records = []
    for path in files:
        with path.open("rb") as lines:
            records += [record for record in map(json.loads, lines.readlines(SEARCHED_BYTES)) if record["text"]]
    generator = random.Random(1)
    generator.shuffle(records)
    questions, hosts = planted(records, generator)
    halves = with_datatrove.write_halves(records, scratch / "searched")
    store = tokpack.tokenize(halves, scratch / "searched-store", tokenizer=GPT2)
    index = with_datatrove.index_of(questions, scratch / "index")
    theirs = []
    contenders = {
        "tokpack": lambda: tokpack.open(store.path).overlaps(questions),
        "datatrove": lambda: theirs.append(with_datatrove.count_clean(halves, index, scratch / f"clean-{len(theirs)}")),
    }
    seconds = median_seconds(contenders)
    check(store.overlaps(questions)[hosts].all(), "the planted questions")
    # It has no rule for a question of under 13 words.
    check(len(records) - theirs[0] == sum(len(question.split()) >= 13 for question in questions), "datatrove's count")
    return ratio_row("Overlaps of 13 words", halves, seconds)


def ratio_row(job: str, folder: Path, seconds: dict[str, float]) -> list[str]:
    megabytes = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
    ours, theirs = seconds.values()
    return [job, f"{megabytes:,.0f} MB", f"{ours:.3f} s", f"{theirs:.1f} s", f"{theirs / ours:,.0f}x"]


def beside_datatrove(files: list[Path], scratch: Path) -> None:
    rows = (job(files, scratch) for job in (duplicates, overlaps))
    print_table(["Job", "Text", "tokpack", "datatrove", "Ratio"], rows)


PARTS = {
    "keep": keep,
    "append": append,
    "duplicates": lambda files, scratch: many_duplicates(scratch),
    "overlaps": all_overlaps,
    "datatrove": beside_datatrove,
}

if __name__ == "__main__":
    run_parts(PARTS, __doc__, files="JSONL with text, id and source")
