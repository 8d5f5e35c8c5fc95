"""Exact Jaccard similarity in plain Python, and edits that give a chosen similarity."""

import random
from collections.abc import Sequence


def shingles(ids: Sequence[int]) -> set[tuple[int, ...]]:
    return {tuple(ids[start : start + 5]) for start in range(max(len(ids) - 4, min(len(ids), 1)))}


def jaccard(one: set, other: set) -> float:
    return len(one & other) / len(one | other) if one or other else 1.0


def edited(ids: list[int], low: float, high: float, generator: random.Random) -> list[int] | None:
    """Returns a copy whose similarity to `ids` is from `low` to `high`, or None if some tries found none.

    Short stretches are replaced, inserted and deleted until that is so.
    """
    own = shingles(ids)
    copy, similarity = ids, 1.0
    for _ in range(40):
        trial = copy.copy()
        # An edit changes about a dozen shingles, and these go at most half of the way that is left.
        for _ in range(max(1, int((similarity - high) * len(own) / 30))):
            start = generator.randrange(len(trial) + 1)
            new = [generator.randrange(1000, 30_000) for _ in range(generator.randint(0, 3))]
            trial[start : start + generator.randint(0, 3)] = new
        found = jaccard(own, shingles(trial))
        if low <= found <= high:
            return trial
        if found > high:
            copy, similarity = trial, found
    return None


def linked(first: int, sets: dict[int, set], similarity: float) -> set[int]:
    """Returns all of `sets` that a chain of pairs with that similarity leads to from `first`."""
    reached, waiting = {first}, [first]
    while waiting:
        own = sets[waiting.pop()]
        found = [index for index, other in sets.items() if index not in reached and jaccard(own, other) >= similarity]
        reached.update(found)
        waiting += found
    return reached
