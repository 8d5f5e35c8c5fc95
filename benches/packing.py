"""Packing beside other packers: how fast, how tight, and how it scales."""

import argparse
import functools
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokpack
from length_sets import SETS
from measure import BENCHES, Ratio, check, in_turn, print_table, python_of, run_process

ENVIRONMENTS = {"TRL": "trainers", "OLMo-core": "olmo"}
MILLION = 1_000_000


class Packed(NamedTuple):
    seconds: float
    packs: int
    megabytes: float


def race_in_rounds(names: list[str], lengths: np.ndarray, seq_len: int) -> dict[str, list[Packed]]:
    with tempfile.TemporaryDirectory() as scratch:
        np.save(path := Path(scratch, "lengths.npy"), lengths)

        def run(name: str) -> Packed:
            done = run_process(
                [python_of(ENVIRONMENTS.get(name, "peers")), BENCHES / "packers.py", name, path, seq_len]
            )
            seconds, packs = done.output.split()[-2:]
            return Packed(float(seconds), int(packs), done.megabytes)

        return in_turn({name: functools.partial(run, name) for name in names}, 3)


def race(names: list[str], lengths: np.ndarray, seq_len: int) -> dict[str, Packed]:
    return {name: statistics.median_low(runs) for name, runs in race_in_rounds(names, lengths, seq_len).items()}


def as_pieces(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """lightbinpack does not split, so all packers get documents that are already split."""
    if lengths.max() <= seq_len:
        return lengths
    pieces = tokpack.pack(lengths, seq_len, seed=None).lengths
    return np.random.default_rng(0).permutation(pieces).astype(np.int64)


def speed() -> Iterator[list[object]]:
    for name, make in SETS.items():
        lengths, seq_len = make(10 * MILLION)
        # A published histogram has a size of its own.
        lengths = np.resize(as_pieces(lengths, seq_len), 10 * MILLION)
        runs = race_in_rounds(["tokpack", "seeded", "lightbinpack"], lengths, seq_len)
        check(runs["tokpack"][0].packs == runs["lightbinpack"][0].packs, f"the packs of {name}")
        seconds = {packer: [run.seconds for run in each] for packer, each in runs.items()}
        times = [f"{statistics.median(each):.3f} s" for each in seconds.values()]
        yield [name, *times, Ratio.of(seconds["lightbinpack"], seconds["tokpack"])]


def peers() -> Iterator[list[object]]:
    runs = race(["tokpack", "seeded", "lightbinpack", "seqpacker", "TRL", "OLMo-core"], *SETS["chat"](MILLION))
    for name, run in runs.items():
        check(run.packs >= runs["tokpack"].packs, f"{name} needs fewer packs")
        yield [name, f"{run.packs:,}", f"{run.seconds:.3f} s", f"{run.seconds / runs['tokpack'].seconds:.1f}x"]


def tightness() -> Iterator[list[object]]:
    for name, make in SETS.items():
        lengths, seq_len = make(MILLION)
        plan = tokpack.pack(lengths, seq_len, seed=None)
        runs = race(["tight", "lightbinpack"], as_pieces(lengths, seq_len), seq_len)
        check(runs["tight"].packs <= len(plan) == runs["lightbinpack"].packs, f"the packs of {name}")
        bound = plan.stats.lower_bound
        packs = [f"{count:,} (+{count / bound - 1:.3%})" for count in (len(plan), runs["tight"].packs)]
        yield [name, seq_len, f"{bound:,}", *packs, f"{runs['tight'].seconds / runs['lightbinpack'].seconds:.2f}x"]


def scale() -> Iterator[list[object]]:
    for count in (10 * MILLION, 100 * MILLION):
        runs = race(["tokpack", "seeded", "on disk"], *SETS["chat"](count))
        each = max(runs[name].megabytes for name in ("tokpack", "seeded")) * 1e6 / count
        yield [f"{count:,}", *(f"{run.seconds:.3f} s" for run in runs.values()), f"{each:.1f}"]


TABLES = {
    "speed": (["Set", "`best-fit`", "With a seed", "lightbinpack", "Ratio"], speed),
    "peers": (["Packer", "Packs", "Time", "Over tokpack's"], peers),
    "tightness": (
        ["Set", "`seq_len`", "Bound", "`best-fit`", "`tight`", "Time of `tight` over lightbinpack's"],
        tightness,
    ),
    "scale": (
        ["Documents", "`seed=None`", "`seed=0`", "In windows, to a file", "Peak bytes each, input included"],
        scale,
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TABLES)
    only = parser.parse_args().only
    for header, rows in [TABLES[only]] if only else TABLES.values():
        print_table(header, rows())
