"""The part of `tokpack.reference` that lays out pairs and shared prefixes, in plain Python and NumPy."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import PlanError

Piece = tuple[int, int, int]
"""A document, a start and an end."""
Tree = list[Piece]
"""What must stay in one row."""
Masks = Sequence[NDArray[np.bool_]] | None


class Groups(NamedTuple):
    """Documents that belong together, and the options that decide how they lie in a row."""

    ids: Sequence[Any]
    masks: Masks
    offsets: Sequence[int]
    are_pairs: bool
    seq_len: int
    overflow: str
    align: int
    share_prefix: bool

    def size(self, tree: Tree) -> int:
        """Returns the room that a tree takes."""
        return sum(-(-max(end - start, 0) // self.align) * self.align for _, start, end in tree)

    def pair_ends(self) -> list[int]:
        """Returns how many tokens of each document the overflow policy keeps, if they are in pairs."""
        return [end for first in self.offsets[:-1] for _, _, end in self._fitted_pair(first)]

    def trees(self, kept: list[int]) -> list[Tree]:
        """Returns the trees of documents that are cut to those lengths, without any that has nothing to learn."""
        lay_out = self._pair if self.are_pairs else self._turns
        return [tree for ends in itertools.pairwise(self.offsets) for tree in lay_out(range(*ends), kept)]

    def _first_target(self, document: int) -> int:
        """Returns the document's length if it has none. Its first token is never a target."""
        length = len(self.ids[document])
        return next((at for at in range(1, length) if self.masks is None or self.masks[document][at]), length)

    def _common(self, one: int, other: int) -> int:
        length = min(len(self.ids[one]), len(self.ids[other]))
        return next((at for at in range(length) if self.ids[one][at] != self.ids[other][at]), length)

    def _start(self, before: int, document: int) -> int:
        """Returns where a branch starts: at the last untrained token that it has in common with the one before."""
        return max(min(self._common(before, document), self._first_target(document)) - 1, 0) if self.share_prefix else 0

    def _fitted_pair(self, chosen: int) -> Tree:
        """Returns the pair under the highest limit on both sides' lengths that makes it fit."""
        start = self._start(chosen, chosen + 1)
        lengths = len(self.ids[chosen]), len(self.ids[chosen + 1])

        def up_to(cap: int) -> Tree:
            return [(chosen, 0, min(lengths[0], cap)), (chosen + 1, start, min(lengths[1], cap))]

        whole = up_to(max(lengths))
        if self.size(whole) <= self.seq_len:
            return whole
        if self.overflow == "error":
            name = f"the pair of documents {chosen} and {chosen + 1}"
            raise PlanError(
                f"{name} has {self.size(whole)} tokens, more than seq_len {self.seq_len}", reason="too_long"
            )
        caps = [0] if self.overflow == "drop" else range(self.seq_len, -1, -1)
        return next(pair for pair in map(up_to, caps) if self.size(pair) <= self.seq_len)

    def _pair(self, documents: range, kept: list[int]) -> Iterator[Tree]:
        chosen, rejected = documents
        is_cut = any(kept[side] < len(self.ids[side]) for side in documents)
        # Under `terminate` both end in EOS, whatever their last tokens were.
        telling = kept[chosen] - (self.overflow == "terminate")
        are_equal_once_cut = is_cut and kept[chosen] == kept[rejected] and self._common(chosen, rejected) >= telling
        if not are_equal_once_cut and all(self._first_target(side) < kept[side] for side in documents):
            yield [(chosen, 0, kept[chosen]), (rejected, self._start(chosen, rejected), kept[rejected])]

    def _turns(self, documents: range, kept: list[int]) -> Iterator[Tree]:
        tree: Tree = []
        for document in documents:
            if self._first_target(document) >= kept[document]:
                continue
            start = self._start(tree[-1][0], document) if tree else 0
            grown = [*tree, (document, start, kept[document])]
            if start > 0 and self.size(grown) <= self.seq_len:
                tree = grown
            else:
                yield from [tree] if tree else []
                tree = [(document, 0, kept[document])]
        yield from [tree] if tree else []


def mask_of(pack: list[Piece], position_ids: NDArray[np.int64]) -> NDArray[np.float32]:
    """Returns a row's additive mask. A branch sees the start of the path before it, and its own tokens so far."""
    seq_len = len(position_ids)
    is_seen = np.zeros((seq_len, seq_len), bool)
    path: list[int] = []
    at = 0
    for _, start, end in pack:
        del path[start:]
        for _ in range(start, end):
            path.append(at)
            is_seen[at, path] = True
            at += 1
    for padding in range(at, seq_len):
        is_seen[padding, padding - position_ids[padding] : padding + 1] = True
    return np.where(is_seen, np.float32(0), np.finfo(np.float32).min)[None]
