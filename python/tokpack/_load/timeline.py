"""Where a loader stands, and which positions of its order each step has."""

import bisect
import copy
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .._util.ranks import rank_rows
from ..errors import MismatchError
from .order import Order, StageShape

MAX_STEP = 2**48


class Span(NamedTuple):
    """Steps of one batch size: the first of them, the position of its first row, and that size."""

    step: int
    row: int
    size: int


class Timeline:
    """Maps steps to positions, through changes of batch size, skips and seeks. Positions count skipped rows too.

    Its methods replace lists and dicts, so `copy` can share them.
    """

    def __init__(self, order: Order, skips: Mapping[int, int], spans: Iterable[Span] = ()) -> None:
        self.order = order
        self.skips = dict(skips)
        """The rows that are passed over just before a step, by that step."""
        self.step = 0
        self.spans = list(spans)
        if not self.spans:
            self._plan_spans(self.skips.get(0, 0))
        self.iterator: object = None
        """Stands for the one iterator that may go on."""
        self.has_just_skipped = False
        self.is_used_up = False
        """Whether it was iterated to its end since the last seek or load."""

    def copy(self) -> "Timeline":
        """Returns a timeline that stays where this one is now."""
        twin = copy.copy(self)
        twin.order = copy.copy(self.order)
        return twin

    @property
    def row(self) -> int:
        """The position at which the next step begins."""
        return self.order.row

    @property
    def steps(self) -> int | None:
        """The steps of the whole run, or None if it has no end."""
        if self.order.epochs is None:
            return None
        return bisect.bisect_left(range(2 * MAX_STEP), True, lo=self.step, key=self.is_past_the_end)

    def is_past_the_end(self, step: int) -> bool:
        """Whether the order has too few rows left for a step that is still to come."""
        first, size = self._start_of(step)
        return first + (size if self.order.drop_last else 1) > self.order.end_row

    def _start_of(self, step: int) -> tuple[int, int]:
        """Returns the position of a step's first row, and its batch size."""
        if step < self.spans[0].step:
            message = f"the steps before {self.spans[0].step:,} are unknown, as the state lacks their batch size"
            raise MismatchError(message, reason="damaged")
        span = self.spans[bisect.bisect(self.spans, step, key=lambda span: span.step) - 1]
        skipped = sum(rows for before, rows in self.skips.items() if span.step < before <= step)
        return span.row + (step - span.step) * span.size + skipped, span.size

    def stage_at(self, step: int) -> StageShape:
        """Returns the stage that has a step. Beyond the run's end, that is the last."""
        stages = self.order.stages
        return stages[bisect.bisect(stages, step, key=lambda stage: stage.first_step) - 1]

    def rows_at(self, step: int) -> range:
        """Returns the positions of a step's rows. A short last step has fewer than its batch size."""
        first, size = self._start_of(step)
        end = self.order.end_row if step >= self.step else self.end_of(step + 1)
        return range(first, min(first + size, end))

    def slice_at(self, step: int, rank: int, world_size: int) -> tuple[range, range, int]:
        """Returns the positions of a step's rows, those that are a rank's, and the rows of that rank's batch."""
        positions = self.rows_at(step)
        count = rank_rows(self._start_of(step)[1], world_size)
        # A short last step may leave a rank fewer rows, or none.
        return positions, positions[rank * count : (rank + 1) * count], count

    def end_of(self, steps: int) -> int:
        """Returns the position after the last row of that many steps."""
        # A short last step ends before the place where the next would begin.
        limit = self.row if steps <= self.step else self.order.end_row + self.skips.get(steps, 0)
        return min(self._start_of(steps)[0], limit) - self.skips.get(steps, 0)

    def skipped_rows(self) -> list[range]:
        """Returns the positions that skips pass over, in order."""
        ends = {step: self._start_of(step)[0] for step in sorted(self.skips)}
        return [range(end - self.skips[step], end) for step, end in ends.items()]

    def advance(self) -> None:
        """Moves past one step."""
        self.step += 1
        self.order.row = min(self._start_of(self.step)[0], self.order.end_row)
        self.is_used_up = self.is_past_the_end(self.step)
        self.has_just_skipped = False

    def seek(self, step: int) -> None:
        """Makes that step the next, and ends any iterator."""
        if step != self.step:
            self.go_on_from(step, min(self._start_of(step)[0], max(self.order.end_row, self.row)))
        self.iterator = None
        self.has_just_skipped = False
        self.is_used_up = False

    def skip(self, batches: int) -> None:
        """Passes over the rows of that many batches. Raises `ValueError` if there are too few."""
        rows = self.order.skip(self, batches)
        self.skips = self.skips | {self.step: self.skips.get(self.step, 0) + rows}
        self.go_on_from(self.step, self.row + rows)
        self.has_just_skipped = True

    def go_on_from(self, step: int, row: int) -> None:
        """Goes on from there with the order's own batch sizes. Earlier steps keep those that they had."""
        self.step = step
        self._plan_spans(row)
        self.order.go_on_from(row)

    def _plan_spans(self, row: int) -> None:
        """Replaces the spans from the next step on, which begins at `row`, by those of the order's stages."""
        size = self.stage_at(self.step).batch_size
        self.spans = [span for span in self.spans if span.step < self.step]
        if not self.spans or self._start_of(self.step) != (row, size):
            self.spans.append(Span(self.step, row, size))
        for first_step, _, size in self.order.stages:
            if first_step > self.step:
                self.spans.append(Span(first_step, self._start_of(first_step)[0], size))
