"""Decides which part of a split each document is in."""

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._util.arguments import random_seed
from .._util.arrays import Int64Array, mix
from .._util.notices import warn
from ..errors import ArgumentError
from .columns import check_name
from .comparing import content_hashes, prompt_hashes
from .views import random_parts

Split = tuple[str, int]
"""A split's `by` and its seed."""

# Draws are taken to come from one side of a split if chance would leave them so close together less often than this.
NEGLIGIBLE_CHANCE = 1e-9
STATES_OF_OTHER_SPLITS = (
    'if it is from before tokpack 0.2, split with by="index" where there was no `by`, '
    'and preference data with by="record" where there was by="content"'
)


def goes_by_index(documents: _native.Documents, by: str) -> bool:
    return by == "index" and by not in documents.column_names


def parts_by_index(documents: _native.Documents, shares: list[float], seed: int) -> list[Int64Array]:
    """Returns the indices of each part, dealt at random in exactly those shares."""
    if documents.has_groups and not documents.has_groups_by_origin:
        distinct, groups = np.unique(documents.group_ids(), return_inverse=True)
        return [np.flatnonzero(np.isin(groups, part)) for part in random_parts(len(distinct), shares, seed)]
    return random_parts(len(documents), shares, seed)


def parts_by_hash(
    documents: _native.Documents, shares: list[float], split: Split, earlier: frozenset[Split], progress: bool | None
) -> list[Int64Array]:
    """Returns the indices of each part. `earlier` are the splits of which these documents are known to be one side."""
    by, seed = split
    if split in earlier:
        raise _split_twice(split)
    draws = _uniform(_hashes(documents, by, progress), seed)
    if _are_from_one_side(draws):
        raise _split_twice(split)
    sides = np.cumsum(shares[:-1]).searchsorted(draws, "right")
    is_empty = np.bincount(sides, minlength=len(shares)) == 0
    if len(documents) and (is_empty & (np.array(shares) > 0)).any():
        sides = _sides_with_no_empty_part(draws, shares, by)
    return [np.flatnonzero(sides == side) for side in range(len(shares))]


def warn_of_empty_parts(parts: list[Int64Array], shares: list[float]) -> None:
    documents = sum(map(len, parts))
    for part, share in zip(parts, shares, strict=True):
        if documents and share and not len(part):
            warn(f"the part of {share:g} got none of the {documents:,} documents. Give it a larger fraction")


def _hashes(documents: _native.Documents, by: str, progress: bool | None) -> NDArray[np.uint64]:
    if by == "content" and documents.preference_shape:
        return prompt_hashes(documents, progress)
    if by == "content" or (by == "record" and by not in documents.column_names):
        return content_hashes(documents, progress)
    return _column_hashes(documents, by)


def _are_from_one_side(draws: NDArray[np.float64]) -> bool:
    """Whether the draws cover so little of their range that this split must have chosen them, as for a saved part."""
    if not len(draws):
        return False
    span = float(np.ptp(draws))

    def is_negligible(count: int) -> bool:
        return count * span ** (count - 1) < NEGLIGIBLE_CHANCE

    # Counting the distinct draws takes a sort, which is seldom needed.
    return is_negligible(len(draws)) and is_negligible(len(np.unique(draws)))


def _split_twice(split: Split) -> ArgumentError:
    by, seed = split
    return ArgumentError(
        f"these documents are one side of a split by {by!r} with the seed {seed}, so the same split would not give "
        f"those fractions. Pass another seed, as in seed={seed ^ 1}, or split once into all the parts"
    )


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


def _column_hashes(documents: _native.Documents, name: str) -> NDArray[np.uint64]:
    check_name(name, documents.column_names)
    hashes, nulls = _native.column_hashes(documents, name)
    if nulls:
        warn(f"{nulls:,} of {len(documents):,} documents have no {name!r}, and all of those go to one side")
    return hashes


def _uniform(hashes: NDArray[np.uint64], seed: int) -> NDArray[np.float64]:
    """Returns a number from 0 to below 1 for each hash. `docs/format.md` specifies it."""
    key = mix(np.array([random_seed(seed)], np.uint64))
    return (mix(hashes ^ key) >> np.uint64(11)) / 2.0**53
