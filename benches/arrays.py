"""`pack`, `pack_tokens` and `scan_boundaries` beside the NumPy reference."""

import argparse
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tokpack
from length_sets import SETS
from measure import GPT2, check, median_seconds, print_table
from tokpack import reference

SCAN_TOKENS = 1 << 28


def fill_fresh_memory(items: int) -> np.ndarray:
    array = np.empty(items, np.int64)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda part: part.fill(1), np.array_split(array, os.cpu_count())))
    return array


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


if __name__ == "__main__":
    main()
