"""Feeds a trainer: order, blend, ranks and resume."""

import itertools
import logging
import os
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from .. import _native
from .._pack.dataset import PackedDataset
from .._pack.formats import FLAT_FORMATS
from .._pack.trees import check_dense_size
from .._store.columns import rows_of
from .._store.joining import joined
from .._util.arguments import boolean, choice, integer, random_seed, require
from .._util.frameworks import accelerate_deals_out_to, is_read_by_lightning, refuse_second_split, torch_worker
from .._util.keywords import takes
from .._util.notices import warn
from .._util.ranks import data_parallel
from .._util.stateful import Stateful
from ..errors import ArgumentError, ArgumentIndexError, ArgumentTypeError
from ..options import MAX_LENGTH, ReturnTensors, TreeMask
from ..results import LoaderState, TracedPiece
from .batch import Batch
from .in_order import RowsInOrder
from .rows import BatchRows, BatchStyle
from .schedule import UNNAMED, Schedule, whole_weights
from .step import Step

# The end of a run that has none.
ENDLESS = 2**63
MAX_STEP = 2**48


class Loader:
    """Gives one rank its batches. A batch depends only on the data, the seed and its position in the run.

    >>> store = tokpack.TokenStore.from_tokens([[5, 6, 7, 8]] * 8)
    >>> loader = tokpack.Loader(tokpack.PackedDataset(store, 4), global_batch_size=4, dp_rank=0, dp_world_size=2)
    >>> [(batch.step, batch["input_ids"].shape, batch.global_targets) for batch in loader]
    [(0, (2, 4), 12), (1, (2, 4), 12)]

    Args:
        data: A `PackedDataset`, or a dict of named ones.
        global_batch_size: The rows of one step, on all ranks together.
        weights: Each source's share of the rows. By default, its share of the data.
        dp_rank: With `dp_world_size`, this rank's slice of each step. Both are required where several processes run.
        seed: Decides the order of the rows in each epoch.
        shuffle: False keeps each source in its own order.
        epochs: An epoch has as many rows as the sources together, and they run on without a break. None never ends.
        drop_last: False keeps the run's last, short step, and fills it with rows that have nothing to train.
        padding_free: Join the rows into one of `[1, tokens]`, without their padding.
        seq_idx: Add `seq_idx`, from which models with convolutions or recurrent layers take the boundaries.
        mask: Under `share_prefix`: `"dense"` for additive floats of up to 1 GiB, or `"flex"` for a `BlockMask`.
        return_tensors: `"np"` for NumPy's arrays, or `"pt"` for PyTorch's tensors.
        prefetch: How many batches threads build ahead.

    Attributes:
        repeats: How many times each source is gone through, for one epoch. For the run, multiply by `epochs`.

    Raises:
        ValueError: The ranks do not divide the batch, the datasets differ in their form, or there are too few rows.
        MismatchError: The datasets differ in their tokenizer.
    """

    @takes()
    def __init__(
        self,
        data: PackedDataset | Mapping[str, PackedDataset],
        *,
        global_batch_size: int,
        weights: Mapping[str, float] | None = None,
        dp_rank: int | None = None,
        dp_world_size: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        epochs: int | None = 1,
        drop_last: bool = True,
        padding_free: bool = False,
        seq_idx: bool = False,
        mask: TreeMask = "dense",
        return_tensors: ReturnTensors = "np",
        prefetch: int = 2,
    ) -> None:
        self.datasets = _sources(data)
        self.dp_rank, self.dp_world_size = data_parallel(dp_rank, dp_world_size)
        self.global_batch_size = integer("global_batch_size", global_batch_size, minimum=1)
        self._rank_rows = _slice_size(self.global_batch_size, self.dp_world_size)
        self._prefetch = integer("prefetch", prefetch)
        self._drop_last = boolean("drop_last", drop_last)
        self._generation = 0
        self._restarts = False

        first = next(iter(self.datasets.values()))
        self._seq_len = first.seq_len
        if self._rank_rows * first.seq_len > MAX_LENGTH:
            raise ArgumentError("one rank's batch must have fewer than 2^31 tokens. Lower global_batch_size")
        self._style = _batch_style(first, padding_free, seq_idx, mask, return_tensors)

        sizes = {name: len(dataset) for name, dataset in self.datasets.items()}
        shares = _shares(weights, sizes)
        order_seed = random_seed(seed) if boolean("shuffle", shuffle) else None
        self._schedule = Schedule(self.datasets, shares, self.global_batch_size, order_seed)

        epoch_rows = sum(sizes.values())
        self._epoch_rows = epoch_rows
        self._is_endless = epochs is None
        self._end_row = ENDLESS if epochs is None else integer("epochs", epochs, minimum=1) * epoch_rows
        if self._drop_last and self._end_row < self.global_batch_size:
            raise ArgumentError(
                f"the run has {self._end_row} rows, too few for one batch. "
                "Lower global_batch_size, or pass drop_last=False"
            )

        all_shares = sum(shares.values())
        self.repeats = {name: shares[name] * epoch_rows / (all_shares * sizes[name]) for name in sizes}
        repeated = [f"{name!r} {times:.2f} times" for name, times in self.repeats.items() if times > 1.005]
        if repeated and self.dp_rank == 0:
            logging.getLogger("tokpack").warning("each epoch of the blend goes through %s", ", ".join(repeated))

    @classmethod
    @takes()
    def for_evaluation(
        cls,
        data: PackedDataset | Mapping[str, PackedDataset],
        *,
        global_batch_size: int,
        dp_rank: int | None = None,
        dp_world_size: int | None = None,
        padding_free: bool = False,
        seq_idx: bool = False,
        mask: TreeMask = "dense",
        return_tensors: ReturnTensors = "np",
        prefetch: int = 2,
    ) -> "Loader":
        """Returns a loader that gives every row once, in order, and starts again each time it is iterated.

        All ranks get the same number of batches, so the last is filled with rows that have nothing to train.
        The arguments and errors are those of `Loader`.
        """
        loader = cls(
            data,
            global_batch_size=global_batch_size,
            dp_rank=dp_rank,
            dp_world_size=dp_world_size,
            shuffle=False,
            drop_last=False,
            padding_free=padding_free,
            seq_idx=seq_idx,
            mask=mask,
            return_tensors=return_tensors,
            prefetch=prefetch,
        )
        loader._restarts = True
        return loader

    @property
    def step(self) -> int:
        """The number of the next batch, which is how many have been consumed."""
        return self._schedule.step

    def _take_ranks(self, dp_rank: int, dp_world_size: int) -> None:
        """Becomes that rank's loader of the same run."""
        self._rank_rows = _slice_size(self.global_batch_size, dp_world_size)
        self.dp_rank = dp_rank
        self.dp_world_size = dp_world_size
        self._generation += 1

    def __len__(self) -> int:
        """Returns the steps of the whole run, those already taken included. It is the same on every rank."""
        if self._is_endless:
            raise TypeError("a loader with epochs=None has no length")
        rows_left = max(self._end_row - self._schedule.row, 0)
        full_steps, rest = divmod(rows_left, self.global_batch_size)
        short_steps = 1 if rest and not self._drop_last else 0
        return self.step + full_steps + short_steps

    def __iter__(self) -> Iterator[Batch]:
        """Yields batches, from the first that has not been consumed."""
        if self._style.tree_mask == "dense":
            check_dense_size(self._rank_rows, self._seq_len)
        batches = self._without_tree_masks()
        return (batch._with_tree_mask() for batch in batches) if self._style.tree_mask else batches

    def _without_tree_masks(self) -> Iterator[Batch]:
        """Yields batches, for a trainer that needs masks only for its micro-batches."""
        self._check_the_reader()
        if self._restarts:
            self.seek(0)
        if not self._is_endless and self.step == len(self):
            warn(
                "this loader has run its epochs and has no batch left. Raise `epochs`, or call seek(0). "
                "For validation, use Loader.for_evaluation"
            )
        self._generation += 1
        return self._batches(self._generation)

    def __getitem__(self, index: int) -> NoReturn:
        """Raises `TypeError`, with advice for those who take a loader for a dataset."""
        raise ArgumentTypeError(
            "a Loader gives whole batches for one rank, so iterate it with no DataLoader around it. With transformers, "
            "pass it to tokpack.hf.Trainer. For single rows by their index, use loader.as_dataset()"
        )

    def _check_the_reader(self) -> None:
        """Speaks up if what iterates this loader would lose or repeat its batches."""
        cure = "Iterate the Loader itself, with no DataLoader around it, or use tokpack.hf.Trainer"
        refuse_second_split(self.dp_world_size, cure)
        if accelerate_deals_out_to():
            warn(f"Accelerate cuts every tensor of these batches to the batch size, which breaks cu_seq_lens. {cure}")
        _, workers = torch_worker() or (0, 1)
        if workers > 1:
            warn(
                f"each of this DataLoader's {workers} workers has its own copy of the Loader, so every batch comes "
                f"{workers} times unless your dataset shares them out. A Loader needs no workers: pass num_workers=0"
            )
        if self._is_endless and is_read_by_lightning():
            warn(
                "Lightning reads one batch ahead of a loader with epochs=None, so a resumed run would skip that batch. "
                "Pass the loader through tokpack.lightning.DataModule"
            )

    def _batches(self, generation: int) -> Iterator[Batch]:
        """Yields the rest of the run, and moves the schedule past each batch as it is handed over."""
        process = None
        while True:
            if generation != self._generation:
                raise RuntimeError("the loader was moved, or iterated anew, while this iterator was in use")
            # Threads do not survive a fork, so a child process starts its own.
            if process != os.getpid():
                process = os.getpid()
                built = self._build_ahead()
            step = next(built, None)
            if step is None:
                return
            batch, row_count = step
            self._schedule.advance(row_count)
            yield batch

    def _build_ahead(self) -> Iterator[tuple[Batch, int]]:
        """Yields each remaining batch with its step's rows on all ranks, while threads build the next ones."""
        blend, names, blend_start = self._schedule.blend_at(self._schedule.row)
        batches = _native.Batches(blend, [self.datasets[name]._native for name in names])
        stores = {name: self.datasets[name].documents._native for name in names}
        prefetcher = _native.Prefetcher(batches, self._rank_rows)
        rows_of_lower_ranks = self.dp_rank * self._rank_rows
        upcoming = self._remaining_steps()
        requested: deque[tuple[Step, int]] = deque()
        while True:
            # Keep `prefetch` steps requested beyond the one that is taken next.
            for first_row, row_count in itertools.islice(upcoming, self._prefetch + 1 - len(requested)):
                in_blend = range(first_row - blend_start, first_row - blend_start + row_count)
                # A short last step may leave this rank fewer rows, or none.
                own = in_blend[rows_of_lower_ranks : rows_of_lower_ranks + self._rank_rows]
                prefetcher.ask(own.start, len(own))
                requested.append((Step(batches, stores, in_blend, own), row_count))
            if not requested:
                return

            accounts, row_count = requested.popleft()
            flat, bounds, ends = prefetcher.take()
            rows = BatchRows(flat.reshape(3, self._rank_rows, self._seq_len), bounds, ends)
            yield Batch._of(rows, self._style, self.step, accounts), row_count

    def _remaining_steps(self) -> Iterator[tuple[int, int]]:
        """Yields each step's first row in the run, and its number of rows."""
        size = self.global_batch_size
        for first_row in range(self._schedule.row, self._end_row, size):
            row_count = min(size, self._end_row - first_row)
            if row_count == size or not self._drop_last:
                yield first_row, row_count

    def state_dict(self) -> LoaderState:
        """Returns where the run stands, as small JSON that is the same on every rank.

        It counts the batches consumed, not those built ahead.
        """
        return self._schedule.state()

    def _state_at(self, step: int) -> LoaderState:
        """Returns the state from just before an earlier step, for a trainer that has not finished with it."""
        schedule = self._schedule.frozen()
        if step < self.step:
            schedule.seek(step, schedule.rows_of(step)[0])
        return schedule.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues that run, under any world size, batch size, weights, epochs and added sources.

        Raises `MismatchError` if the state is damaged, or is from other data, packing or order.
        """
        self._schedule = self._schedule.restored(state)
        self._generation += 1

    def stateful(self) -> Stateful:
        """Returns the object to give to `torch.distributed.checkpoint`, which would cut the state itself short."""
        return Stateful(self.state_dict, self.load_state_dict, key="state")

    def as_dataset(self) -> RowsInOrder:
        """Returns a map-style dataset whose item `i` is row `i` of the run, on all ranks together.

        It is for trainers that keep their own count of the rows consumed, such as Megatron. It has the run's rows,
        with none to fill a last step, or 2^62 with `epochs=None`. It does not follow a later `load_state_dict`.
        """
        rows_left = max(self._end_row - self._schedule.row, 0)
        dropped = rows_left % self.global_batch_size if self._drop_last else 0
        row_count = ENDLESS // 2 if self._is_endless else self._schedule.row + rows_left - dropped
        return RowsInOrder(self.datasets, self._schedule.frozen(), row_count)

    def seek(self, step: int) -> None:
        """Makes `step` the next batch, at once. Raises `ValueError` if it is beyond the run's end.

        From there on the run has this loader's weights and batch size. So a step from before a change of those gives
        other rows than it did, and `trace` then names the new ones.
        """
        step = integer("step", step, maximum=MAX_STEP if self._is_endless else len(self))
        if step != self.step:
            first_row, _ = self._schedule.rows_of(step)
            self._schedule.seek(step, min(first_row, self._end_row))
        self._generation += 1

    @takes()
    def trace(self, step: int, dp_rank: int | None = None, dp_world_size: int | None = None) -> list[TracedPiece]:
        """Returns the pieces in a rank's batch of any step, past or to come. The ranks default to this loader's.

        Each has its `row` in the batch, its `source` and `pack`, its `document`, `start` and `end`, its `origin` and
        any `columns`. Raises `IndexError` if the run has no such step.
        """
        rank, world = data_parallel(self.dp_rank if dp_rank is None else dp_rank, dp_world_size or self.dp_world_size)
        step = integer("step", step)
        if not self._is_endless and step >= len(self):
            raise ArgumentIndexError(f"there is no step {step} among {len(self)}")
        step_start, size = self._schedule.rows_of(step)
        blend, names, blend_start = self._schedule.blend_at(step_start)

        # A short last step ends where the next begins, or else with the run.
        next_start, _ = self._schedule.rows_of(step + 1)
        step_end = min(next_start, self._schedule.row if step < self.step else self._end_row)
        rank_rows = _slice_size(size, world)
        first_row = step_start + rank * rank_rows
        row_count = max(min(rank_rows, step_end - first_row), 0)

        pieces = []
        for row, (source, pack) in enumerate(blend.rows(first_row - blend_start, row_count)):
            dataset = self.datasets[names[source]]
            in_row = dataset.plan[pack]
            kept = rows_of(dataset.documents._native, [document for document, _, _ in in_row])
            for (document, start, end), columns in zip(in_row, kept, strict=True):
                piece = TracedPiece(
                    row=row,
                    source=names[source] or None,
                    pack=pack,
                    document=document,
                    start=start,
                    end=end,
                    origin=dataset.documents.origin(document),
                )
                if columns:
                    piece["columns"] = columns
                pieces.append(piece)
        return pieces


def _batch_style(
    dataset: PackedDataset, padding_free: bool, seq_idx: bool, mask: TreeMask, return_tensors: ReturnTensors
) -> BatchStyle:
    """Returns the form of the batches. Raises `ValueError` if the dataset's rows cannot take it."""
    if boolean("padding_free", padding_free) and dataset.format not in FLAT_FORMATS:
        raise ArgumentError(f"the format {dataset.format!r} has rows of one length, so it cannot be padding_free")
    if boolean("seq_idx", seq_idx) and dataset.format not in FLAT_FORMATS:
        raise ArgumentError(f"seq_idx is for the formats hf and shifted, not {dataset.format!r}")
    if choice("mask", mask, TreeMask) == "flex" and not dataset.share_prefix:
        raise ArgumentError('mask="flex" is for rows that are packed with share_prefix=True. Others need no mask')
    if dataset.share_prefix and (padding_free or seq_idx):
        raise ArgumentError("padding_free and seq_idx are for kernels that take no mask, and share_prefix needs one")
    if dataset.share_prefix and mask == "dense":
        check_dense_size(1, dataset.seq_len)
    if choice("return_tensors", return_tensors, ReturnTensors) == "pt" or mask == "flex":
        require("torch", "torch")
    return BatchStyle(dataset.format, padding_free, seq_idx, return_tensors, mask if dataset.share_prefix else None)


def _shares(weights: Mapping[str, float] | None, sizes: dict[str, int]) -> dict[str, int]:
    """Returns each source's weight as an integer. Without `weights`, they follow from the sources' sizes."""
    if weights is None:
        return whole_weights(sizes)
    if not isinstance(weights, Mapping) or set(weights) != set(sizes):
        raise ArgumentError(f"weights must be a dict with a weight for each of the named datasets, not {weights!r}")
    return whole_weights({name: weights[name] for name in sizes})


def _slice_size(batch_size: int, world_size: int) -> int:
    if batch_size % world_size:
        raise ArgumentError(f"dp_world_size {world_size} must divide global_batch_size {batch_size}")
    return batch_size // world_size


def _sources(data: PackedDataset | Mapping[str, PackedDataset]) -> dict[str, PackedDataset]:
    """Returns the datasets by name, in the order of their names, if they can be blended."""
    datasets = dict(data) if isinstance(data, Mapping) else {UNNAMED: data}
    are_named_datasets = (isinstance(name, str) and isinstance(each, PackedDataset) for name, each in datasets.items())
    if not datasets or not all(are_named_datasets):
        raise ArgumentTypeError("data must be a PackedDataset, or a dict of them by name")
    forms = {(dataset.seq_len, dataset.format) for dataset in datasets.values()}
    if len(forms) > 1:
        raise ArgumentError(f"the datasets of a blend must have one seq_len and format, not {sorted(forms)}")
    if len({dataset.share_prefix for dataset in datasets.values()}) > 1:
        raise ArgumentError("either all datasets of a blend have share_prefix, or none has")
    # Refuses stores of different tokenizers, and preference data beside other data.
    joined([dataset.documents.select([]) for dataset in datasets.values()], list(datasets))
    if empty := [name for name, dataset in datasets.items() if not len(dataset)]:
        raise ArgumentError(f"the dataset {empty[0]!r} has no rows")
    return dict(sorted(datasets.items()))
