"""Packing: which piece of which document goes where."""

import functools
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native, _xtuner
from ._arguments import MOST_LENGTH, StrPath, choice, integer, optional_integer, position, random_seed
from ._arrays import Int64Array, int64
from ._files import local
from ._store import TokenStore
from .errors import PlanError, TokenLossWarning

STRATEGIES = ("best-fit", "tight", "next-fit", "concat")
OVERFLOWS = ("auto", "split", "truncate", "terminate", "drop", "error")


class PackStats(Mapping[str, Any]):
    """A plan's accounts, by attribute or by key.

    `tokens_in + tokens_repeated = tokens_packed + tokens_dropped`, and `tokens_packed + padding` fills the packs.
    """

    documents: int
    packs: int
    tokens_in: int
    tokens_packed: int
    tokens_dropped: int
    tokens_untrained: int
    """Those of the dropped that are in pieces with nothing to learn."""
    tokens_repeated: int
    """Only packs made elsewhere can hold a token twice."""
    padding: int
    documents_split: int
    documents_truncated: int
    documents_dropped: int
    """Those of which nothing is packed: empty, too long, or with nothing to learn."""
    documents_untrained: int
    """Those of the dropped that had nothing to learn."""
    lower_bound: int
    """These pieces fit in no fewer packs."""
    efficiency: float
    """The share of the packs' room that holds tokens."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        vars(self).update(values)

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __repr__(self) -> str:
        return f"PackStats({vars(self)})"


class PackPlan:
    """An index of packs. Pack `p` holds pieces `offsets[p]:offsets[p + 1]` of `documents`, `starts` and `lengths`."""

    def __init__(self, native: _native.Plan, path: str | None = None) -> None:
        header = json.loads(native.header)
        self._native = native
        self._path = path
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
        return self._arrays[0]

    @property
    def documents(self) -> Int64Array:
        return self._arrays[1]

    @property
    def starts(self) -> NDArray[np.int32]:
        return self._arrays[2]

    @property
    def lengths(self) -> NDArray[np.int32]:
        return self._arrays[3]

    def __len__(self) -> int:
        return self.stats.packs

    def __getitem__(self, index: int) -> list[tuple[int, int, int]]:
        """A pack's pieces, each as `(document, start, end)`."""
        return self._native.pieces(position(index, len(self), "pack"))

    def __iter__(self) -> Iterator[list[tuple[int, int, int]]]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return (
            f"<PackPlan {self.options['strategy']}, {len(self):,} packs of {self.seq_len:,}, "
            f"{self.stats.efficiency:.2%} full, {self.stats.tokens_dropped:,} tokens dropped>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return (_reload, (self._path, self.fingerprint)) if self._path else (_from_bytes, (self._native.to_bytes(),))

    def save(self, path: StrPath) -> None:
        """Writes one file, which appears whole or not at all."""
        self._native.save(local("a plan", path))

    @classmethod
    def load(cls, path: StrPath) -> "PackPlan":
        """Maps a saved plan, so that all processes of a host share one copy."""
        return cls(_native.Plan.load(local("a plan", path)), local("a plan", path))

    @classmethod
    def from_packs(
        cls,
        packs: Iterable[Iterable[Sequence[int]]],
        documents: Any,
        seq_len: int,
        short: str = "pad",
        long: str = "error",
    ) -> "PackPlan":
        """A plan from packs made elsewhere, each a list of `(document, start, end)`.

        `documents` is a store or its lengths. `short` is `"pad"` or `"error"`, and `long` is `"truncate"` or `"error"`.
        """
        listed = [list(pack) for pack in packs]
        pieces = [piece for pack in listed for piece in pack]
        if any(len(piece) != 3 for piece in pieces):
            raise ValueError("each piece must be (document, start, end)")
        offsets = np.cumsum([0, *map(len, listed)])
        return cls._imported(offsets, int64("packs", np.ravel(pieces)), documents, seq_len, short, long)

    @classmethod
    def from_xtuner(
        cls, path: StrPath, stores: Any, seq_len: int, short: str = "error", long: str = "error"
    ) -> "PackPlan":
        """A plan from xtuner's pack files, old or current, for use with `TokenStore.concat(stores)`.

        `stores` has a store for each of the packs' data sets: a list in the order of their ids, or a dict by the
        paths in `paths.json`. Each must hold exactly the rows that xtuner kept, since its indices count those.
        """
        parts = [stores] if isinstance(stores, TokenStore) else stores
        ordered = list(parts.values() if isinstance(parts, Mapping) else parts)
        documents = TokenStore.concat(ordered)
        names = [str(name) for name in parts] if isinstance(parts, Mapping) else None
        offsets, pieces = _xtuner.read_packs(local("a plan", path), [store.lengths for store in ordered], names)
        try:
            return cls._imported(offsets, pieces.ravel(), documents, seq_len, short, long)
        except PlanError as error:
            raise PlanError(f"{path}: {error}") from None

    @classmethod
    def _imported(
        cls, offsets: Int64Array, pieces: Int64Array, documents: Any, seq_len: int, short: str, long: str
    ) -> "PackPlan":
        misfit = {
            # "padding" is xtuner's own word.
            "pad_short": choice("short", short, ("pad", "padding", "error")) != "error",
            "cut_long": choice("long", long, ("truncate", "error")) != "error",
        }
        length = integer("seq_len", seq_len, 1, MOST_LENGTH)
        plan = cls(_native.Plan.from_packs(offsets, pieces, *_lengths_of(documents), length, json.dumps(misfit)))
        warn_of_loss(plan.stats, stacklevel=4)
        return plan


def pack(
    documents: Any,
    seq_len: int,
    *,
    strategy: str = "best-fit",
    overflow: str = "auto",
    seed: int | None = 0,
    max_documents: int | None = None,
    align: int = 1,
    window: int | None = None,
    output: StrPath | None = None,
) -> PackPlan:
    """Lays documents out in packs of `seq_len` tokens. It moves no tokens.

    Args:
        documents: A store, or an array of lengths.
        seq_len: The room in a pack.
        strategy: `"best-fit"` (decreasing), `"tight"` (a bounded search, never worse), `"next-fit"` (greedy,
            in order) or `"concat"` (join and cut).
        overflow: For a document longer than `seq_len`: `"split"`, `"truncate"`, `"terminate"` (truncate, and end in
            EOS where that position is trained), `"drop"` or `"error"`. `"auto"` drops where there are loss masks,
            and splits elsewhere.
        seed: Shuffles which documents meet, and the order of the packs. None shuffles nothing.
        max_documents: The most pieces in one pack.
        align: Each piece starts at a multiple of this, which must divide `seq_len`.
        window: Packs this many documents at a time.
        output: Writes the plan to this file as it is made, and maps it. With `window`, it need not fit in memory.

    Any loss of tokens raises one `TokenLossWarning`.
    """
    options = {
        "strategy": strategy,
        "overflow": overflow,
        "seed": seed,
        "max_documents": max_documents,
        "align": align,
        "window": window,
    }
    if output is None:
        plan = quiet_pack(documents, seq_len, **options)
    else:
        plan = _pack_to_file(documents, seq_len, local("a plan", output), options)
    warn_of_loss(plan.stats, stacklevel=3)
    return plan


def pack_options(
    seq_len: int,
    has_masks: bool,
    *,
    strategy: str = "best-fit",
    overflow: str = "auto",
    seed: int | None = 0,
    max_documents: int | None = None,
    align: int = 1,
    window: int | None = None,
) -> dict[str, Any]:
    """The options of `pack`, checked, and with `overflow` decided."""
    if choice("overflow", overflow, OVERFLOWS) == "auto":
        overflow = "drop" if has_masks else "split"
    if integer("seq_len", seq_len, 1, MOST_LENGTH) % integer("align", align, least=1):
        raise ValueError(f"align {align} must divide seq_len {seq_len}")
    if strategy == "concat" and max_documents is not None:
        raise ValueError("concat fills every pack, so it takes no max_documents")
    return {
        "seq_len": int(seq_len),
        "strategy": choice("strategy", strategy, STRATEGIES),
        "overflow": overflow,
        "seed": None if seed is None else random_seed(seed),
        "max_documents": optional_integer("max_documents", max_documents, 1, MOST_LENGTH),
        "align": int(align),
        "window": optional_integer("window", window, least=1),
    }


def quiet_pack(documents: Any, seq_len: int, **options: Any) -> PackPlan:
    return PackPlan(_native.Plan.pack(*_lengths_of(documents), _checked(documents, seq_len, options)))


def _pack_to_file(documents: Any, seq_len: int, path: str, options: dict[str, Any]) -> PackPlan:
    source = documents._native if isinstance(documents, TokenStore) else int64("lengths", documents)
    _native.Plan.pack_to_file(source, _checked(documents, seq_len, options), path)
    return PackPlan.load(path)


def _checked(documents: Any, seq_len: int, options: dict[str, Any]) -> str:
    return json.dumps(pack_options(seq_len, isinstance(documents, TokenStore) and documents.has_loss_masks, **options))


def describe_loss(stats: PackStats) -> str:
    untrained = f"; {stats.tokens_untrained:,} of the tokens are in pieces with nothing to learn"
    return (
        f"{stats.tokens_dropped:,} of {stats.tokens_in:,} tokens are in no pack: "
        f"{stats.documents_truncated:,} documents are truncated and {stats.documents_dropped:,} dropped"
    ) + (untrained if stats.tokens_untrained else "")


def warn_of_loss(stats: PackStats, stacklevel: int) -> None:
    if stats.tokens_dropped:
        warnings.warn(describe_loss(stats), TokenLossWarning, stacklevel=stacklevel)


def _lengths_of(documents: Any) -> tuple[Int64Array, _native.Documents | None]:
    if isinstance(documents, TokenStore):
        # Not the store's cached lengths, which would stay in memory for the whole of a training run.
        return documents._native.lengths(), documents._native
    return int64("lengths", documents), None


def _from_bytes(data: bytes) -> PackPlan:
    return PackPlan(_native.Plan.from_bytes(data))


def _reload(path: str, fingerprint: str) -> PackPlan:
    plan = PackPlan.load(path)
    if plan.fingerprint != fingerprint:
        raise PlanError(f"{path} has changed since it was first loaded. Load it again")
    return plan
