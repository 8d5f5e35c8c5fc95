"""A loader as a trainer's adapter uses it."""

import functools
import itertools
import os
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .. import _native
from .._pack.batch_rows import BatchRows
from .._store.pairs import bad_answers, refuse_plain_loss
from .._util.arguments import optional_integer
from .._util.frameworks import is_read_ahead_by_lightning, refuse_wrapped_loader
from .._util.keywords import checked_kwargs
from .._util.notices import warn
from .._util.ranks import data_parallel, rank_rows, require_lone_process
from .._util.restarting import RestartingGenerator
from ..errors import ArgumentError, MismatchError
from ..options import MAX_LENGTH
from ..results import LoaderState
from .batch import Batch
from .order import StageShape
from .step import Step
from .timeline import StepSlice, Timeline

if TYPE_CHECKING:
    from .loader import Loader


class Feed:
    """Gives a trainer one rank's batches of a `Loader`, with what it needs to plan, save and resume.

    The loader and all its feeds stand at one step, so `loader.skip`, `exclude` and `trace` work during training.
    A feed changes nothing that the loader was made with.

    Args:
        dp_rank: With `dp_world_size`, the trainer's ranks. By default they are the loader's.

    Attributes:
        style: The form of the batches.
        stages: The first step, `seq_len` and batch size of each stage. Datasets have one.
        stores: The documents of each source, by name.
        max_documents: The most documents that a row keeps apart, or None if there is no limit.
        has_own_epochs: False if the loader leaves the length of the run to the trainer.
        is_for_evaluation: Whether the loader is from `Loader.for_evaluation`.
    """

    @checked_kwargs()
    def __init__(self, loader: "Loader", dp_rank: int | None = None, dp_world_size: int | None = None) -> None:
        order = loader._timeline.order
        self.loader = loader
        self.style = loader._style
        self.stages = order.stages
        self.stores = order.stores
        self.max_documents = order.max_documents
        self.has_own_epochs = order.has_own_epochs
        self.is_for_evaluation = loader._is_for_evaluation
        is_given = dp_rank is not None or dp_world_size is not None
        own = loader.dp_rank, loader.dp_world_size
        self.dp_rank, self.dp_world_size = data_parallel(dp_rank, dp_world_size) if is_given else own
        self._has_ranks = is_given or loader._has_ranks
        # A stage that is over may have had other ranks, so all but the last are checked only once the run goes on.
        self._check_size(self.stages[-1])

    def __repr__(self) -> str:
        return f"<Feed for rank {self.dp_rank} of {self.dp_world_size}, from {self.loader!r}>"

    @property
    def _timeline(self) -> Timeline:
        return self.loader._timeline

    @property
    def steps(self) -> int | None:
        """The steps of the whole run, or None if it has no end."""
        return self._timeline.steps

    @property
    def epochs(self) -> int | None:
        """The epochs of the whole run, or None if it has no end. A `Run` is one."""
        return self._timeline.order.epochs

    @property
    def epoch_rows(self) -> int:
        """The rows of one epoch."""
        return self._timeline.order.epoch_rows

    @property
    def row(self) -> int:
        """The rows that all ranks together have consumed or skipped."""
        return self._timeline.row

    @property
    def is_finished(self) -> bool:
        """Whether no batch is left. A loader for evaluation always starts again."""
        return not self.is_for_evaluation and self._timeline.is_past_the_end(self._timeline.step)

    @property
    def has_just_skipped(self) -> bool:
        """Whether the user has called `skip` since the last batch, seek or load."""
        return self._timeline.has_just_skipped

    def stage_at(self, step: int) -> StageShape:
        """Returns the stage that has a step. Beyond the run's end, that is the last."""
        return self._timeline.stage_at(step)

    def refuse_bad_answers(self) -> None:
        """Raises `ValueError` if the data has rejected or bad answers, which a plain loss would train on."""
        for store in self.stores.values():
            refuse_plain_loss(bad_answers(store._native))

    def begin_training(self, epochs: int | None, seed: int) -> None:
        """Takes a trainer's epochs and seed, each unless the loader has its own. `epochs=None` never ends."""
        checked = None if self.has_own_epochs else optional_integer("epochs", epochs, minimum=1)
        self._timeline.begin_training(checked, seed)

    def end_training(self) -> None:
        """Takes the trainer's epochs away again. The seed stays, since the state and `trace` depend on it."""
        self._timeline.end_training()

    def state_at(self, step: int) -> LoaderState:
        """Returns the state from just before a step, for a trainer that has taken batches which it has not trained.

        For a step that has not been fetched yet, it is the present state.
        """
        if step < 0:
            raise ArgumentError(f"step must be 0 or more, not {step}")
        timeline = self._timeline.copy()
        timeline.seek(min(step, timeline.step))
        return timeline.state()

    def resume(self, state: Mapping[str, Any]) -> None:
        """Loads a checkpoint's state as `load_state_dict` does, but keeps a skip that the user has just asked for."""
        step = self._timeline.step
        wanted = self._timeline.skips.get(step, 0) if self.has_just_skipped else 0
        restored = self._timeline.restored(state)
        lacking = wanted - restored.skips.get(step, 0)
        if lacking > 0 and restored.step != step:
            raise MismatchError(
                f"the loader was told to skip at step {step:,}, and the checkpoint is from step {restored.step:,} and "
                f"has no such skip. To skip from the checkpoint on, call loader.seek({restored.step}) before skip",
                reason="other_options",
            )
        self.loader._timeline = restored
        if lacking > 0:
            restored.skip(-(-lacking // self.loader.global_batch_size))

    @checked_kwargs()
    def batches(self, masks: bool = True) -> Iterator[Batch]:
        """Yields the batches that have not been consumed, as iterating the loader does.

        With `masks=False`, rows that share prefixes get no mask yet. Call `add_mask` on each micro-batch instead.
        """
        refuse_wrapped_loader(self.dp_world_size)
        timeline = self._timeline
        if self.is_for_evaluation:
            timeline.seek(0)
        for stage in self.stages[self.stages.index(self.stage_at(timeline.step)) :]:
            self._check_size(stage)
        if self.is_finished:
            self._report_the_end()
        timeline.iterator = object()
        return RestartingGenerator(functools.partial(self._batches, timeline.iterator, masks))

    def _check_size(self, stage: StageShape) -> None:
        """Raises `ValueError` unless the ranks divide a stage's batch into parts that the core can index."""
        if rank_rows(stage.batch_size, self.dp_world_size) * stage.seq_len > MAX_LENGTH:
            raise ArgumentError("one rank's batch must have fewer than 2^31 tokens. Lower global_batch_size")

    def _report_the_end(self) -> None:
        """Raises if the loader is iterated again after its last batch. Resuming a finished run is only warned of."""
        if self.loader.run:
            message = "this loader has come to the end of its run and has no batch left. Add a stage, or call seek(0)"
        else:
            message = (
                "this loader has run its epochs and has no batch left. Raise `epochs` and iterate it once, or call "
                "seek(0) for the same batches again. For validation, use Loader.for_evaluation"
            )
        if self._timeline.is_used_up:
            raise ArgumentError(message)
        warn(message)

    def _batches(self, iterator: object, masks: bool) -> Generator[Batch, None, None]:
        """Yields the rest of the run, and moves the timeline past each batch as it is handed over."""
        # This waits for the first batch, since Lightning hides an error of `iter` behind one of its own.
        if self.epochs is None and is_read_ahead_by_lightning():
            raise ArgumentError(
                "Lightning reads one batch ahead of a loader with epochs=None, so a resumed run would skip that batch. "
                "Pass the loader through tokpack.lightning.DataModule"
            )
        built_for = None
        while (timeline := self._timeline).iterator is iterator:
            # Threads do not survive a fork, and what they have built is of no use once the order has changed.
            if built_for != (os.getpid(), timeline.order):
                built_for = os.getpid(), timeline.order
                built = self._prefetch(timeline)
            batch = next(built, None)
            if batch is None:
                timeline.is_used_up = True
                return
            if masks:
                batch.add_mask()
            timeline.advance()
            yield batch
        raise RuntimeError("the loader was moved, or iterated anew, while this iterator was in use")

    def _prefetch(self, timeline: Timeline) -> Iterator[Batch]:
        """Yields each remaining batch, while threads build the next ones."""
        if not self._has_ranks:
            require_lone_process()
        # What a state needs from buckets is read now, so that one can be saved during an outage.
        for name, store in self.stores.items():
            if store._native.is_remote:
                timeline.order.identity(name)
        stores = {name: store._native for name, store in self.stores.items()}
        prefetcher = _native.Prefetcher(timeline.native())
        end = timeline.steps
        upcoming = itertools.count(timeline.step) if end is None else iter(range(timeline.step, end))
        requested: deque[StepSlice] = deque()
        rank_tokens = max(stage.batch_size * stage.seq_len for stage in self.stages) // self.dp_world_size
        ahead = timeline.order.steps_ahead(self.loader._prefetch, rank_tokens)
        while True:
            for step in itertools.islice(upcoming, ahead + 1 - len(requested)):
                requested.append(timeline.slice_at(step, self.dp_rank, self.dp_world_size))
                positions, dealt_to, own, row_count = requested[-1]
                prefetcher.ask((positions.start, len(positions)), dealt_to, (own.start, len(own)), row_count)
            if not requested:
                return

            positions, _, own, row_count = requested.popleft()
            flat, bounds, ends, resolved = prefetcher.take()
            rows = BatchRows(flat.reshape(3, row_count, -1), bounds, ends)
            yield Batch._of(rows, self.style, timeline.step, Step(resolved, stores, positions, own, self.dp_world_size))
