"""The documents that a loader has been told to leave out from some step on."""

import base64
import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._store.comparing import with_their_groups
from .._store.store import TokenStore
from .._store.underlying import Numbering, copies_in, with_common_shards
from .._store.views import checked_mask
from .._util.arrays import Int64Array, int64
from ..errors import ArgumentError, ArgumentIndexError, ArgumentTypeError


class Exclusion(NamedTuple):
    """One call of `Loader.exclude`. These are its keys in a state."""

    source: str
    documents: str
    """Their indices, compressed."""
    row: int
    """The first position that has none of their tokens."""
    repacked_from: int
    """The first position that a `Run` packs without them. Rows before it may already have been regrouped."""

    @property
    def indices(self) -> Int64Array:
        return np.frombuffer(zlib.decompress(base64.b64decode(self.documents)), "<i8").cumsum()


def compressed(indices: Int64Array) -> str:
    """Returns sorted indices as text."""
    return base64.b64encode(zlib.compress(np.diff(indices, prepend=0).astype("<i8").tobytes())).decode()


def checked_documents(documents: Any, count: int) -> Int64Array:
    """Returns the sorted indices that an index, some indices or a mask stand for."""
    if isinstance(documents, TokenStore):
        raise ArgumentTypeError("documents must be their indices in the source, or a mask, and not a store or view")
    given = list(documents) if isinstance(documents, set | frozenset) else documents
    if np.asarray(given).dtype == np.bool_:
        return np.flatnonzero(checked_mask(given, count))
    indices = int64("documents", np.atleast_1d(given))
    if len(indices) == count > 2 and np.isin(indices, (0, 1)).all():
        raise ArgumentError("as indices, these would name only the documents 0 and 1. For a mask, add .astype(bool)")
    if len(outside := indices[(indices < -count) | (indices >= count)]):
        raise ArgumentIndexError(f"there is no document {outside[0]} among {count}")
    return np.unique(indices % max(count, 1))


class Exclusions:
    """Some exclusions, and which documents of each source they reach. It never changes."""

    def __init__(self, stores: Mapping[str, TokenStore], given: Sequence[Exclusion] = ()) -> None:
        self._stores = stores
        self.given = tuple(given)
        self._reached: dict[Exclusion, dict[str, Int64Array]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"_stores": self._stores, "given": self.given, "_reached": {}}

    def including(self, exclusion: Exclusion) -> "Exclusions":
        """Returns these and one more."""
        more = Exclusions(self._stores, [*self.given, exclusion])
        more._reached = dict(self._reached)
        return more

    def _reach(self, exclusion: Exclusion) -> dict[str, Int64Array]:
        """Returns its documents, the others of their groups, and the copies of those, by source."""
        if exclusion not in self._reached:
            own = self._stores[exclusion.source]
            [indices] = with_their_groups(own._native, [exclusion.indices])
            related = next(names for names in with_common_shards(self._stores) if exclusion.source in names)
            found = {exclusion.source: indices}
            if len(related) > 1 or copies_in(own):
                stores = {name: self._stores[name] for name in related}
                numbering = Numbering(stores.values())
                is_excluded = np.zeros(numbering.count, bool)
                is_excluded[numbering.of(own)[indices]] = True
                found = {name: np.flatnonzero(is_excluded[numbering.of(store)]) for name, store in stores.items()}
            self._reached[exclusion] = {name: own for name, own in found.items() if len(own)}
        return self._reached[exclusion]

    def mask(self, name: str, row: int | None = None) -> NDArray[np.bool_]:
        """Returns which documents of a source are excluded at a position, or at any."""
        is_excluded = np.zeros(len(self._stores[name]), bool)
        for exclusion in self.given:
            if row is None or exclusion.row <= row:
                is_excluded[self._reach(exclusion).get(name, [])] = True
        return is_excluded

    @property
    def sources(self) -> set[str]:
        """Those that have lost any documents."""
        return {name for exclusion in self.given for name in self._reach(exclusion)}

    def repacked_before(self, row: int) -> list[tuple[str, str, int]]:
        """Describes those that change how a `Run` packs the rows before that one, each by its source first."""
        return [(each.source, each.documents, each.repacked_from) for each in self.given if each.repacked_from < row]

    @functools.cached_property
    def from_rows(self) -> _native.Exclusions:
        """What the core takes out of rows that are already packed."""
        return self._for_the_core([exclusion.row for exclusion in self.given])

    @functools.cached_property
    def from_packing(self) -> _native.Exclusions:
        """What the core leaves out when it packs a `Run`."""
        return self._for_the_core([exclusion.repacked_from for exclusion in self.given])

    def _for_the_core(self, rows: list[int]) -> _native.Exclusions:
        by_source: dict[str, list[tuple[Int64Array, int]]] = {name: [] for name in self._stores if self.given}
        for exclusion, row in zip(self.given, rows, strict=True):
            for name, indices in self._reach(exclusion).items():
                by_source[name].append((indices, row))
        return _native.Exclusions(list(by_source.values()))
