"""Sets of document lengths, each with its `seq_len`."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

HISTOGRAMS = Path(__file__).resolve().parents[1] / "tests/data/length-histograms.json"

LengthSet = Callable[[int], tuple[np.ndarray, int]]


def drawn(
    draw: Callable[[np.random.Generator, int], np.ndarray], least: int, most: int | None, seq_len: int
) -> LengthSet:
    return lambda count: (draw(np.random.default_rng(0), count).clip(least, most).astype(np.int64), seq_len)


def published(name: str) -> LengthSet:
    def lengths(_: int) -> tuple[np.ndarray, int]:
        counts = json.loads(HISTOGRAMS.read_text())[name]
        return np.random.default_rng(0).permutation(np.repeat(np.arange(1, len(counts) + 1), counts)), len(counts)

    return lengths


SETS = {
    "web": drawn(lambda random, count: random.lognormal(6.2, 1.1, count), 1, None, 4096),
    "chat": drawn(lambda random, count: random.lognormal(6.4, 0.5, count), 16, 2048, 2048),
    "reasoning": drawn(lambda random, count: random.lognormal(7.7, 0.35, count), 64, 8192, 8192),
    "narrow": drawn(lambda random, count: random.normal(1100, 250, count), 64, 4096, 4096),
    "thirds": drawn(lambda random, count: random.integers(1024, 2049, count), 1, None, 4096),
    "Wikipedia": published("wikipedia"),
    "SQuAD": published("squad"),
    # Shapes that `tight` was not designed on.
    "two peaks": drawn(lambda random, count: random.normal(random.choice([700, 1900], count), 120), 1, 3000, 3000),
    "fifths": drawn(lambda random, count: random.integers(170, 290, count), 1, None, 1000),
    "long context": drawn(lambda random, count: random.gamma(9, 4000, count), 1, 131072, 131072),
    "gamma": drawn(lambda random, count: random.gamma(4, 200, count), 1, 4096, 4096),
    "few sizes": drawn(lambda random, count: random.choice([230, 270, 310, 470, 520, 610], count), 1, None, 1024),
}
