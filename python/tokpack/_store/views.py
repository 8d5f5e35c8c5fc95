"""Selections that copy no data, for stores and for records."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._util.arguments import random_seed
from .._util.arrays import Int64Array, int64
from .._util.keywords import takes
from ..errors import ArgumentError, ArgumentTypeError

View = TypeVar("View")
# A function and its arguments, which make the same thing again in another process.
Remake = tuple[Callable[..., Any], tuple[Any, ...]]


class Selectable(ABC, Generic[View]):
    """A sequence of which views can be taken."""

    _remake: Remake | None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _view(self, indices: Int64Array, remake: Remake) -> View: ...

    def select(self, indices: Any) -> View:
        """Returns a view of the items at `indices`, which may repeat. Raises `ValueError` if one is out of range."""
        chosen = int64("indices", indices).copy()
        return self._view(chosen, (Selectable.select, (self, chosen)))

    def filter(self, mask: Any) -> View:
        """Returns a view of the items where `mask` is true. Raises `ValueError` unless it has a boolean for each."""
        kept = checked_mask(mask, len(self))
        return self._view(np.flatnonzero(kept), (Selectable.filter, (self, kept)))

    @takes()
    def sample(self, ratio: float, seed: int = 0) -> View:
        """Returns a view of `ratio` times as many items: whole copies, then a random part of one, in their order.

        Raises `ValueError` for an integer above 1, which could mean a number of items. Write 3.0 for three copies.
        """
        return self._view(sampled(len(self), ratio, seed), (Selectable.sample, (self, ratio, seed)))

    @takes()
    def split(self, fractions: Sequence[float], seed: int = 0) -> list[View]:
        """Returns random views that share no item and cover all. Raises `ValueError` unless `fractions` make 1."""
        shares = checked_shares(fractions)
        parts = random_parts(len(self), shares, seed)
        return [self._view(part, (_part_of_split, (self, shares, seed, at))) for at, part in enumerate(parts)]


def pickled_flat(view: Selectable[Any], remake: Remake) -> Remake:
    """Returns what `__reduce__` should, for a view that `remake` makes.

    Pickle recurses into each view's parent, and a long chain would pass Python's limit. So the views that this one
    was made from come first, the oldest in front, and pickle has then already seen each parent.
    """
    oldest_first = []
    seen = {id(view)}
    path = [(view, parents(view))]
    while path:
        parent = next(path[-1][1], None)
        if parent is None:
            oldest_first.append(path.pop()[0])
        elif id(parent) not in seen:
            seen.add(id(parent))
            path.append((parent, parents(parent)))
    return _made_after, (oldest_first[:-1], *remake)


def parents(view: Selectable[Any]) -> Iterator[Selectable[Any]]:
    """Yields what a view was made from, which is its first argument: one sequence, or a list of them."""
    first = view._remake[1][0] if view._remake and view._remake[1] else None
    return (each for each in (first if isinstance(first, list) else [first]) if isinstance(each, Selectable))


def _made_after(_: list[Any], make: Callable[..., View], arguments: tuple[Any, ...]) -> View:
    return make(*arguments)


def sampled(count: int, ratio: float, seed: int) -> Int64Array:
    """Returns `ratio` times the numbers below `count`: whole copies, then a random part of one."""
    if not 0 <= ratio < math.inf:
        raise ArgumentError(f"ratio must be a number from 0 up, not {ratio!r}")
    if isinstance(ratio, numbers.Integral) and ratio > 1:
        raise ArgumentError(
            f"sample({ratio}) could mean {ratio} copies of everything or only {ratio} items. "
            f"For the copies pass sample({ratio}.0), and for the items sample({ratio} / len(data))"
        )
    copies, rest = divmod(round(count * ratio), max(count, 1))
    return np.concatenate([np.tile(np.arange(count), copies), np.sort(permutation(count, seed, 0)[:rest])])


def checked_mask(mask: Any, count: int) -> NDArray[np.bool_]:
    """Returns a copy of `count` booleans. A comparison with a null is masked, and counts as false."""
    # A pandas Series would be read by position, whatever its index says.
    if not getattr(getattr(mask, "index", None), "is_monotonic_increasing", True):
        raise ArgumentError(
            "the mask's index is not in order, so its values may belong to other positions. "
            "Pass mask.sort_index() or, if the positions are right as they are, mask.to_numpy()"
        )
    kept = np.array(mask.filled(False) if isinstance(mask, np.ma.MaskedArray) else mask)
    if kept.shape != (count,) or (kept.dtype != np.bool_ and kept.size):
        raise ArgumentError(f"mask must be {count} booleans, not {kept.dtype} of the shape {kept.shape}")
    return kept


def checked_shares(fractions: Sequence[float]) -> list[float]:
    if not isinstance(fractions, Iterable):
        raise ArgumentTypeError(f"fractions must have a share for each part, as in [0.9, 0.1], not {fractions!r}")
    shares = [float(fraction) for fraction in fractions]
    if not math.isclose(sum(shares), 1, abs_tol=1e-6) or min(shares) < 0:
        raise ArgumentError(f"fractions must be from 0 up and add up to 1, not {shares}")
    return shares


def random_parts(count: int, shares: list[float], seed: int) -> list[Int64Array]:
    """Returns the numbers below `count`, dealt at random into parts of those shares, each in order."""
    parts = np.split(permutation(count, seed, 1), np.round(np.cumsum(shares[:-1]) * count).astype(np.int64))
    return [np.sort(part) for part in parts]


def permutation(count: int, seed: int, *purpose: int) -> Int64Array:
    # NumPy promises never to change this generator's stream, and makes no such promise for the newer ones.
    return np.random.RandomState([*divmod(random_seed(seed), 2**32), *purpose]).permutation(count)


def _part_of_split(whole: Selectable[View], fractions: list[float], seed: int, index: int) -> View:
    return whole.split(fractions, seed)[index]
