"""A plan: which piece of which document goes where."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._store.store import TokenStore
from .._util.arguments import boolean, choice, normalize_index
from .._util.arrays import Int64Array, int64
from .._util.counts import row_length
from .._util.keywords import checked_kwargs
from .._util.storage import Location, destination, locate, on_disk
from .._util.text import counted
from ..errors import ArgumentError, PlanError
from ..options import LongPack, ShortPack, StrPath
from . import xtuner
from .stats import PackStats, warn_of_loss


class PackPlan:
    """An index of packs. Get one from `pack`, `load`, `from_packs` or `from_xtuner`.

    `plan[p]` lists the pieces of pack `p`. As arrays, they are `offsets[p]:offsets[p + 1]` of `documents`, `starts`
    and `lengths`.

    >>> plan = tokpack.pack([3, 2, 4], 5, seed=None)
    >>> list(plan)
    [[(2, 0, 4)], [(0, 0, 3), (1, 0, 2)]]
    >>> plan.stats.padding
    1

    Attributes:
        seq_len: The room in a pack.
        options: What it was packed with. `overflow` is the policy that `"auto"` stood for.
        stats: Its accounts.
        fingerprint: A hash of the pieces and their order.
    """

    def __init__(self, native: _native.Plan, path: Location | None = None, mmap: bool = True) -> None:
        header = native.header
        self._native = native
        self._path = path
        self._mmap = mmap
        self.options: dict[str, Any] = header["options"]
        self.seq_len: int = self.options["seq_len"]
        self.stats = PackStats(header["stats"])
        self.fingerprint: str = header["fingerprint"]

    @functools.cached_property
    def _arrays(self) -> tuple[Int64Array, Int64Array, NDArray[np.int32], NDArray[np.int32]]:
        # Not before they are asked for, since a large file is then checked whole.
        return self._native.arrays()

    @property
    def offsets(self) -> Int64Array:
        """Where each pack's pieces start in the other arrays, and where the last pack's end."""
        return self._arrays[0]

    @property
    def documents(self) -> Int64Array:
        """Each piece's document."""
        return self._arrays[1]

    @property
    def starts(self) -> NDArray[np.int32]:
        """Each piece's first token within its document."""
        return self._arrays[2]

    @property
    def lengths(self) -> NDArray[np.int32]:
        """Each piece's number of tokens."""
        return self._arrays[3]

    def __len__(self) -> int:
        return self.stats.packs

    def __getitem__(self, index: int) -> list[tuple[int, int, int]]:
        """Returns a pack's pieces, each as `(document, start, end)`."""
        return self._native.pieces(normalize_index(index, len(self), "pack"))

    def __iter__(self) -> Iterator[list[tuple[int, int, int]]]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return (
            f"<PackPlan {self.options['strategy']}, {counted(len(self), 'pack')} of {self.seq_len:,}, "
            f"{self.stats.efficiency:.2%} full, {counted(self.stats.tokens_dropped, 'token')} dropped>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        if self._path:
            return _reload, (self._path, self.fingerprint, self._mmap)
        return _from_bytes, (self._native.to_bytes(),)

    @checked_kwargs()
    def save(self, path: StrPath) -> None:
        """Writes the plan as one file or object, which appears whole or not at all. Raises `FileError` if it cannot."""
        self._native.save(destination("a plan", path))

    @classmethod
    @checked_kwargs()
    def load(cls, path: StrPath, *, mmap: bool = True) -> "PackPlan":
        """Returns a saved plan. It is mapped, so all processes of a host share one copy.

        With `mmap=False`, or from a URL, each process has a copy of its own, which no change to the file can reach.

        Raises `FileError` if the file cannot be read, and `PlanError` if it is damaged or of a newer format.
        """
        file = locate(path)
        return cls(_native.Plan.load(file, boolean("mmap", mmap)), file, mmap)

    @classmethod
    @checked_kwargs()
    def from_packs(
        cls,
        packs: Iterable[Iterable[Sequence[int]]],
        documents: Any,
        seq_len: int,
        short: ShortPack = "pad",
        long: LongPack = "error",
    ) -> "PackPlan":
        """Returns a plan of packs that were made elsewhere.

        >>> tokpack.PackPlan.from_packs([[(1, 0, 2), (0, 0, 3)]], [3, 2], 8).stats.padding
        3

        Args:
            packs: Each is a list of `(document, start, end)`.
            documents: A store, or its lengths.
            seq_len: The room in a pack.
            short: What becomes of a pack with fewer tokens.
            long: What becomes of a pack with more.

        Raises:
            PlanError: A piece lies outside its document, or a pack's length is an error.
        """
        listed = [list(pack) for pack in packs]
        pieces = [piece for pack in listed for piece in pack]
        if any(len(piece) != 3 for piece in pieces):
            raise ArgumentError("each piece must be (document, start, end)")
        offsets = np.cumsum([0, *map(len, listed)])
        return cls._imported(offsets, int64("packs", np.ravel(pieces)), documents, seq_len, short, long)

    @classmethod
    @checked_kwargs()
    def from_xtuner(
        cls, path: StrPath, stores: Any, seq_len: int, short: ShortPack = "error", long: LongPack = "error"
    ) -> "PackPlan":
        """Returns the plan in xtuner's pack files, old or current, for use with `TokenStore.concat(stores)`.

        `stores` has a store for each of the packs' data sets: a list in the order of their ids, or a dict by the
        paths in `paths.json`. Each must hold exactly the rows that xtuner kept, since its indices count those.
        The other arguments are those of `from_packs`.

        Raises `PlanError` if the files cannot be read, or do not fit the stores.
        """
        parts = [stores] if isinstance(stores, TokenStore) else stores
        ordered = list(parts.values() if isinstance(parts, Mapping) else parts)
        documents = TokenStore.concat(ordered)
        names = [str(name) for name in parts] if isinstance(parts, Mapping) else None
        location = on_disk("xtuner's plan", path)
        offsets, pieces = xtuner.read_packs(location, [store.lengths for store in ordered], names)
        try:
            return cls._imported(offsets, pieces.ravel(), documents, seq_len, short, long)
        except PlanError as error:
            raise PlanError(f"{path}: {error}", path=location, reason=error.reason) from None

    @classmethod
    def _imported(
        cls, offsets: Int64Array, pieces: Int64Array, documents: Any, seq_len: int, short: str, long: str
    ) -> "PackPlan":
        misfit = {
            # "padding" is xtuner's own word for "pad".
            "pad_short": choice("short", short, ShortPack) != "error",
            "cut_long": choice("long", long, LongPack) != "error",
        }
        room = row_length(seq_len)
        lengths, native_documents = lengths_of(documents)
        plan = cls(_native.Plan.from_packs(offsets, pieces, lengths, native_documents, room, misfit))
        warn_of_loss(plan.stats, plan.options["overflow"], "To keep them, list them in packs that have room for them")
        return plan


def lengths_of(documents: Any) -> tuple[Int64Array, _native.Documents | None]:
    """Returns the lengths of a store or an array of them and, for a store, its documents."""
    if isinstance(documents, TokenStore):
        # Not the store's cached lengths, which would stay in memory for the whole of a training run.
        return documents._native.lengths(), documents._native
    return int64("lengths", documents), None


def _from_bytes(data: bytes) -> PackPlan:
    return PackPlan(_native.Plan.from_bytes(data))


def _reload(path: Location, fingerprint: str, mmap: bool) -> PackPlan:
    plan = PackPlan.load(path, mmap=mmap)
    if plan.fingerprint != fingerprint:
        raise PlanError(f"{path} has changed since it was first loaded. Load it again", path=path, reason="changed")
    return plan
