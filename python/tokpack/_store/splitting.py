"""Decides which part of a split each document is in."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._util.arrays import Int64Array, permutation
from .._util.notices import warn
from ..errors import ArgumentError, ArgumentTypeError
from .columns import checked_values, native_values

Split = tuple[str, int]
"""A split's `by` and its seed."""

# Draws are taken to come from one side of a split if chance would leave them so close together less often than this.
NEGLIGIBLE_CHANCE = 1e-9
STATES_OF_OTHER_SPLITS = (
    'if it is from before tokpack 0.2, split with by="index" where there was no `by`, '
    'and preference data with by="record" where there was by="content"'
)


class Hashes(NamedTuple):
    """Values to split by that are hashed already."""

    values: NDArray[np.uint64]


def parts_by_index(count: int, group_ids: Int64Array | None, shares: list[float], seed: int) -> list[Int64Array]:
    """Returns the indices of each part. The items, or their groups, are dealt at random in exactly those shares."""
    distinct, groups = np.unique(np.arange(count) if group_ids is None else group_ids, return_inverse=True)
    ends = np.round(np.cumsum(shares[:-1]) * len(distinct)).astype(np.int64)
    parts = [np.flatnonzero(np.isin(groups, part)) for part in np.split(permutation(len(distinct), seed, 1), ends)]
    for part, share in zip(parts, shares, strict=True):
        if count and share and not len(part):
            warn(f"the part of {share:g} got none of the {count:,} documents. Give it a larger fraction")
    return parts


def parts_by_hash(
    hashes: NDArray[np.uint64], shares: list[float], by: str | None, seed: int, earlier: frozenset[Split]
) -> list[Int64Array]:
    """Returns the indices of each part. `earlier` are the splits of which these items are known to be one side.

    `by` is None if the hashes are those of given values.
    """
    draws = _native.split_draws(hashes, seed)
    if (by, seed) in earlier or _are_from_one_side(draws):
        what = "these values" if by is None else repr(by)
        raise ArgumentError(
            f"these documents are one side of a split by {what} with the seed {seed}, so the same split would not give "
            f"those fractions. Pass another seed, as in seed={seed ^ 1}, or split once into all the parts"
        )
    sides = np.cumsum(shares[:-1]).searchsorted(draws, "right")
    is_empty = np.bincount(sides, minlength=len(shares)) == 0
    if len(draws) and (is_empty & (np.array(shares) > 0)).any():
        sides = _sides_with_no_empty_part(draws, shares, by or "value")
    return [np.flatnonzero(sides == side) for side in range(len(shares))]


def value_hashes(values: Any, count: int) -> NDArray[np.uint64]:
    """Returns a hash of each of `count` values, which is the one that it would have in a column."""
    if isinstance(values, Hashes):
        return values.values
    if np.ndim(values) != 1 or len(values) != count:
        raise ArgumentError(
            f"by must be a name, or have a value for each of the {count:,} items, not the shape {np.shape(values)}. "
            "Take clusters from the very view that is split"
        )
    # Hashes are often unsigned, and only their bits matter here.
    if isinstance(values, np.ndarray) and values.dtype == np.uint64:
        values = values.view(np.int64)
    column = checked_values(values, count)
    if nulls := np.ma.count_masked(column):
        warn(f"{nulls:,} of the {count:,} values to split by are missing, and all of those go to one side")
    return _native.value_hashes(*native_values(column))


def check_groups(hashes: NDArray[np.uint64], group_ids: Int64Array) -> None:
    """Raises `ValueError` unless all documents of each group have one hash."""
    _, firsts, groups = np.unique(group_ids, return_index=True, return_inverse=True)
    if len(others := np.flatnonzero(hashes != hashes[firsts[groups]])):
        raise ArgumentError(
            f"documents {firsts[groups[others[0]]]:,} and {others[0]:,} are of one record, and their values to split "
            "by differ. Give each record one value, as in values[store.groups[:-1]].repeat(np.diff(store.groups))"
        )


def checked_shares(fractions: Sequence[float]) -> list[float]:
    """Returns the fractions as floats. Raises `ValueError` unless they add up to 1."""
    if not isinstance(fractions, Iterable) or isinstance(fractions, str | Mapping):
        raise ArgumentTypeError(
            f"fractions must be a list with a share for each part, not {fractions!r}. {_call_for([fractions])}"
        )
    shares = [float(fraction) for fraction in fractions]
    if not math.isclose(sum(shares), 1, abs_tol=1e-6) or min(shares) < 0:
        raise ArgumentError(f"fractions must be from 0 up and add up to 1, not {shares}. {_call_for(shares)}")
    return shares


def _call_for(given: list[Any]) -> str:
    """Returns a call of `split`. It has the caller's share if that is a single one, as other libraries take it."""
    is_one_share = len(given) == 1 and isinstance(given[0], numbers.Real) and 0 < float(given[0]) < 1
    test = min(given[0], 1 - given[0]) if is_one_share else 0.1
    return f"For a train and a test set, call train, test = data.split([{1 - test:.7g}, {test:.7g}])"


def _are_from_one_side(draws: NDArray[np.float64]) -> bool:
    """Whether the draws cover so little of their range that this split must have chosen them, as for a saved part."""
    if not len(draws):
        return False
    span = float(np.ptp(draws))

    def is_negligible(count: int) -> bool:
        return count * span ** (count - 1) < NEGLIGIBLE_CHANCE

    # Counting the distinct draws takes a sort, which is seldom needed.
    return is_negligible(len(draws)) and is_negligible(len(np.unique(draws)))


def _sides_with_no_empty_part(draws: NDArray[np.float64], shares: list[float], by: str) -> Int64Array:
    """Moves the cuts between the parts just so far that each part with a share has one of the distinct draws."""
    distinct, ranks = np.unique(draws, return_inverse=True)
    needs = [int(share > 0) for share in shares]
    if len(distinct) < sum(needs):
        raise ArgumentError(
            f"{sum(needs)} parts need as many documents that differ in their {by}, and there are only {len(distinct)}. "
            'Add data, or pass by="index" if equal ones may lie on both sides'
        )
    ends = [0]
    for part, end in enumerate(distinct.searchsorted(np.cumsum(shares[:-1])).tolist()):
        lowest = ends[-1] + needs[part]
        highest = len(distinct) - sum(needs[part + 1 :]) if needs[part] else lowest
        ends.append(min(max(end, lowest), highest))
    return np.searchsorted(ends[1:], ranks, "right")
