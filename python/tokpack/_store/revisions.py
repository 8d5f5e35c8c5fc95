"""The revisions of a store that has been appended to."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, overload

from .._util.arguments import normalize_index
from .._util.text import counted

if TYPE_CHECKING:
    from .store import TokenStore


class Revisions(Sequence["TokenStore"]):
    """Makes each only when it is asked for, since all together would take the square of their number."""

    def __init__(self, store: "TokenStore") -> None:
        self._store = store

    def __len__(self) -> int:
        return self._store._native.appends + 1

    @overload
    def __getitem__(self, index: int) -> "TokenStore": ...

    @overload
    def __getitem__(self, index: slice) -> list["TokenStore"]: ...

    def __getitem__(self, index: int | slice) -> "TokenStore | list[TokenStore]":
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        appends = normalize_index(index, len(self), "revision")
        return self._store if appends == len(self) - 1 else self._store._revision(appends)

    def __repr__(self) -> str:
        sizes = self._store._native.revision_sizes
        growth = f", from {sizes[0]:,} to" if len(sizes) > 1 else " of"
        return f"<{counted(len(sizes), 'revision')}{growth} {counted(sizes[-1], 'document')}>"
