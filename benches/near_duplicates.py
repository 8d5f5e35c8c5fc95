"""Near duplicates: what is found, the speed beside Daft, rensa and datatrove, and how the cost grows."""

import itertools
import multiprocessing
import os
import random
import shutil
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import orjson
import tokpack
from measure import BENCHES, GPT2, check, in_turn, median_seconds, peak_growth, print_table, run_parts, seconds_of

sys.path.insert(0, str(BENCHES.parent / "tests/support"))
from plain_similarity import edited, jaccard, linked, shingles

# Daft would report each query to its makers.
os.environ["DO_NOT_TRACK"] = "1"

THRESHOLDS = 0.7, 0.8, 0.9
PLANTED = 1000
# Editing a longer document in plain Python takes too long.
LONGEST_PLANTED = 5000
# FineWeb's number. tokpack has fewer, and checks its candidates.
PEER_HASHES = 112
# datatrove is slow, so both get only this much of each file.
DATATROVE_BYTES = 10_000_000
CORES = len(os.sched_getaffinity(0))


def texts_of(path: Path, size: int = -1) -> list[str]:
    with path.open("rb") as lines:
        return [text for line in lines.readlines(size) if (text := orjson.loads(line)["text"])]


def plant(store: tokpack.TokenStore, low: float, high: float, order: Iterator[int]) -> dict[int, list[int]]:
    """Returns an edited copy of each of some documents, by its index."""
    copies = ((index, edited(store[index].tolist(), low, high, random.Random(index))) for index in order)
    return dict(itertools.islice(((index, copy) for index, copy in copies if copy), PLANTED))


def accuracy(files: list[Path], scratch: Path) -> None:
    def row(path: Path, similarity: float) -> list[object]:
        store = tokpack.tokenize(path, scratch / path.stem, tokenizer=GPT2)
        order = np.random.default_rng(0).permutation(np.flatnonzero(store.lengths <= LONGEST_PLANTED)).tolist()
        above = plant(store, similarity + 0.05, similarity + 0.06, iter(order))
        below = plant(store, similarity - 0.11, similarity - 0.1, reversed(order))
        copies = tokpack.TokenStore.from_tokens([*above.values(), *below.values()])
        both = tokpack.TokenStore.concat([store, copies])
        clusters = both.clusters(similarity)
        is_joined = clusters[[*above, *below]] == clusters[len(store) :]

        def is_joined_directly(index: int, copy: int) -> bool:
            members = np.flatnonzero(clusters == clusters[index]).tolist()
            sets = {member: shingles(both[member].tolist()) for member in members}
            check(jaccard(sets[index], sets[copy]) < similarity, "a planted pair")
            return copy not in linked(index, sets, similarity)

        pairs_below = zip(below, itertools.count(len(store) + len(above)))
        wrong = sum(is_joined_directly(*pair) for pair in itertools.compress(pairs_below, is_joined[len(above) :]))
        found = is_joined[: len(above)]
        return [path.name, similarity, f"{found.sum():,} of {len(above):,}", f"{wrong:,} of {len(below):,}"]

    header = ["Input", "`similarity`", "Found, 0.05 above it", "Joined directly, 0.1 below it"]
    print_table(header, itertools.starmap(row, itertools.product(files, THRESHOLDS)))


def sign_with_daft(texts: list[str]) -> Callable[[], object]:
    import daft
    from daft.functions import minhash

    frame = daft.from_pydict({"text": texts}).into_batches(len(texts) // (32 * CORES) + 1).collect()
    signatures = minhash(frame["text"], num_hashes=PEER_HASHES, ngram_size=5, hash_function="xxhash")
    return lambda: check(len(frame.select(signatures).collect()) == len(texts), "Daft's signatures")


_texts: list[str] = []


def _rensa_share(start: int) -> int:
    from rensa import RMinHash

    signatures = []
    for text in _texts[start :: 8 * CORES]:
        words = text.split()
        signature = RMinHash(PEER_HASHES, 0)
        signature.update(list(map(" ".join, zip(*(words[at:] for at in range(5)), strict=False))))
        signatures.append(signature.digest())
    return len(signatures)


def speed(files: list[Path], scratch: Path) -> None:
    def row(path: Path) -> list[str]:
        _texts[:] = texts_of(path)
        store = tokpack.tokenize(path, scratch / path.stem, tokenizer=GPT2)
        outputs = (scratch / f"{path.stem}-{number}" for number in itertools.count())
        # The workers get the texts as they are forked, before the timing.
        with multiprocessing.get_context("fork").Pool(CORES) as pool:
            contenders = {
                "tokpack": lambda: tokpack.open(store.path).duplicates(0.8),
                "Daft": sign_with_daft(_texts),
                "rensa": lambda: check(sum(pool.map(_rensa_share, range(8 * CORES), 1)) == len(_texts), "rensa"),
                "tokenize": lambda: tokpack.tokenize(path, next(outputs), tokenizer=GPT2),
            }
            ours, daft, rensa, tokenizing = median_seconds(contenders, 5).values()
        times = [f"{seconds:.3f} s" for seconds in (ours, daft, rensa)]
        marked = f"{store.duplicates(0.8).mean():.1%}"
        return [path.name, marked, *times, f"{min(daft, rensa) / ours:.1f}x", f"{tokenizing / ours:.1f}x"]

    header = ["Input", "Marked", "tokpack, whole job", "Daft, signatures", "rensa, signatures"]
    print_table([*header, "Over the faster", "Over `tokenize`"], map(row, files))


def datatrove(files: list[Path], scratch: Path) -> None:
    import with_datatrove

    records = [{"text": text} for path in files for text in texts_of(path, DATATROVE_BYTES)]
    records += [{"text": record["text"] + " Thanks for reading."} for record in records[::10]]
    random.Random(0).shuffle(records)
    halves = with_datatrove.write_halves(records, scratch / "halves")
    store = tokpack.tokenize(halves, scratch / "store", tokenizer=GPT2)
    theirs = []
    contenders = {
        "tokpack": lambda: tokpack.open(store.path).duplicates(0.75),
        "datatrove": lambda: theirs.append(with_datatrove.count_near_duplicates(halves, scratch / str(len(theirs)))),
    }
    ours, seconds = median_seconds(contenders).values()
    marked = int(store.duplicates(0.75).sum())
    # It compares words and checks no candidate, so the counts are only near each other.
    check(0.75 < marked / theirs[0] < 1.33, f"{marked} near duplicates, beside datatrove's {theirs[0]}")
    size = f"{sum(file.stat().st_size for file in halves.iterdir()) / 1e6:,.0f} MB"
    row = [size, f"{ours:.3f} s", f"{seconds:.1f} s", f"{seconds / ours:,.0f}x", f"{marked:,} and {theirs[0]:,}"]
    print_table(["Text", "tokpack", "datatrove", "Ratio", "Marked"], [row])


def random_store(count: int, page: str, path: Path) -> Path:
    """Writes documents of 100 random ids. A tenth of them may be `"copies"` of one page, or `"edits"` of it."""
    generator = np.random.default_rng(0)
    ids = generator.integers(0, 50_000, (count, 100), np.uint16)
    if page:
        chosen = generator.permutation(count)[: count // 10]
        ids[chosen, : 100 if page == "copies" else 97] = ids[chosen[0], : 100 if page == "copies" else 97]
    store = tokpack.TokenStore.from_tokens(ids.ravel(), offsets=100 * np.arange(count + 1)).save(path)
    check(store.duplicates(0.8).sum() == (count // 10 - 1 if page else 0), "the near duplicates")
    return path


def bytes_of_a_search(path: Path) -> int:
    return peak_growth(tokpack.open(path).clusters)


def growth(files: list[Path], scratch: Path) -> None:
    def row(page: str) -> list[str]:
        paths = {count: random_store(count, page, scratch / str(count)) for count in (1_000_000, 10_000_000)}
        timed = {count: lambda path=path: seconds_of(tokpack.open(path).clusters) for count, path in paths.items()}
        small, large = map(statistics.median, in_turn(timed, 7).values())
        # In new processes, which have no freed memory to use again.
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            memory = [f"{pool.apply(bytes_of_a_search, [path]) / count:.0f}" for count, path in paths.items()]
        for path in paths.values():
            shutil.rmtree(path)
        name = f"A tenth are {page} of one page" if page else "All different"
        return [name, f"{small:.2f} s", f"{large:.2f} s", f"{large / small:.1f}x", " and ".join(memory)]

    header = ["Documents of 100 tokens", "1 million", "10 million", "Growth", "Bytes for each"]
    print_table(header, map(row, ["", "copies", "edits"]))


PARTS = {"accuracy": accuracy, "speed": speed, "datatrove": datatrove, "growth": growth}

if __name__ == "__main__":
    run_parts(PARTS, __doc__, files="JSONL with text")
