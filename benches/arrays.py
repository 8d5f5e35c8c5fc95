"""`pack`, `pack_tokens` and `scan_boundaries` beside the NumPy reference."""

import argparse
import functools
import os
import statistics
import tempfile
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tokpack
import torch
from length_sets import SETS
from measure import GPT2, check, in_turn, median_seconds, print_table, seconds_of
from tokpack import reference

SCAN_TOKENS = 1 << 28
# The mean length of a sequence, the length of a row, and the numbers of sequences.
SHAPES = [
    (20, 256, [10, 1_000, 100_000, 1_000_000, 10_000_000]),
    (500, 2048, [10, 1_000, 10_000, 100_000]),
    (2000, 4096, [10, 1_000, 10_000]),
]
MAX_RAGGED = 1_000_000
SLOW_SECONDS = 1


def fill_fresh_memory(items: int) -> np.ndarray:
    array = np.empty(items, np.int64)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda part: part.fill(1), np.array_split(array, os.cpu_count())))
    return array


def ratio(call: Callable[[Any], np.ndarray], what: str) -> str:
    """Repeats quick calls, so that each timing is long enough for the clock. A slow reference runs only once."""
    results = []
    first = {module: seconds_of(lambda own=module: results.append(call(own))) for module in (tokpack, reference)}
    check(np.array_equal(results.pop(), results.pop()), what)
    repeats = {module: max(1, int(0.05 / seconds)) for module, seconds in first.items()}
    if first[reference] > SLOW_SECONDS:
        del repeats[reference]
    timers = {
        module: functools.partial(timeit.timeit, functools.partial(call, module), number=count)
        for module, count in repeats.items()
    }
    seconds = first | {module: statistics.median(own) / repeats[module] for module, own in in_turn(timers, 5).items()}
    return f"{seconds[reference] / seconds[tokpack]:.1f}x"


def by_size(mean: int, seq_len: int, count: int) -> list[str]:
    """Returns the ratios for so many sequences of that mean length, in each form that fits in memory."""
    generator = np.random.default_rng(0)
    lengths = generator.integers(mean // 5, 2 * mean - mean // 5, count, endpoint=True)
    offsets = np.append(0, lengths.cumsum())
    flat = generator.integers(1, 50_000, offsets[-1], np.uint16)
    flat[offsets[1:] - 1] = 0

    def packed(sequences: Any, **options: Any) -> str:
        return ratio(lambda module: module.pack_tokens(sequences, seq_len, **options)["labels"], "pack_tokens")

    ragged = ["", "", ""]
    if count <= MAX_RAGGED:
        arrays = np.split(flat.astype(np.int64), offsets[1:-1])
        ragged = [packed(arrays), packed([each.tolist() for each in arrays]), packed([*map(torch.from_numpy, arrays)])]
    return [
        f"{count:,} of {mean:,}",
        ratio(lambda module: module.pack(lengths, seq_len).documents, "pack"),
        packed(flat, offsets=offsets),
        *ragged,
        ratio(lambda module: module.scan_boundaries(flat, 0), "scan_boundaries"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="JSONL, whose documents are packed")
    with tempfile.TemporaryDirectory() as scratch:
        store = tokpack.tokenize(parser.parse_args().file, scratch, tokenizer=GPT2)
        flat, offsets = np.concatenate(list(store)).astype(np.uint16), np.concatenate([[0], store.lengths.cumsum()])
    lengths, seq_len = SETS["chat"](1_000_000)
    tokens, eos = np.resize(flat, SCAN_TOKENS), int(flat[-1])
    short = np.concatenate([[0], (lengths // 8).cumsum()])
    short = short[short <= len(flat)]
    cases = {
        "`pack`, a million chat lengths": lambda module: module.pack(lengths, seq_len).documents,
        f"`pack_tokens`, {len(store):,} documents, {len(flat) / 1e6:.0f} million tokens": lambda module: (
            module.pack_tokens(flat, 4096, offsets=offsets)["labels"]
        ),
        f"`pack_tokens`, the same cut into {len(short) - 1:,} documents": lambda module: module.pack_tokens(
            flat[: short[-1]], 4096, offsets=short
        )["labels"],
        "`scan_boundaries`, 268 million u16": lambda module: module.scan_boundaries(tokens, eos),
    }
    rows = []
    for name, case in cases.items():
        check(np.array_equal(case(tokpack), case(reference)), name)
        seconds = median_seconds(
            {"ours": lambda case=case: case(tokpack), "theirs": lambda case=case: case(reference)}, 5
        )
        rows.append(
            [
                name,
                f"{seconds['ours']:.3f} s",
                f"{seconds['theirs']:.3f} s",
                f"{seconds['theirs'] / seconds['ours']:.1f}x",
            ]
        )
    print_table(["Job", "tokpack", "Reference", "Ratio"], rows)
    floor = median_seconds({"fill": lambda: fill_fresh_memory(3 * len(flat))}, 5)["fill"]
    print(f"\nOnly filling the three new arrays of `pack_tokens`, on all cores: {floor:.3f} s")
    header = [
        "Sequences, and their mean length",
        "`pack`",
        "`pack_tokens`: flat array",
        "Arrays",
        "Lists",
        "Tensors",
        "`scan_boundaries`",
    ]
    print_table(header, (by_size(mean, row, count) for mean, row, counts in SHAPES for count in counts))


if __name__ == "__main__":
    main()
