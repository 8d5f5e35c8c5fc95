"""`pack`, `pack_tokens`, `micro_batches` and `scan_boundaries` in plain Python and NumPy.

They take the same arguments as the fast ones and give identical results, so they serve as the specification.
"""

import bisect
import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from . import _native
from ._pack import reference_rollouts, reference_sharing
from ._pack.formats import IGNORE_INDEX, Item, formatted
from ._pack.overflow import BY_TURNS
from ._pack.packing import check_rows_of_groups, pack_settings, packing_for_rows
from ._pack.reference_trees import Branch, Groups, Masks, Piece, mask_of, passages_of
from ._pack.rollouts import dealt_by
from ._pack.stats import PackStats, warn_of_loss
from ._store.store import TokenStore
from ._util.arrays import Int64Array, int64, integers
from ._util.definitions import resolve_options
from ._util.keywords import checked_kwargs
from .errors import ArgumentError, PlanError
from .options import MAX_LENGTH, DatasetOptions, PackOptions, RowOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Plan", "micro_batches", "pack", "pack_tokens", "scan_boundaries"]

T = TypeVar("T")

_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_SHUFFLE_PIECES = 0
_SHUFFLE_PACKS = 1
_SHUFFLE_TREES = 2
_PADDING_SEGMENT = 256


class Plan:
    """The arrays and accounts of a `PackPlan`."""

    def __init__(self, packs: list[list[Piece]], seq_len: int, stats: PackStats) -> None:
        self._packs = packs
        self.seq_len = seq_len
        self.stats = stats
        pieces = np.array([piece for pack in packs for piece in pack], np.int64).reshape(-1, 3)
        self.offsets = np.cumsum([0, *map(len, packs)])
        self.documents = pieces[:, 0]
        self.starts = pieces[:, 1].astype(np.int32)
        self.lengths = (pieces[:, 2] - pieces[:, 1]).astype(np.int32)

    def __len__(self) -> int:
        return len(self._packs)

    def __repr__(self) -> str:
        return f"<reference.Plan of length {len(self):,}, seq_len {self.seq_len:,}, {self.stats.efficiency:.2%} full>"

    def __getitem__(self, index: int) -> list[Piece]:
        return self._packs[index]


class _Options(NamedTuple):
    seq_len: int
    strategy: str
    overflow: str
    seed: int | None
    max_documents: int | None
    align: int
    window: int | None
    share_prefix: bool
    repeat_bos: int | None
    across_records: bool

    def size(self, piece: Piece) -> int:
        """Returns the room that a piece takes, in steps of `align`."""
        return -((piece[1] - piece[2]) // self.align)

    @property
    def room(self) -> int:
        return self.seq_len // self.align


@checked_kwargs()
def scan_boundaries(tokens: Any, eos_id: int, bos_id: int | None = None) -> Int64Array:
    """Returns the offsets that `tokpack.scan_boundaries` does."""
    ids = integers("tokens", tokens)
    ends = np.flatnonzero(ids[:-1] == eos_id) + 1
    if bos_id is not None:
        ends = ends[ids[ends] == bos_id]
    return np.concatenate([[0], ends, [len(ids)]]) if len(ids) else np.zeros(1, np.int64)


@checked_kwargs()
def micro_batches(
    lengths: Any, *, max_tokens: int, ranks: int = 1, groups: Any = None, multiple_of: int = 1, costs: Any = None
) -> list[list[Int64Array]]:
    """Returns the micro-batches that `tokpack.micro_batches` does, and raises the same errors."""
    return dealt_by(reference_rollouts.deal, lengths, max_tokens, ranks, groups, multiple_of, costs)


@checked_kwargs(PackOptions)
def pack(documents: Any, seq_len: int, **options: "Unpack[PackOptions]") -> Plan:
    """Returns the packs that `tokpack.pack` does, and raises the same errors. It has every strategy but `tight`."""
    if not isinstance(documents, TokenStore):
        settings = _Options(**pack_settings(documents, seq_len, options))
        return _pack(int64("lengths", documents).tolist(), None, settings, _groups([], None, None, False, settings))
    masks = list(map(documents.loss_mask, range(len(documents)))) if documents.has_loss_masks else None
    settings = _Options(**pack_settings(documents, seq_len, options))
    groups = _groups(documents, masks, documents.groups, documents.has_pairs, settings)
    return _pack(documents.lengths.tolist(), masks, settings, groups)


@checked_kwargs(DatasetOptions)
def pack_tokens(
    sequences: Any,
    seq_len: int,
    *,
    offsets: Any = None,
    loss_masks: Any = None,
    eos_id: int | None = None,
    groups: Any = None,
    pairs: bool = False,
    **options: "Unpack[DatasetOptions]",
) -> Item:
    """Returns the rows that `tokpack.pack_tokens` does. It refuses the same options, but does not check the ids."""

    def ragged(values: Any) -> list[Any]:
        if offsets is None:
            return list(values)
        return [values[start:end] for start, end in itertools.pairwise(offsets)]

    documents = ragged(sequences)
    masks = None if loss_masks is None else [np.asarray(mask, bool) for mask in ragged(loss_masks)]
    row_options = resolve_options(RowOptions, options)
    separate_documents = row_options["separate_documents"]
    pad_id = (eos_id or 0) if row_options["pad_id"] is None else row_options["pad_id"]
    check_rows_of_groups(pairs, options.get("share_prefix", False), row_options)
    # Only documents that may have prompts have a say in what overflow="auto" stands for.
    has_a_say = masks is not None or pairs or groups is not None or options.get("overflow") in BY_TURNS
    store = TokenStore.from_tokens(documents, loss_masks=masks, groups=groups, pairs=pairs) if has_a_say else None
    checked = _Options(**pack_settings(store, seq_len, packing_for_rows(options, masks is not None)))
    if checked.overflow == "terminate" and eos_id is None:
        raise ArgumentError('overflow="terminate" needs an EOS token. Pass eos_id with the documents')
    grouped = _groups(documents, masks, groups, pairs, checked)
    plan = _pack(list(map(len, documents)), masks, checked, grouped)

    arrays = np.empty((3, len(plan), seq_len), np.int64)
    input_ids, labels, position_ids = arrays
    input_ids[:] = pad_id
    labels[:] = IGNORE_INDEX
    is_token = np.zeros(input_ids.shape, bool)
    counting = np.arange(seq_len)
    in_padding = counting % max(_PADDING_SEGMENT, checked.align)
    for row in range(len(plan)):
        at = 0
        for *context, (document, start, end) in passages_of(plan[row]) if grouped else zip(plan[row]):
            first = at
            for _, earlier_start, earlier_end in context:
                at += earlier_end - earlier_start
                input_ids[row, at - (earlier_end - earlier_start) : at] = documents[document][earlier_start:earlier_end]
            here = slice(at, at + end - start)
            input_ids[row, here] = documents[document][start:end]
            is_token[row, first : here.stop] = True
            is_repeated = start > 0 and checked.repeat_bos is not None and grouped is None
            if is_repeated and documents[document][0] == checked.repeat_bos:
                input_ids[row, at] = documents[document][0]
            is_cut = end < len(documents[document]) and (end == seq_len or pairs)
            if checked.overflow == "terminate" and is_cut and (masks is None or masks[document][end - 1]):
                input_ids[row, here.stop - 1] = eos_id or 0
            labels[row, here] = input_ids[row, here]
            if masks is not None:
                labels[row, here][~masks[document][start:end]] = IGNORE_INDEX
            if separate_documents or first == 0 or is_repeated:
                labels[row, first] = IGNORE_INDEX
            room = checked.size((document, first, here.stop)) * checked.align
            position = context[0][1] if context else start
            position_ids[row, first : first + room] = counting[:room] + (position if checked.share_prefix else 0)
            at = first + room
        position_ids[row, at:] = in_padding[: seq_len - at]
    if not separate_documents:
        position_ids[:] = counting
    rows = formatted(row_options["format"], arrays, lambda: is_token)
    if checked.share_prefix:
        row_masks = [mask_of(plan[row], position_ids[row]) for row in range(len(plan))]
        rows["attention_mask"] = np.array(row_masks, np.float32).reshape(-1, 1, seq_len, seq_len)
    return rows


def _groups(documents: Any, masks: Masks, offsets: Any, are_pairs: bool, options: _Options) -> Groups | None:
    """Returns the groups, if they must stay whole."""
    _native.check_for_groups(options._asdict(), are_pairs, are_pairs or offsets is not None or masks is not None)
    if not are_pairs and not options.share_prefix and options.overflow not in BY_TURNS:
        return None
    if are_pairs and len(documents) % 2:
        raise ArgumentError(f"pairs need an even number of sequences, not {len(documents)}")
    if are_pairs or offsets is None:
        offsets = range(0, len(documents) + 1, 2 if are_pairs else 1)
    offsets = int64("groups", offsets).tolist()
    layout = options.seq_len, options.overflow, options.align, options.share_prefix, options.repeat_bos
    return Groups(list(documents), masks, offsets, are_pairs, *layout)


def _pack(lengths: list[int], masks: Masks, options: _Options, groups: Groups | None) -> Plan:
    if options.strategy == "tight":
        raise ArgumentError("the reference has every strategy but tight")
    plan = _pack_documents(lengths, masks, options) if groups is None else _pack_groups(lengths, groups, options)
    if not len(plan) and any(lengths):
        raise PlanError(
            "nothing is left to train on. Raise seq_len, or choose another overflow", reason="nothing_to_learn"
        )
    warn_of_loss(plan.stats, options.overflow)
    return plan


def _pack_groups(lengths: list[int], groups: Groups, options: _Options) -> Plan:
    """Packs each tree as if its first branch had the size of it all."""
    branches, counts = groups.branches(
        [] if groups.are_pairs else [_kept(*each, options) for each in enumerate(lengths)]
    )
    max_trees = options.max_documents and options.max_documents // (2 if groups.are_pairs else 1)
    for_trees = options._replace(max_documents=max_trees, overflow="error", repeat_bos=None)
    if options.across_records and options.max_documents is None:
        branches = _share_across_records(branches, groups, for_trees)

    trees: dict[int, list[Piece]] = {}
    for at, branch in enumerate(branches):
        if branch.tree_size:
            tree = trees[at] = []
        if branch.pieces:
            tree += branch.pieces
    of_trees = _pack_documents([branch.tree_size for branch in branches], None, for_trees)
    packs = [[piece for root, _, _ in of_trees[at] for piece in trees[root]] for at in range(len(of_trees))]

    tokens = sum(end - start for pack in packs for _, start, end in pack)
    saved = sum(branch.pieces[0][1] for branch in branches if branch.pieces)
    room = len(packs) * options.seq_len
    stats = {name: int(counts[name]) for name in of_trees.stats} | {
        "documents": len(lengths),
        "packs": len(packs),
        "tokens_in": sum(lengths),
        "tokens_packed": tokens,
        "tokens_dropped": sum(lengths) + counts["tokens_repeated"] - tokens - saved,
        "tokens_saved": saved,
        "padding": room - tokens,
        "lower_bound": of_trees.stats.lower_bound,
        "efficiency": tokens / room if room else 1.0,
    }
    return Plan(packs, options.seq_len, PackStats(stats))


def _share_across_records(branches: list[Branch], groups: Groups, options: _Options) -> list[Branch]:
    """Joins the trees of each window that begin alike. A tree stays whole, in the window of its first branch."""

    def pack(sizes: list[int], room: int) -> list[list[int]]:
        plan = _pack_documents(sizes, None, options._replace(seq_len=room, seed=None, window=None))
        return [[member for member, _, _ in plan[at]] for at in range(len(plan))]

    joined: list[Branch] = []
    window = options.window or max(len(branches), 1)
    for number, first in enumerate(range(0, len(branches), window)):
        after = range(max(first + window, len(joined)), len(branches))
        end = next((at for at in after if branches[at].tree_size), len(branches))
        shuffled = functools.partial(_in_order_of, options.seed, _SHUFFLE_TREES, number)
        joined += reference_sharing.joined(branches[len(joined) : end], groups.ids, options.seq_len, shuffled, pack)
    return joined


def _in_order_of(seed: int | None, purpose: int, window: int, items: list[int]) -> list[int]:
    return _shuffled(items, seed, purpose, window)


def _pack_documents(lengths: list[int], masks: Masks, options: _Options) -> Plan:
    kept = [_kept(document, length, options) for document, length in enumerate(lengths)]

    def has_target(piece: Piece) -> bool:
        # Nothing comes before a piece's first token, so that one is never a target.
        return masks is None or bool(masks[piece[0]][piece[1] + 1 : piece[2]].any())

    def pieces(first: int) -> list[Piece]:
        step = MAX_LENGTH if options.strategy == "concat" else options.seq_len
        documents = range(first, min(first + window, len(kept)))
        # Under repeat_bos, a later piece starts one token early, to make room for BOS.
        overlap = int(options.repeat_bos is not None)
        starts = {at: range(0, kept[at] - overlap * (kept[at] > 1), step - overlap) for at in documents}
        cut = [(at, start, min(start + step, kept[at])) for at in documents for start in starts[at]]
        return cut if masks is None else list(filter(has_target, cut))

    window = options.window or max(len(lengths), 1)
    windows = enumerate(map(pieces, range(0, len(lengths), window)))
    if options.strategy == "concat":
        joined = _concat(windows, options)
        packs = [pack for pack in joined if any(map(has_target, pack))]
    else:
        strategy = _best_fit if options.strategy == "best-fit" else _next_fit
        joined = packs = [pack for number, pieces in windows for pack in strategy(pieces, number, options)]
    return Plan(packs, options.seq_len, _accounts(np.array(lengths, np.int64), np.array(kept), joined, packs, options))


def _kept(document: int, length: int, options: _Options) -> int:
    if not 0 <= length <= MAX_LENGTH:
        raise ArgumentError(f"document {document} has length {length}; lengths go from 0 to 2^31 - 1")
    if length <= options.seq_len or options.overflow in ("split", *BY_TURNS):
        return length
    if options.overflow == "error":
        raise PlanError(
            f"document {document} has {length} tokens, more than seq_len {options.seq_len}", reason="too_long"
        )
    return 0 if options.overflow == "drop" else options.seq_len


def _best_fit(pieces: list[Piece], window: int, options: _Options) -> list[list[Piece]]:
    """Packs the sizes alone and then deals out the pieces, so that the seed cannot change the number of packs."""
    by_size: dict[int, list[Piece]] = defaultdict(list)
    for piece in pieces:
        by_size[options.size(piece)].append(piece)
    packs: list[list[int]] = []
    rooms: list[int] = []
    packs_with_room: dict[int, deque[list[int]]] = defaultdict(deque)
    for size in sorted(by_size, reverse=True):
        for _ in by_size[size]:
            best = bisect.bisect_left(rooms, size)
            if best == len(rooms):
                room = options.room
                sizes: list[int] = []
                packs.append(sizes)
            else:
                room = rooms[best]
                sizes = packs_with_room[room].popleft()
                if not packs_with_room[room]:
                    del rooms[best]
            sizes.append(size)
            if len(sizes) != options.max_documents:
                if not packs_with_room[room - size]:
                    bisect.insort(rooms, room - size)
                packs_with_room[room - size].append(sizes)
    supply = {
        size: iter(_shuffled(same, options.seed, _SHUFFLE_PIECES, window, size)) for size, same in by_size.items()
    }
    return [[next(supply[size]) for size in sizes] for sizes in _shuffled(packs, options.seed, _SHUFFLE_PACKS, window)]


def _next_fit(pieces: list[Piece], window: int, options: _Options) -> list[list[Piece]]:
    packs: list[list[Piece]] = []
    room = 0
    for piece in _shuffled(pieces, options.seed, _SHUFFLE_PIECES, window):
        if options.size(piece) > room or len(packs[-1]) == options.max_documents:
            packs.append([])
            room = options.room
        packs[-1].append(piece)
        room -= options.size(piece)
    return packs


def _concat(windows: Iterator[tuple[int, list[Piece]]], options: _Options) -> list[list[Piece]]:
    packs: list[list[Piece]] = []
    room = 0
    for window, documents in windows:
        for document, start, end in _shuffled(documents, options.seed, _SHUFFLE_PIECES, window):
            while start < end:
                if room == 0:
                    packs.append([])
                    room = options.room
                piece = document, start, min(end, start + room * options.align)
                packs[-1].append(piece)
                start = piece[2]
                room -= options.size(piece)
    full = packs[:-1]
    step = options.window or max(len(packs), 1)
    runs = enumerate(full[first : first + step] for first in range(0, len(full), step))
    return [pack for number, run in runs for pack in _shuffled(run, options.seed, _SHUFFLE_PACKS, number)] + packs[-1:]


def _shuffled(items: list[T], seed: int | None, *purpose: int) -> list[T]:
    """Shuffles by Fisher-Yates, from the front, on a SplitMix64 stream that the seed and the purpose name."""
    if seed is None:
        return items
    key = np.zeros(1, np.uint64)
    for word in (seed, *purpose):
        key = _splitmix64((key ^ np.uint64(word)) + _GAMMA)
    items = list(items)
    for index, draw in enumerate(_splitmix64(key + np.arange(len(items), dtype=np.uint64) * _GAMMA).tolist()):
        other = draw * (index + 1) >> 64
        items[index], items[other] = items[other], items[index]
    return items


def _accounts(
    lengths: Int64Array, kept: Int64Array, joined: list[list[Piece]], packs: list[list[Piece]], options: _Options
) -> PackStats:
    """Returns the accounts. `joined` also has the packs that were dropped for having no target."""
    documents, starts, ends = np.array([piece for pack in packs for piece in pack], np.int64).reshape(-1, 3).T
    is_packed = np.bincount(documents, minlength=len(lengths)) > 0
    is_split = kept > options.seq_len
    if options.strategy == "concat":
        is_split = np.bincount([piece[0] for pack in joined for piece in pack], minlength=len(lengths)) > 1
    tokens = int((ends - starts).sum())
    repeated = int((starts > 0).sum()) if options.repeat_bos is not None else 0
    room = len(packs) * options.seq_len
    values = {
        "documents": len(lengths),
        "packs": len(packs),
        "tokens_in": int(lengths.sum()),
        "tokens_packed": tokens,
        "tokens_dropped": int(lengths.sum()) + repeated - tokens,
        "tokens_untrained": int(kept.sum()) + repeated - tokens,
        "tokens_repeated": repeated,
        "tokens_saved": 0,
        "padding": room - tokens,
        "documents_split": int((is_packed & is_split).sum()),
        "documents_truncated": int((is_packed & (kept < lengths)).sum()),
        "documents_dropped": int((~is_packed).sum()),
        "documents_untrained": int((~is_packed & (kept > 0)).sum()),
        "lower_bound": _lower_bound(-((starts - ends) // options.align), options),
        "efficiency": tokens / room if room else 1.0,
    }
    return PackStats(values)


def _lower_bound(sizes: Int64Array, options: _Options) -> int:
    """Returns Martello and Toth's L2: each large piece has its own pack, and small ones need the room they lack."""
    distinct, counts = np.unique(sizes, return_counts=True)
    is_large = 2 * distinct > options.room
    further = 0
    for smallest in distinct[~is_large]:
        free = ((options.room - distinct) * counts)[is_large & (distinct <= options.room - smallest)].sum()
        needed = (distinct * counts)[~is_large & (distinct >= smallest)].sum()
        further = max(further, -((free - needed) // options.room))
    return int(max(counts[is_large].sum() + further, -(-len(sizes) // (options.max_documents or MAX_LENGTH))))


def _splitmix64(values: Any) -> Any:
    """Returns SplitMix64's output function of each value."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
