"""The documents that came from one record, wherever a view has put them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._util.arrays import Int64Array


def _offsets(count: int, starts_anew: NDArray[np.bool_]) -> Int64Array:
    """`starts_anew` has a value for each of `count` items but the first."""
    return np.concatenate([[0], np.flatnonzero(starts_anew) + 1, [count] * (count > 0)]).astype(np.int64)


class Grouped(NamedTuple):
    """Documents in an order that has each group together, with the groups in the order of their first documents."""

    documents: _native.Documents
    offsets: Int64Array | None
    """None where every document stands alone."""
    numbers: Int64Array | None
    """The group of each document, in the order that they had before."""

    @classmethod
    def of(cls, documents: _native.Documents) -> "Grouped":
        """Gathers each group. A group that a view repeats counts as several."""
        if not documents.has_groups or not len(documents):
            return cls(documents, None, None)
        ids = documents.document_ids()
        # A document's first repeat goes with the first repeats of the rest of its group.
        keys = documents.group_ids() + _earlier_occurrences(ids) * (int(ids.max()) + 1)
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        numbers = firsts.argsort().argsort()[inverse]
        order = np.lexsort([ids, numbers])
        return cls(documents.select(order), _offsets(len(order), np.diff(numbers[order]) != 0), numbers)

    def for_each_document(self, of_groups: NDArray[Any]) -> NDArray[Any]:
        return of_groups if self.numbers is None else of_groups[self.numbers]


def _earlier_occurrences(ids: Int64Array) -> Int64Array:
    order = ids.argsort(kind="stable")
    counts = np.empty_like(ids)
    counts[order] = np.arange(len(ids)) - ids[order].searchsorted(ids[order])
    return counts
