"""The order of a `Run`, whose rows are found by packing its sources as it goes."""

import bisect
import copy
import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any

from .. import _native
from .._run import repeats
from .._run.run import Run
from .._util.notices import warn
from ..errors import ArgumentError
from ..results import LoaderState
from . import run_state
from .order import Order, StageShape
from .run_state import Skip
from .timeline import Timeline

# Beyond the batches that are built ahead, a trainer may ask for the state from before this many.
STEPS_REMEMBERED = 3


class RunOrder(Order):
    """A run's rows, as one epoch. A skip makes its stage longer by as many rows, so that the run keeps its steps."""

    def __init__(self, run: Run, prefetch: int) -> None:
        self.run = run
        self.stores = {name: source.store for name, source in run._sources.items()}
        self.format = run._options["format"]
        self.share_prefix = run._options["share_prefix"]
        self.max_documents = run._options["max_documents"] if run._options["separate_documents"] else 1
        self.repeats = {name: float(passes) for name, passes in run._passes.items()}
        self.stages = [StageShape(stage.first_step, stage.seq_len, stage.batch_size) for stage in run._stage_phases]
        most_ahead = self.steps_ahead(prefetch, rank_tokens=1)
        self._memory = (most_ahead + 1 + STEPS_REMEMBERED) * max(stage.batch_size for stage in self.stages)
        self.start([])

    def start(self, skips: list[Skip], row: int = 0, cursors: list[Any] | None = None) -> None:
        """Begins anew with these skips. Given the sources' cursors at `row`, it need not pack the rows before that."""
        self._set_skips(skips, self.run._schedule)
        if cursors is not None:
            self._schedule.add_checkpoint(row, cursors)
        self._iterator = _native.SeekableRun(self._schedule, self._memory)

    def _set_skips(self, skips: list[Skip], schedule: _native.Schedule) -> None:
        """Lengthens each phase of `schedule` by the batches that are skipped in it."""
        self._skips = sorted(skips)
        self._batches = [phase.steps for phase in self.run._phases]
        for skip in skips:
            self._batches[skip.phase] += skip.batches
        sizes = (count * phase.batch_size for count, phase in zip(self._batches, self.run._phases, strict=True))
        ends = list(itertools.accumulate(sizes))
        self.epoch_rows = ends[-1]
        self._schedule = schedule.with_ends(ends)
        self._tracer: _native.SeekableRun | None = None

    def native_from(self, row: int) -> tuple[_native.Order, list[str]]:
        # A long way is gone here, where Ctrl-C is heard, and not in the threads that build batches.
        self._iterator.go_to(row)
        return self._iterator.order, list(self.stores)

    def resolve(self, rows: range) -> tuple[_native.ResolvedRows, list[str]]:
        self._tracer = self._tracer or self._iterator.branch(self._schedule, rows.start)
        self._tracer.go_to(rows.start)
        return self._tracer.order.resolve(rows.start, len(rows)), list(self.stores)

    def go_on_from(self, row: int) -> None:
        self.row = row
        # Threads that build ahead may still be using the old iterator.
        self._iterator = self._iterator.branch(self._schedule, row)

    def skip(self, timeline: Timeline, batches: int) -> int:
        if timeline.step == self.run.steps:
            raise ArgumentError("the run has ended, so there is no batch to skip. Add a stage")
        phase = bisect.bisect(self.run._phases, timeline.step, key=lambda phase: phase.end_step)
        self._set_skips([*self._skips, Skip(timeline.step, phase, batches)], self._schedule)
        # What the iterator knows beyond the skip's first row no longer holds.
        self.go_on_from(timeline.row)
        self._warn_of_repeats()
        return batches * self.run._phases[phase].batch_size

    def _warn_of_repeats(self) -> None:
        """Warns if the skips have made the run too long for `max_repeats`. A refusal would leave no way on."""
        if self._skips and self.run._limits:
            passes = repeats.most_passes(self.run._sources, list(zip(self.run._phases, self._batches, strict=True)))
            if excess := repeats.excess(passes, self.run._limits, self.run._sources, "may"):
                warn(f"with the batches that are skipped, {excess}")

    def _cursors(self, row: int) -> list[Any]:
        """Returns where each source stands before that row."""
        # The iterator itself may be ahead, and would lose its place if it had to go back.
        return self._iterator.branch(self._schedule, row).cursors(row)

    def identity(self, name: str) -> Mapping[str, Any]:
        return self.run._sources[name].identity

    def state(self, timeline: Timeline) -> LoaderState:
        return run_state.saved(self.run, timeline.step, timeline.row, self._skips, self._cursors(timeline.row))

    def restore(self, state: Mapping[str, Any]) -> Timeline:
        step, row, skips, cursors = run_state.loaded(self.run, state)
        order = copy.copy(self)
        order.start(skips, row, cursors)
        order._warn_of_repeats()
        skipped_rows = Counter[int]()
        for skip in skips:
            skipped_rows[skip.step] += skip.batches * self.run._phases[skip.phase].batch_size
        timeline = Timeline(order, skipped_rows)
        timeline.go_on_from(step, row)
        return timeline

    def __copy__(self) -> "RunOrder":
        twin = object.__new__(RunOrder)
        vars(twin).update(vars(self), _tracer=None)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if name not in ("_schedule", "_iterator", "_tracer")}
        return plain | {"cursors": self._cursors(self.row)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        cursors = state.pop("cursors")
        vars(self).update(state)
        self.start(self._skips, self.row, cursors)
