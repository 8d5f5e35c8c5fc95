"""Decides which part of a split each document is in."""

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._util.arguments import random_seed
from .._util.arrays import Int64Array, mix
from .._util.notices import warn
from .columns import check_name
from .comparing import content_hashes
from .views import random_parts

BY_CONTENT = 'Pass by="content" to keep them on one side'


def parts_of(
    documents: _native.Documents, shares: list[float], seed: int, by: str | None, progress: bool | None
) -> list[Int64Array]:
    """Returns the indices of each part, in order."""
    if by is not None:
        hashes = content_hashes(documents, progress) if by == "content" else _column_hashes(documents, by)
        sides = np.cumsum(shares[:-1]).searchsorted(_uniform(hashes, seed), "right")
        return [np.flatnonzero(sides == side) for side in range(len(shares))]
    if documents.has_groups and not documents.has_groups_by_origin:
        distinct, groups = np.unique(documents.group_ids(), return_inverse=True)
        return [np.flatnonzero(np.isin(groups, part)) for part in random_parts(len(distinct), shares, seed)]
    return random_parts(len(documents), shares, seed)


def warn_of_leaks(documents: _native.Documents) -> None:
    """Warns where a split with no `by` goes document by document, as it must for saved states to resume."""
    if documents.has_groups_by_origin:
        warn(f"this split may part the turns of one chat, since these documents record no groups. {BY_CONTENT}")
    elif not documents.has_groups and documents.may_have_repeats:
        ids = np.sort(documents.document_ids())
        if (ids[1:] == ids[:-1]).any():
            warn(f"this view repeats documents, and the split may part a document from its repeats. {BY_CONTENT}")


def warn_of_empty_parts(parts: list[Int64Array], shares: list[float]) -> None:
    documents = sum(map(len, parts))
    for part, share in zip(parts, shares, strict=True):
        if documents and share and not len(part):
            warn(
                f"the part of {share:g} got none of the {documents:,} documents. "
                "Give it a larger fraction, split by something with more distinct values, "
                "or use another seed if these documents come from a split by the same thing"
            )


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
