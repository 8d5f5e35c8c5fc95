"""Selections that copy no data, for stores and for records."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._util.arguments import random_seed
from .._util.arrays import Int64Array, int64
from .._util.keywords import checked_kwargs
from ..errors import ArgumentError, ArgumentTypeError
from . import habits, sampling, splitting

View = TypeVar("View", bound="Selectable[Any]")
# A function and its arguments, which make the same thing again in another process.
Remake = tuple[Callable[..., Any], tuple[Any, ...]]


class Selectable(ABC, Generic[View]):
    """A sequence of which views can be taken."""

    _remake: Remake | None
    _splits: frozenset[splitting.Split] = frozenset()
    """Those of which this view is one side, or a part of one."""
    _ADVICE: ClassVar[Mapping[str, str]] = habits.SHARED_ATTRIBUTES
    """What to call in place of an attribute that other libraries have."""

    # A type checker would take it to mean that any attribute exists.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in self._ADVICE:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}. {self._ADVICE[name]}")
            # This raises Python's own error again, which may be from within a property.
            return object.__getattribute__(self, name)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _view(self, indices: Int64Array, remake: Remake) -> View: ...

    @abstractmethod
    def _split_hashes(self, by: str, progress: bool | None) -> NDArray[np.uint64] | None:
        """Returns each item's hash of what `split(by=)` names, or None if the split goes by position."""

    def _group_ids(self) -> Int64Array | None:
        """Returns each item's group, if a split by position is to keep groups whole."""
        return None

    def _check_sides(self, hashes: NDArray[np.uint64]) -> None:
        """Raises `ValueError` if a split by these hashes could part the items of one record."""

    def select(self, indices: Any) -> View:
        """Returns a view of the items at `indices`, which may repeat. Raises `ValueError` if one is out of range."""
        if habits.is_mask(indices):
            raise ArgumentTypeError(f"indices must be integers, not bool. {habits.FOR_A_MASK}")
        if isinstance(indices, int | slice):
            raise ArgumentError(f"indices must be a list, a range or an array, as in select(range(3)), not {indices!r}")
        chosen = int64("indices", indices).copy()
        return self._view(chosen, (Selectable.select, (self, chosen)))

    def _slice(self, part: slice) -> View:
        """Returns a view of a slice of the items. It pickles as that slice, however many they are."""
        return self._view(np.arange(*part.indices(len(self))), (Selectable._slice, (self, part)))

    def filter(self, mask: Any) -> View:
        """Returns a view of the items where `mask` is true. Raises `ValueError` unless it has a boolean for each."""
        return self._subset(compact(np.flatnonzero(checked_mask(mask, len(self))), len(self)))

    @checked_kwargs(advice=habits.SAMPLE_KEYWORDS)
    def sample(self, ratio: Any, seed: int = 0) -> View:
        """Returns a view of `ratio` times as many items: whole copies, then a random part of one, in their order.

        With a ratio for each item, one that has 2.25 comes twice, and with a chance of a quarter a third time.
        Raises `ValueError` for an integer above 1, which could mean a number of items. Write 3.0 for three copies.
        """
        if np.ndim(ratio):
            ratio = sampling.checked_ratios(ratio, len(self))
        return self._view(self._sampled(ratio, seed), (Selectable.sample, (self, ratio, seed)))

    def _sampled(self, ratio: Any, seed: int) -> Int64Array:
        if np.ndim(ratio):
            return sampling.sampled_by_item(ratio, seed, self._group_ids())
        return sampling.sampled(len(self), ratio, seed)

    @checked_kwargs(advice=habits.SPLIT_KEYWORDS)
    def split(
        self, fractions: Sequence[float], seed: int = 0, by: Any = "content", *, progress: bool | None = None
    ) -> list[View]:
        """Returns random views that share no item and cover all. The documents of one record stay together.

        An item's side depends only on the seed and on what `by` names. So equal ones stay together, none changes
        sides as the data changes, and the sizes are approximate. In tiny data, each part gets an item.

        Args:
            fractions: The parts' shares, which must make 1.
            seed: To split one of the parts again, take another.
            by: `"content"` is the ids or the text or, for preference data, the prompt. `"record"` is all of a record.
                `"index"` deals the items by position, in exact sizes. It may also name a column, or a record's field.
                An array has a value for each item, as `clusters` gives, and those with one value stay together.
            progress: Show a bar on standard error. By default only in a terminal or a notebook.

        Raises:
            ValueError: There is no such column, too few items differ, or they are a side of this very split. Or
                the values differ within a record.
        """
        shares = splitting.checked_shares(fractions)
        seed = random_seed(seed)
        is_named = by is None or isinstance(by, str)
        name = (by or "content") if is_named else None
        hashes = splitting.value_hashes(by, len(self)) if name is None else self._split_hashes(name, progress)
        if hashes is None:
            parts = splitting.parts_by_index(len(self), self._group_ids(), shares, seed)
        else:
            if name not in ("content", "record"):
                self._check_sides(hashes)
            parts = splitting.parts_by_hash(hashes, shares, name, seed, self._splits)
        split = None if hashes is None or name is None else (name, seed)
        return [self._subset(compact(part, len(self)), split) for part in parts]

    def _subset(self, kept: NDArray[Any], split: splitting.Split | None = None) -> View:
        """Returns a view of what `compact` has packed, which may be a side of a split. It pickles as that."""
        subset = self._view(expanded(kept), (Selectable._subset, (self, kept, split)))
        if split and len(subset) < len(self):
            subset._splits |= {split}
        return subset


def compact(indices: Int64Array, count: int) -> NDArray[Any]:
    """Returns rising indices below `count` in little room: as they are, or as a bit for each item if that is less."""
    narrow = np.dtype(np.uint32 if count <= 2**32 else np.int64)
    if 8 * narrow.itemsize * len(indices) < count:
        return indices.astype(narrow)
    is_kept = np.zeros(count, bool)
    is_kept[indices] = True
    return np.packbits(is_kept)


def expanded(kept: NDArray[Any]) -> Int64Array:
    """Returns the indices that `compact` was given."""
    return np.flatnonzero(np.unpackbits(kept).view(bool)) if kept.dtype == np.uint8 else kept.astype(np.int64)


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


def checked_mask(mask: Any, count: int) -> NDArray[np.bool_]:
    """Returns a copy of `count` booleans. A comparison with a null is masked, and counts as false."""
    if callable(mask):
        raise ArgumentTypeError(
            "a store is filtered by a mask, as in store.filter(store.lengths > 10). "
            "A function filters only records: JsonlDataset(JsonlDataset(paths).filter(fn), ...)"
        )
    # A pandas Series would be read by position, whatever its index says.
    if not getattr(getattr(mask, "index", None), "is_monotonic_increasing", True):
        raise ArgumentError(
            "the mask's index is not in order, so its values may belong to other positions. "
            "Pass mask.sort_index() or, if the positions are right as they are, mask.to_numpy()"
        )
    kept = np.array(mask.filled(False) if isinstance(mask, np.ma.MaskedArray) else mask)
    if kept.shape != (count,) or (kept.dtype != np.bool_ and kept.size):
        advice = f". {habits.FOR_INDICES}" if kept.dtype.kind in "iu" and kept.shape != (count,) else ""
        raise ArgumentError(f"mask must be {count} booleans, not {kept.dtype} of the shape {kept.shape}{advice}")
    return kept
