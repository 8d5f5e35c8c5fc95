"""Packed training rows."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import _native
from .._store import opening
from .._store.in_memory import documents_in_memory
from .._store.pairs import bad_answers
from .._store.splitting import STATES_OF_OTHER_SPLITS
from .._store.store import TokenStore
from .._util.arguments import normalize_index
from .._util.arrays import Int64Array, int64
from .._util.counts import row_length
from .._util.definitions import resolve_options, select_options
from .._util.frameworks import Rows, guard_trainer, warn_if_accelerate_repeats_rows
from .._util.keywords import checked_kwargs
from .._util.progress import progress_bar
from .._util.text import counted
from ..errors import ArgumentError, ArgumentTypeError, MismatchError
from ..options import DatasetOptions, PackOptions, RowFormat, RowOptions, StrPath
from .deferred_mask import with_deferred_mask
from .formats import FORMATTERS, Item, formatted
from .identity import shared_within_records
from .packing import check_rows_of_groups, load_for, packing_for_rows, padding_id, quiet_pack
from .plan import PackPlan
from .segments import Segments
from .stats import warn_of_loss

if TYPE_CHECKING:
    from typing_extensions import Unpack


class PackedDataset:
    """A map-style dataset of rows of `seq_len` tokens.

    In the `hf` format a row has `input_ids`, `labels` and `position_ids`. Labels are not shifted, and are -100 on each
    piece's first token, on untrained tokens and on padding. Positions restart at each piece.

    A pair lies in one row, with the chosen side first. Under `share_prefix`, positions count along each document's
    path, and a row also has an additive `attention_mask` of `[1, seq_len, seq_len]`, which is built when it is read.

    >>> store = tokpack.TokenStore.from_tokens([[5, 6, 7], [8, 9]])
    >>> row = tokpack.PackedDataset(store, 6)[0]
    >>> row["input_ids"].tolist(), row["labels"].tolist(), row["position_ids"].tolist()
    ([5, 6, 7, 8, 9, 0], [-100, 6, 7, -100, 9, -100], [0, 1, 2, 0, 1, 0])
    """

    @checked_kwargs(DatasetOptions)
    def __init__(
        self,
        documents: TokenStore | StrPath,
        seq_len: int,
        *,
        plan: PackPlan | StrPath | None = None,
        **options: "Unpack[DatasetOptions]",
    ) -> None:
        """Packs the documents, unless it is given a plan.

        Args:
            documents: A store or view, or the path of a store.
            seq_len: The length of every row.
            plan: A plan for these documents, or its path. It takes the place of the options of `pack`.

        Raises:
            PlanError: As for `pack`.
            MismatchError: `plan` was made for other documents or another `seq_len`.
        """
        self.documents = opening.open(documents) if isinstance(documents, str | os.PathLike) else documents
        if not isinstance(self.documents, TokenStore):
            raise ArgumentTypeError("documents must be a TokenStore. For ids in memory, use TokenStore.from_tokens")
        self.seq_len = row_length(seq_len)
        row_options = resolve_options(RowOptions, options)
        self.format: RowFormat = row_options["format"]
        self.separate_documents: bool = row_options["separate_documents"]
        self.pad_id = padding_id(self.documents, row_options["pad_id"])

        check_rows_of_groups(self.documents.has_pairs, options.get("share_prefix", False), row_options)

        self._pack_options: dict[str, Any] | None = None
        if plan is None:
            self._pack_options = packing_for_rows(options, self.documents.has_loss_masks)
            self._bind(quiet_pack(self.documents, seq_len, self._pack_options))
            warn_of_loss(self.plan.stats, self.plan.options["overflow"])
        elif unused := select_options(PackOptions, options):
            raise ArgumentError(f"a plan is already packed, so {', '.join(unused)} would have no effect")
        else:
            self._bind(plan if isinstance(plan, PackPlan) else load_for(self.documents, plan))
            check_rows_of_groups(self.documents.has_pairs, self.share_prefix, row_options)

    def _bind(self, plan: PackPlan) -> None:
        if plan.seq_len != self.seq_len:
            raise MismatchError(
                f"the plan was made for seq_len {plan.seq_len}, not {self.seq_len}. Pack again",
                path=plan._path,
                reason="other_options",
            )
        if self._pack_options is None:
            try:
                plan._native.check(self.documents._native)
            except MismatchError as error:
                hint = f" or, {STATES_OF_OTHER_SPLITS}" if self.documents._splits else ""
                raise MismatchError(f"{error}{hint}", path=plan._path, reason=error.reason) from None
        self.plan = plan
        self.share_prefix: bool = "share_prefix" in plan.options
        options = {"pad_id": self.pad_id, "separate_documents": self.separate_documents}
        self._native = _native.RowBuilder(self.documents._native, plan._native, options)

    def _for_a_state_with(self, packing: Mapping[str, Any]) -> "PackedDataset":
        """Returns these documents packed as a state has them, if that differs only in what an earlier release did.

        That packed a view all at once, where no `window` was asked for, and shared prefixes only within records.
        """
        if self._pack_options is None:
            return self
        changes: dict[str, Any] = {}
        if self.plan.options["window"] and not self._pack_options.get("window") and not packing.get("window"):
            changes["window"] = None
        if shared_within_records(packing, self.plan.options):
            changes["across_records"] = False
        if not changes:
            return self
        twin = object.__new__(PackedDataset)
        vars(twin).update(vars(self), _pack_options=None)
        twin._bind(quiet_pack(self.documents, self.seq_len, self._pack_options, changes))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out a plan that can be made again, so that a dataset pickles as a few KB."""
        plan = self.plan if self._pack_options is None else self.plan.fingerprint
        return {**vars(self), "plan": plan, "_native": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._pack_options is None:
            self._bind(state["plan"])
            return
        self._bind(quiet_pack(self.documents, self.seq_len, self._pack_options))
        if self.plan.fingerprint != state["plan"]:
            raise MismatchError(
                "the documents' boundaries have changed since this dataset was made. Make it again",
                path=self.documents.path,
                reason="changed",
            )

    @property
    def _has_boundaries(self) -> bool:
        """Whether a row may hold documents that must not see each other."""
        return self.separate_documents and self.plan.options["max_documents"] != 1

    @functools.cached_property
    def _bad_answers(self) -> str | None:
        return bad_answers(self.documents._native)

    def _describe_rows(self) -> Rows:
        return Rows(self.format, self.seq_len, self._has_boundaries, self._bad_answers)

    def __len__(self) -> int:
        warn_if_accelerate_repeats_rows(self.plan.stats.packs, is_stream=False)
        guard_trainer(self, self._describe_rows)
        return self.plan.stats.packs

    def __getitem__(self, index: int) -> Item:
        # A subset of these rows has its own length, so a trainer may never ask for this one.
        guard_trainer(self, self._describe_rows)
        pack = normalize_index(index, self.plan.stats.packs, "row", _advice_for_index)
        if self.format not in FORMATTERS or self.share_prefix:
            item = {name: values[0] for name, values in self._rows(np.array([pack], np.int64)).items()}
            return with_deferred_mask(item) if self.share_prefix else item
        # A plain row takes only a few microseconds, so each further Python call would show.
        row = np.empty((3, self.seq_len), np.int64)
        self._native.fill(pack, row)
        return FORMATTERS[self.format](row[0], row[1], row[2])

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        rows = f"{counted(len(self.plan), 'row')} of {self.seq_len:,}, {self.plan.stats.efficiency:.2%} full"
        return f"<PackedDataset {rows}, format {self.format!r}, from {self.documents!r}>"

    @checked_kwargs()
    def to_hf(self, path: StrPath | None = None) -> Any:
        """Returns the rows as a `datasets.Dataset` for TRL: `input_ids`, `labels` and `seq_lengths`, with no padding.

        It is held in memory or, with `path`, written to that Arrow file and mapped.
        Raises `FileError` if `path` cannot be written, and `ValueError` for preference data or a shared prefix.
        """
        from .._export.datasets import of_rows

        with progress_bar("converting"):
            return of_rows(self, path)

    def rows(self, indices: Any) -> Item:
        """Returns the rows at `indices`, built in one call, as arrays with a row along the first axis.

        Raises `ValueError` if an index is out of range.
        """
        packs = int64("indices", indices)
        item = self._rows(np.where(packs < 0, packs + len(self), packs))
        return with_deferred_mask(item) if self.share_prefix else item

    def _rows(self, packs: Int64Array) -> Item:
        rows: Int64Array = np.empty((3, len(packs), self.seq_len), np.int64)
        self._native.fill_many(packs, rows)
        return model_fields(self.format, rows, lambda: self._native.segments(packs))


def _advice_for_index(index: Any) -> str:
    if isinstance(index, str):
        return f"For that field of one row, write dataset[0][{index!r}]"
    return "For several rows, call dataset.rows(indices). To filter or split, take a view of the store and pack that"


def model_fields(format: RowFormat, rows: Int64Array, segments: Callable[[], Int64Array]) -> Item:
    """Returns ids, labels and positions in a format. `segments` gives the core's table, if the format needs that."""
    return formatted(format, rows, lambda: Segments.from_table(segments()).ids(*rows.shape[1:]) >= 0)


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
    plan: PackPlan | StrPath | None = None,
    **options: "Unpack[DatasetOptions]",
) -> Item:
    """Packs ids in memory, and returns `input_ids`, `labels` and `position_ids`, each of `[packs, seq_len]`.

    It takes the arguments of `TokenStore.from_tokens` and of `PackedDataset`, and raises what they do.

    >>> tokpack.pack_tokens([[5, 6, 7], [8, 9]], 6, pad_id=1)["input_ids"].tolist()
    [[5, 6, 7, 8, 9, 1]]
    """
    store = TokenStore(documents_in_memory(sequences, offsets, loss_masks, eos_id, groups, pairs, borrow=True), None)
    dataset = PackedDataset(store, seq_len, plan=plan, **options)
    return dataset.rows(np.arange(len(dataset)))
