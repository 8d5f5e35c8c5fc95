"""Where a `Run` stands, and which rows each of its steps has."""

import bisect
import copy
import itertools
from collections.abc import Mapping
from typing import Any

from .. import _native
from .._run import repeats
from .._run.run import Run
from .._util.notices import warn
from ..errors import ArgumentError
from ..results import RunState
from . import run_state
from .read_ahead import steps_ahead
from .run_state import Skip
from .schedule import Schedule, StepShape

# Beyond the batches that are built ahead, a trainer may ask for the state from before this many.
STEPS_REMEMBERED = 3


class RunSchedule(Schedule):
    """A step's rows follow from the stages and the skips. What those rows hold is found by walking the run."""

    def __init__(self, run: Run, prefetch: int) -> None:
        self.run = run
        self.step = 0
        self.stores = {name: source.store for name, source in run._sources.items()}
        self.format = run._options["format"]
        self.share_prefix = run._options["share_prefix"]
        self.has_boundaries = run._options["separate_documents"] and run._options["max_documents"] != 1
        self.repeats = {name: float(passes) for name, passes in run._passes.items()}
        self.shapes = [StepShape(stage.first_step, stage.seq_len, stage.batch_size) for stage in run._stage_phases]
        most_ahead = steps_ahead(self.stores.values(), prefetch, rank_tokens=1)
        self._memory = (most_ahead + 1 + STEPS_REMEMBERED) * max(shape.batch_size for shape in self.shapes)
        self._end_steps = [phase.end_step for phase in run._phases]
        self._start([], None)

    def _start(self, skips: list[Skip], cursors: list[Any] | None) -> None:
        """Takes these skips, and goes on from the sources' cursors at this step, if they are known."""
        self._set_skips(skips, self.run._course)
        if cursors is not None:
            self._course.mark(self._row_at(self.step), cursors)
        self._walker = _native.Walker(self._course, self._memory)

    def _set_skips(self, skips: list[Skip], course: _native.Course) -> None:
        self._skips = sorted(skips)
        self._batches = [phase.steps for phase in self.run._phases]
        for skip in skips:
            self._batches[skip.phase] += skip.batches
        sizes = (count * phase.batch_size for count, phase in zip(self._batches, self.run._phases, strict=True))
        self._first_rows = [0, *itertools.accumulate(sizes)]
        self._course = course.with_ends(self._first_rows[1:])
        self._tracer: _native.Walker | None = None

    @property
    def steps(self) -> int:
        return self.run.steps

    def shape_at(self, step: int) -> StepShape:
        return self.shapes[bisect.bisect(self.shapes, step, key=lambda shape: shape.first_step) - 1]

    def _row_at(self, step: int) -> int:
        """Returns the position of a step's first row, or the run's end."""
        if step == self.steps:
            return self._first_rows[-1]
        number = bisect.bisect(self._end_steps, step)
        phase = self.run._phases[number]
        skipped = sum(skip.batches for skip in self._skips if skip.phase == number and skip.step <= step)
        return self._first_rows[number] + (step - phase.first_step + skipped) * phase.batch_size

    def rows_at(self, step: int) -> range:
        first = self._row_at(step)
        return range(first, first + self.shape_at(step).batch_size)

    def skipped_rows(self) -> list[range]:
        skipped: list[range] = []
        earlier = [0] * len(self._batches)
        for step, number, batches in self._skips:
            phase = self.run._phases[number]
            first = self._first_rows[number] + (step - phase.first_step + earlier[number]) * phase.batch_size
            skipped.append(range(first, first + batches * phase.batch_size))
            earlier[number] += batches
        return skipped

    def order(self) -> tuple[_native.Order, list[str]]:
        # A long way is gone here, where Ctrl-C is heard, and not in the threads that build batches.
        self._walker.go_to(self._row_at(self.step))
        return self._walker.order, list(self.stores)

    def stretch(self, rows: range) -> tuple[_native.Stretch, list[str]]:
        self._tracer = self._tracer or self._walker.branch(self._course, rows.start)
        self._tracer.go_to(rows.start)
        return self._tracer.order.stretch(rows.start, len(rows)), list(self.stores)

    def advance(self) -> None:
        self.step += 1

    def seek(self, step: int) -> None:
        self.step = step
        # Threads that build ahead may still be using the old walker.
        self._walker = self._walker.branch(self._course, self._row_at(step))

    def skip(self, batches: int) -> None:
        if self.step == self.steps:
            raise ArgumentError("the run has ended, so there is no batch to skip. Add a stage")
        row = self._row_at(self.step)
        skip = Skip(self.step, bisect.bisect(self._end_steps, self.step), batches)
        self._set_skips([*self._skips, skip], self._course)
        self._walker = self._walker.branch(self._course, row)
        self._warn_of_repeats()

    def skipped_before(self, step: int) -> int:
        phases = self.run._phases
        return sum(skip.batches * phases[skip.phase].batch_size for skip in self._skips if skip.step == step)

    def _warn_of_repeats(self) -> None:
        """Speaks up if the skips have made the run too long for `max_repeats`. A refusal would leave no way on."""
        if self._skips and self.run._limits:
            passes = repeats.most_passes(self.run._sources, list(zip(self.run._phases, self._batches, strict=True)))
            if excess := repeats.excess(passes, self.run._limits, self.run._sources, "may"):
                warn(f"with the batches that are skipped, {excess}")

    def _cursors(self) -> list[Any]:
        row = self._row_at(self.step)
        # The walker itself may be ahead, and would lose its place if it had to go back.
        cursors: list[Any] = self._walker.branch(self._course, row).cursors(row)
        return cursors

    def _identity(self, name: str) -> Mapping[str, Any]:
        return self.run._sources[name].identity

    def state(self) -> RunState:
        return run_state.saved(self.run, self.step, self._row_at(self.step), self._skips, self._cursors())

    def restored(self, state: Mapping[str, Any]) -> "RunSchedule":
        restored = copy.copy(self)
        restored.step, skips, cursors = run_state.loaded(self.run, state)
        restored._start(skips, cursors)
        restored._warn_of_repeats()
        return restored

    def frozen(self) -> "RunSchedule":
        frozen = copy.copy(self)
        frozen._tracer = None
        return frozen

    def __copy__(self) -> "RunSchedule":
        twin = object.__new__(RunSchedule)
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if name not in ("_course", "_walker", "_tracer")}
        return plain | {"cursors": self._cursors()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        cursors = state.pop("cursors")
        vars(self).update(state)
        self._start(self._skips, cursors)
