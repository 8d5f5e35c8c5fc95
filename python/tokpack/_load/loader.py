"""Feeds a trainer: order, blend, ranks and resume."""

import functools
import itertools
import os
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn, cast, overload

from .. import _native
from .._pack.dataset import PackedDataset
from .._pack.formats import FLAT_FORMATS
from .._pack.trees import check_dense_size
from .._run.run import Run
from .._util.arguments import boolean, choice, integer, require
from .._util.frameworks import accelerate_deals_out_to, is_read_ahead_by_lightning, refuse_second_split, torch_worker
from .._util.keywords import takes
from .._util.notices import warn
from .._util.ranks import data_parallel, require_lone_process
from .._util.resuming import Resuming
from .._util.stateful import Stateful
from ..errors import ArgumentError, ArgumentIndexError, ArgumentTypeError, MismatchError
from ..options import MAX_LENGTH, Auto, ReturnTensors, TreeMask
from ..results import LoaderState, RunState, TracedPiece
from . import blending
from .batch import Batch
from .in_order import RowsInOrder
from .read_ahead import steps_ahead
from .rows import BatchRows, BatchStyle
from .run_schedule import RunSchedule
from .schedule import Schedule, StepShape
from .step import Step
from .tracing import traced_pieces

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    State = TypeVar("State", default=Any)
else:
    from typing import TypeVar

    State = TypeVar("State")

MAX_STEP = 2**48
MAX_SKIP = 2**30
# The arguments that a `Run` has its own say in, each with the value that it has when left out.
OF_DATASETS_ALONE = {
    "global_batch_size": None,
    "weights": None,
    "seed": 0,
    "shuffle": True,
    "epochs": 1,
    "drop_last": False,
}


class Loader(Generic[State]):
    """Gives one rank its batches. A batch depends only on the data, the seed and its position in the run.

    >>> store = tokpack.TokenStore.from_tokens([[5, 6, 7, 8]] * 8)
    >>> loader = tokpack.Loader(tokpack.PackedDataset(store, 4), global_batch_size=4, dp_rank=0, dp_world_size=2)
    >>> [(batch.step, batch["input_ids"].shape, batch.global_targets) for batch in loader]
    [(0, (2, 4), 12), (1, (2, 4), 12)]

    Args:
        data: A `PackedDataset`, a dict of named ones, or a `Run`. A run has its own batch sizes, weights, seed and end.
        global_batch_size: The rows of one step, on all ranks together.
        weights: Each source's share of the rows. By default, its share of the data.
        dp_rank: With `dp_world_size`, this rank's slice of each step. Both are required where several processes run.
        seed: Decides the order of the rows in each epoch. By default it is a loaded state's, or the trainer's, or 0.
        shuffle: False keeps each source in its own order.
        epochs: An epoch has as many rows as the sources together, and they run on without a break. None never ends.
            By default there are as many as `hf.Trainer` or Lightning is set to, and otherwise one.
        drop_last: True leaves out the run's last step if it is short. By default, rows with nothing to train fill it.
        padding_free: Join the rows into one of `[1, tokens]`, without their padding.
        seq_idx: Add `seq_idx`, from which models with convolutions or recurrent layers take the boundaries.
            By default, batches in the `hf` format have it if a row may hold several documents.
        mask: Under `share_prefix`: `"dense"` for additive floats of up to 1 GiB, or `"flex"` for a `BlockMask`.
        return_tensors: `"np"` for NumPy's arrays, or `"pt"` for PyTorch's tensors.
        prefetch: How many batches threads build ahead. From a bucket, any but 0 reads about a million tokens ahead.

    Attributes:
        repeats: How many times each source is gone through, for one epoch. For the run, multiply by `epochs`. Of a
            `Run` it is for all stages, going by token totals.
        datasets: The datasets by name, or none if it has a `Run`.
        run: Its `Run`, or None.

    Raises:
        ValueError: The ranks do not divide the batch, the datasets differ in their form, or there are too few rows.
        MismatchError: The datasets differ in their tokenizer.
    """

    @overload
    def __init__(
        self: "Loader[RunState]",
        data: Run,
        *,
        dp_rank: int | None = None,
        dp_world_size: int | None = None,
        padding_free: bool = False,
        seq_idx: bool | None = None,
        mask: TreeMask = "dense",
        return_tensors: ReturnTensors = "np",
        prefetch: int = 2,
    ) -> None: ...

    @overload
    def __init__(
        self: "Loader[LoaderState]",
        data: PackedDataset | Mapping[str, PackedDataset],
        *,
        global_batch_size: int,
        weights: Mapping[str, float] | None = None,
        dp_rank: int | None = None,
        dp_world_size: int | None = None,
        seed: int | Auto = "auto",
        shuffle: bool = True,
        epochs: int | Auto | None = "auto",
        drop_last: bool = False,
        padding_free: bool = False,
        seq_idx: bool | None = None,
        mask: TreeMask = "dense",
        return_tensors: ReturnTensors = "np",
        prefetch: int = 2,
    ) -> None: ...

    @takes()
    def __init__(
        self,
        data: PackedDataset | Mapping[str, PackedDataset] | Run,
        *,
        global_batch_size: int | None = None,
        weights: Mapping[str, float] | None = None,
        dp_rank: int | None = None,
        dp_world_size: int | None = None,
        seed: int | Auto = "auto",
        shuffle: bool = True,
        epochs: int | Auto | None = "auto",
        drop_last: bool = False,
        padding_free: bool = False,
        seq_idx: bool | None = None,
        mask: TreeMask = "dense",
        return_tensors: ReturnTensors = "np",
        prefetch: int = 2,
    ) -> None:
        self.run = data if isinstance(data, Run) else None
        self.datasets = {} if isinstance(data, Run) else blending.named(data)
        ranks = data_parallel(dp_rank, dp_world_size)
        self._prefetch = integer("prefetch", prefetch)
        self._generation = 0
        self._skips = 0
        # Whether `skip` was called since the last batch, seek or load.
        self._has_just_skipped = False
        self._restarts = False
        # Whether it was iterated to its end since the last seek or load.
        self._is_used_up = False

        given = global_batch_size, weights, seed, shuffle, epochs, drop_last
        order: dict[str, Any] = dict(zip(OF_DATASETS_ALONE, given, strict=True))
        self._schedule: Schedule
        if self.run is None:
            self._schedule = blending.schedule(self.datasets, **order, logs_repeats=ranks[0] == 0)
        elif unused := [name for name, default in OF_DATASETS_ALONE.items() if order[name] not in (default, "auto")]:
            raise ArgumentError(f"a Run and its stages decide {', '.join(unused)}, so a Loader of one takes none")
        else:
            self._schedule = RunSchedule(self.run, self._prefetch)
        self.repeats = self._schedule.repeats
        self._take_ranks(*ranks)
        self._has_ranks = dp_rank is not None
        self._style = _batch_style(self._schedule, padding_free, seq_idx, mask, return_tensors)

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
        seq_idx: bool | None = None,
        mask: TreeMask = "dense",
        return_tensors: ReturnTensors = "np",
        prefetch: int = 2,
    ) -> "Loader[LoaderState]":
        """Returns a loader that gives every row once, in order, and starts again each time it is iterated.

        All ranks get the same number of batches, so the last is filled with rows that have nothing to train.
        The arguments and errors are those of `Loader`.
        """
        if isinstance(data, Run):
            raise ArgumentTypeError("a Run has no fixed rows to evaluate on. Pass PackedDataset(store, seq_len)")
        loader: Loader = cls(
            data,
            global_batch_size=global_batch_size,
            dp_rank=dp_rank,
            dp_world_size=dp_world_size,
            shuffle=False,
            epochs=1,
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

    @property
    def global_batch_size(self) -> int:
        """The rows of the next step, on all ranks together."""
        return self._schedule.shape_at(self.step).batch_size

    @property
    def _rank_rows(self) -> int:
        return self.global_batch_size // self.dp_world_size

    @property
    def _is_endless(self) -> bool:
        return self._schedule.steps is None

    def _take_ranks(self, dp_rank: int, dp_world_size: int) -> None:
        """Becomes that rank's loader of the same run."""
        self.dp_rank = dp_rank
        self.dp_world_size = dp_world_size
        self._has_ranks = True
        self._generation += 1
        # A stage that is over may have had other ranks, so all but the last are checked only once the run goes on.
        self._check_size(self._schedule.shapes[-1])

    def _take_trainer_settings(self, epochs: int | None, seed: int) -> None:
        """Takes a trainer's epochs and seed, each unless it was given its own."""
        self._schedule.take_trainer_settings(epochs, seed)
        self._generation += 1

    @property
    def _is_at_its_end(self) -> bool:
        return self.step == self._schedule.steps

    def _check_size(self, shape: StepShape) -> None:
        if _slice_size(shape.batch_size, self.dp_world_size) * shape.seq_len > MAX_LENGTH:
            raise ArgumentError("one rank's batch must have fewer than 2^31 tokens. Lower global_batch_size")

    def _shapes_to_come(self) -> list[StepShape]:
        """Returns the sizes of the next step and of all later stages. Raises `ValueError` if the ranks do not suit."""
        later = [shape for shape in self._schedule.shapes if shape.first_step > self.step]
        shapes = [self._schedule.shape_at(self.step), *later]
        for shape in shapes:
            self._check_size(shape)
        return shapes

    def __len__(self) -> int:
        """Returns the steps of the whole run, those already taken included. It is the same on every rank."""
        if (steps := self._schedule.steps) is None:
            raise TypeError("a loader with epochs=None has no length")
        return steps

    def __iter__(self) -> Iterator[Batch]:
        """Yields batches, from the first that has not been consumed. After an error, it tries that batch again.

        Raises `ValueError` if the loader has already been iterated to its end.
        """
        if self._style.tree_mask == "dense":
            for shape in self._shapes_to_come():
                check_dense_size(shape.batch_size // self.dp_world_size, shape.seq_len)
        batches = self._without_tree_masks()
        return Resuming(lambda: (batch._with_tree_mask() for batch in batches)) if self._style.tree_mask else batches

    def _without_tree_masks(self) -> Iterator[Batch]:
        """Yields batches, for a trainer that needs masks only for its micro-batches."""
        self._check_the_reader()
        if self._restarts:
            self.seek(0)
        self._shapes_to_come()
        if self._is_at_its_end:
            self._report_the_end()
        self._generation += 1
        return Resuming(functools.partial(self._batches, self._generation))

    def _report_the_end(self) -> None:
        """Raises if the loader is iterated again after its last batch. Resuming a finished run is only warned of."""
        if self.run:
            message = "this loader has come to the end of its run and has no batch left. Add a stage, or call seek(0)"
        else:
            message = (
                "this loader has run its epochs and has no batch left. Raise `epochs` and iterate it once, or call "
                "seek(0) for the same batches again. For validation, use Loader.for_evaluation"
            )
        if self._is_used_up:
            raise ArgumentError(message)
        warn(message)

    def __getitem__(self, index: int) -> NoReturn:
        """Raises `TypeError`, with advice for those who take a loader for a dataset."""
        raise ArgumentTypeError(
            "a Loader gives whole batches for one rank, so iterate it with no DataLoader around it. With transformers, "
            "pass it to tokpack.hf.Trainer. For single rows by their index, use loader.as_dataset()"
        )

    def _check_the_reader(self) -> None:
        """Raises if Accelerate or a DataLoader's workers would spoil, drop or duplicate batches."""
        cure = "Iterate the Loader itself, with no DataLoader around it, or use tokpack.hf.Trainer"
        refuse_second_split(self.dp_world_size, cure)
        if accelerate_deals_out_to():
            raise ArgumentError(
                f"Accelerate cuts every tensor of these batches to the batch size, which breaks cu_seq_lens. {cure}"
            )
        _, workers = torch_worker() or (0, 1)
        if workers > 1:
            raise ArgumentError(
                f"each of this DataLoader's {workers} workers has its own copy of the Loader, so every batch would "
                f"come {workers} times. A Loader needs no workers: pass num_workers=0"
            )

    def _batches(self, generation: int) -> Generator[Batch, None, None]:
        """Yields the rest of the run, and moves the schedule past each batch as it is handed over."""
        # This waits for the first batch, since Lightning hides an error of `iter` behind one of its own.
        if self._is_endless and is_read_ahead_by_lightning():
            raise ArgumentError(
                "Lightning reads one batch ahead of a loader with epochs=None, so a resumed run would skip that batch. "
                "Pass the loader through tokpack.lightning.DataModule"
            )
        built_for = None
        while True:
            if generation != self._generation:
                raise RuntimeError("the loader was moved, or iterated anew, while this iterator was in use")
            # Threads do not survive a fork, and what they have built is of no use after a skip.
            if built_for != (os.getpid(), self._skips):
                built_for = os.getpid(), self._skips
                built = self._build_ahead()
            batch = next(built, None)
            if batch is None:
                self._is_used_up = True
                return
            self._schedule.advance()
            self._is_used_up = self._is_at_its_end
            self._has_just_skipped = False
            yield batch

    def _build_ahead(self) -> Iterator[Batch]:
        """Yields each remaining batch, while threads build the next ones."""
        if not self._has_ranks:
            require_lone_process()
        schedule = self._schedule
        schedule.prepare_state()
        order, names = schedule.order()
        stores = {name: schedule.stores[name]._native for name in names}
        prefetcher = _native.Prefetcher(order)
        upcoming = iter(range(self.step, MAX_STEP * 2 if schedule.steps is None else schedule.steps))
        requested: deque[tuple[range, range, int]] = deque()
        rank_tokens = max(shape.batch_size * shape.seq_len for shape in schedule.shapes) // self.dp_world_size
        ahead = steps_ahead(schedule.stores.values(), self._prefetch, rank_tokens)
        while True:
            for step in itertools.islice(upcoming, ahead + 1 - len(requested)):
                positions, own, rank_rows = self._slice_of(step, self.dp_rank, self.dp_world_size)
                prefetcher.ask((positions.start, len(positions)), (own.start, len(own)), rank_rows)
                requested.append((positions, own, rank_rows))
            if not requested:
                return

            positions, own, rank_rows = requested.popleft()
            flat, bounds, ends, stretch = prefetcher.take()
            rows = BatchRows(flat.reshape(3, rank_rows, -1), bounds, ends)
            yield Batch._of(rows, self._style, self.step, Step(stretch, stores, positions, own, self.dp_world_size))

    def _slice_of(self, step: int, rank: int, world_size: int) -> tuple[range, range, int]:
        """Returns the positions of a step's rows, those that are a rank's, and the rows of that rank's batch."""
        positions = self._schedule.rows_at(step)
        rank_rows = _slice_size(self._schedule.shape_at(step).batch_size, world_size)
        # A short last step may leave a rank fewer rows, or none.
        return positions, positions[rank * rank_rows : (rank + 1) * rank_rows], rank_rows

    def state_dict(self) -> State:
        """Returns where the run stands, as small JSON that is the same on every rank.

        It counts the batches consumed, not those built ahead.
        """
        return cast(State, self._schedule.state())

    def _state_at(self, step: int) -> Any:
        """Returns the state from just before an earlier step, for a trainer that has not finished with it."""
        schedule = self._schedule.frozen()
        if step < self.step:
            schedule.seek(step)
        return schedule.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues that run, on any number of ranks.

        Datasets may have another batch size, weights and epochs, and added sources. A `Run` may differ in anything but
        the rows that have been delivered. Raises `MismatchError` if the state is damaged, or is from another run.
        """
        self._schedule = self._schedule.restored(state)
        self._generation += 1
        self._has_just_skipped = False
        self._is_used_up = False

    def _resume(self, state: Mapping[str, Any]) -> None:
        """Loads a checkpoint's state for a trainer. A skip that its user has just asked for must not be lost."""
        step = self.step
        wanted = self._schedule.skipped_before(step) if self._has_just_skipped else 0
        restored = self._schedule.restored(state)
        lacking = wanted - restored.skipped_before(step)
        if lacking > 0 and restored.step != step:
            raise MismatchError(
                f"the loader was told to skip at step {step:,}, and the checkpoint is from step {restored.step:,} and "
                f"has no such skip. To skip from the checkpoint on, call loader.seek({restored.step}) before skip",
                reason="other_options",
            )
        self.load_state_dict(state)
        if lacking > 0:
            self.skip(-(-lacking // self.global_batch_size))

    def stateful(self) -> Stateful:
        """Returns the object to give to `torch.distributed.checkpoint`, which would cut the state itself short."""
        return Stateful(self.state_dict, self.load_state_dict, key="state")

    @takes()
    def as_dataset(self, stages: int | Sequence[int] | None = None) -> RowsInOrder:
        """Returns a map-style dataset whose item `i` is row `i` of the run, on all ranks together.

        It is for trainers that keep their own count of the rows consumed, such as Megatron. It has the run's rows,
        without skipped ones and with none to fill a last step, or 2^62 with `epochs=None`. It does not follow a later
        `load_state_dict` or `skip`.

        Of a `Run` it may have only some `stages`, which follow each other. Raises `ValueError` if their lengths differ.
        """
        return RowsInOrder(self._schedule.frozen(), stages)

    def seek(self, step: int) -> None:
        """Makes `step` the next batch, and keeps the skips. Raises `ValueError` if it is beyond the run's end.

        From there on, datasets have this loader's weights and batch size. So a step from before a change of those
        gives other rows than it did, and `trace` then names the new ones.
        """
        self._schedule.seek(integer("step", step, maximum=MAX_STEP if self._is_endless else len(self)))
        self._generation += 1
        self._has_just_skipped = False
        self._is_used_up = False

    def skip(self, steps: int) -> None:
        """Passes over the data of that many batches, as after a loss spike. Call it on every rank, even inside a loop.

        The next batch keeps its step's number, and the state remembers the skip. A `Run` keeps all its steps, and
        datasets with a number of `epochs` end that much sooner. Raises `ValueError` if there are too few batches left.
        """
        if self._restarts:
            raise ArgumentError("a loader for evaluation gives every row, so it cannot skip")
        if integer("steps", steps, maximum=MAX_SKIP):
            self._schedule.skip(int(steps))
            self._skips += 1
            self._has_just_skipped = True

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
        _, own, _ = self._slice_of(step, rank, world)
        return traced_pieces(self._schedule, own)


def _batch_style(
    schedule: Schedule, padding_free: bool, seq_idx: bool | None, mask: TreeMask, return_tensors: ReturnTensors
) -> BatchStyle:
    """Returns the form of the batches. Raises `ValueError` if the rows cannot take it."""
    if seq_idx is None:
        # A hybrid model that is given it either keeps the documents apart or raises, where otherwise it would leak.
        seq_idx = schedule.format == "hf" and schedule.has_boundaries and not schedule.share_prefix
    if boolean("padding_free", padding_free) and schedule.format not in FLAT_FORMATS:
        raise ArgumentError(f"the format {schedule.format!r} has rows of one length, so it cannot be padding_free")
    if boolean("seq_idx", seq_idx) and schedule.format not in FLAT_FORMATS:
        raise ArgumentError(f"seq_idx is for the formats hf and shifted, not {schedule.format!r}")
    if choice("mask", mask, TreeMask) == "flex" and not schedule.share_prefix:
        raise ArgumentError('mask="flex" is for rows that are packed with share_prefix=True. Others need no mask')
    if schedule.share_prefix and (padding_free or seq_idx):
        raise ArgumentError("padding_free and seq_idx are for kernels that take no mask, and share_prefix needs one")
    if schedule.share_prefix and mask == "dense":
        check_dense_size(1, max(shape.seq_len for shape in schedule.shapes))
    if choice("return_tensors", return_tensors, ReturnTensors) == "pt" or mask == "flex":
        require("torch", "torch")
    tree_mask = mask if schedule.share_prefix else None
    return BatchStyle(schedule.format, padding_free, seq_idx, return_tensors, tree_mask, schedule.has_boundaries)


def _slice_size(batch_size: int, world_size: int) -> int:
    if batch_size % world_size:
        raise ArgumentError(f"dp_world_size {world_size} must divide global_batch_size {batch_size}")
    return batch_size // world_size
