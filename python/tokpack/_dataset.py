"""Packed training rows."""

import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from . import _native, _opening
from ._arguments import StrPath, choice, integer, position
from ._arrays import Int64Array, int64
from ._formats import FORMATS, Item
from ._plan import PackPlan, quiet_pack, warn_of_loss
from ._store import TokenStore
from .errors import MismatchError


class PackedDataset:
    """A map-style dataset of rows of `seq_len` tokens.

    In the `hf` format a row has `input_ids`, `labels` and `position_ids`. Labels are not shifted, and are -100 on each
    piece's first token, on untrained tokens and on padding. Positions restart at each piece.

    Args:
        documents: A store or view, or the path of a store.
        seq_len: The length of every row.
        plan: A plan for these documents, or its path. Without one, they are packed with `pack_options`.
        format: `"hf"`, `"shifted"`, `"megatron"` or `"olmo"`.
        separate_documents: False gives classic pre-training rows: `concat` by default, running positions,
            and no masked joins.
        pad_id: By default the tokenizer's pad id, else its EOS, else 0.
        **pack_options: As for `pack`, but for `output`: pass such a file as `plan`.
    """

    def __init__(
        self,
        documents: TokenStore | StrPath,
        seq_len: int,
        *,
        plan: PackPlan | StrPath | None = None,
        format: str = "hf",
        separate_documents: bool = True,
        pad_id: int | None = None,
        **pack_options: Any,
    ) -> None:
        self.documents = _opening.open(documents) if isinstance(documents, str | os.PathLike) else documents
        if not isinstance(self.documents, TokenStore):
            raise TypeError("documents must be a TokenStore. For ids in memory, use TokenStore.from_tokens")
        self.seq_len = integer("seq_len", seq_len, least=1)
        self.format = choice("format", format, FORMATS)
        self.separate_documents = bool(separate_documents)
        known = [given for given in (pad_id, self.documents.pad_id, self.documents.eos_id, 0) if given is not None]
        self.pad_id = integer("pad_id", known[0])
        self._pack_options: dict[str, Any] | None = None
        if plan is None:
            self._pack_options = {"strategy": "best-fit" if separate_documents else "concat", **pack_options}
            self._bind(quiet_pack(self.documents, seq_len, **self._pack_options))
            warn_of_loss(self.plan.stats, stacklevel=3)
        elif pack_options:
            raise ValueError(f"a plan is already packed, so {', '.join(pack_options)} would have no effect")
        else:
            self._bind(plan if isinstance(plan, PackPlan) else PackPlan.load(plan))

    def _bind(self, plan: PackPlan) -> None:
        if plan.seq_len != self.seq_len:
            raise MismatchError(f"the plan was made for seq_len {plan.seq_len}, not {self.seq_len}. Pack again")
        if self._pack_options is None:
            plan._native.check(self.documents._native)
        self.plan = plan
        options = {"pad_id": self.pad_id, "separate_documents": self.separate_documents}
        self._native = _native.Rows(self.documents._native, plan._native, json.dumps(options))

    def __getstate__(self) -> dict[str, Any]:
        """A plan that can be made again is left out, so that a dataset pickles as a few KB."""
        plan = self.plan if self._pack_options is None else self.plan.fingerprint
        return {**vars(self), "plan": plan, "_native": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._pack_options is None:
            self._bind(state["plan"])
            return
        self._bind(quiet_pack(self.documents, self.seq_len, **self._pack_options))
        if self.plan.fingerprint != state["plan"]:
            raise MismatchError("the documents' boundaries have changed since this dataset was made. Make it again")

    def __len__(self) -> int:
        return self.plan.stats.packs

    def __getitem__(self, index: int) -> Item:
        row = np.empty((3, self.seq_len), np.int64)
        self._native.fill(position(index, self.plan.stats.packs, "row"), row)
        return FORMATS[self.format](row[0], row[1], row[2])

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return (
            f"<PackedDataset {len(self):,} rows of {self.seq_len:,}, format {self.format!r}, from {self.documents!r}>"
        )

    def to_hf(self, path: StrPath | None = None) -> Any:
        """The rows as a `datasets.Dataset` for TRL: `input_ids`, `labels` and `seq_lengths`, without the padding.

        It is held in memory or, with `path`, written to that Arrow file and mapped.
        """
        from ._arrow import to_datasets

        return to_datasets(self, path)

    def rows(self, indices: Any) -> Item:
        """The rows at `indices`, built in one call, as arrays with a row along the first axis."""
        return FORMATS[self.format](*self._hf_rows(int64("indices", indices)))

    def _hf_rows(self, packs: Int64Array) -> Int64Array:
        rows: Int64Array = np.empty((3, len(packs), self.seq_len), np.int64)
        self._native.fill_many(np.where(packs < 0, packs + len(self), packs), rows)
        return rows


def pack_tokens(
    sequences: Any,
    seq_len: int,
    *,
    offsets: Any = None,
    loss_masks: Any = None,
    eos_id: int | None = None,
    **options: Any,
) -> Item:
    """Packs ids in memory into `input_ids`, `labels` and `position_ids`, each of `[packs, seq_len]`.

    It takes the arguments of `TokenStore.from_tokens` and the options of `PackedDataset`.
    """
    store = TokenStore.from_tokens(sequences, offsets=offsets, loss_masks=loss_masks, eos_id=eos_id)
    dataset = PackedDataset(store, seq_len, **options)
    return dataset.rows(np.arange(len(dataset)))
