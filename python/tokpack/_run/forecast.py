"""What a run will deliver, found by packing all of it."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._util.arrays import Int64Array
from .._util.progress import ProgressDisplay
from .._util.storage import destination
from .._util.text import aligned
from ..options import StrPath
from ..results import ForecastRow
from .source import Source
from .stage import Phase

# The charts have about this many points, and each stage's end.
POINTS = 100
HEADER = ["stage", "steps", "seq_len", "batch", "source", "share", "tokens", "padding", "dropped", "passes", "so far"]


class Totals(NamedTuple):
    """What each source has given up to some step."""

    rows: Int64Array
    tokens: Int64Array
    dropped: Int64Array
    saved: Int64Array

    @property
    def used(self) -> Int64Array:
        return self.tokens + self.dropped + self.saved


class Forecast:
    """What each stage of a run takes of each source. Get one from `Run.forecast`. It prints as a table.

    Attributes:
        rows: A dict for each stage and each source that it draws on.
        steps: The steps of the whole run.
        tokens: Its real tokens.
        padding: The rest of its rows.
        dropped: The tokens that it passes over, as too long or in pieces with nothing to learn.
    """

    def __init__(
        self, schedule: _native.Schedule, stages: Sequence[Phase], sources: Mapping[str, Source], progress: bool | None
    ) -> None:
        self._stages = stages
        self._sizes = {name: source.tokens for name, source in sources.items()}
        self._totals = _totals_by_step(schedule, stages, progress)
        self.rows = [row for stage in stages for row in self._rows_of(stage)]
        self.steps = stages[-1].end_step
        self.tokens = sum(row["tokens"] for row in self.rows)
        self.padding = sum(row["padding"] for row in self.rows)
        self.dropped = sum(row["dropped"] for row in self.rows)

    def _rows_of(self, stage: Phase) -> list[ForecastRow]:
        after = self._totals[stage.end_step]
        own = Totals(*np.subtract(after, self._totals[stage.first_step]))
        passes = self._passes(own)
        total_passes = self._passes(after)
        return [
            ForecastRow(
                stage=stage.stage,
                source=name,
                steps=stage.steps,
                tokens=int(own.tokens[at]),
                padding=int(own.rows[at] * stage.seq_len - own.tokens[at]),
                dropped=int(own.dropped[at]),
                passes=float(passes[at]),
                total_passes=float(total_passes[at]),
            )
            for at, name in enumerate(self._sizes)
            if name in stage.weights
        ]

    def _passes(self, totals: Totals) -> NDArray[np.float64]:
        passes: NDArray[np.float64] = totals.used / np.maximum(list(self._sizes.values()), 1)
        return passes

    def _exact_passes(self) -> dict[str, Fraction]:
        """Returns each source's passes over the whole run."""
        used = self._totals[self.steps].used.tolist()
        return {name: Fraction(own, size or 1) for (name, size), own in zip(self._sizes.items(), used, strict=True)}

    def _cells(self) -> list[list[str]]:
        """Returns the table's lines, in which a stage is described beside its first source."""
        lines = []
        for number, group in itertools.groupby(self.rows, lambda row: row["stage"]):
            rows = list(group)
            stage = self._stages[number]
            about = [f"{count:,}" for count in (number, stage.steps, stage.seq_len, stage.batch_size)]
            tokens = sum(row["tokens"] for row in rows)
            for row in rows:
                counts = _counts(row["tokens"], row["padding"], row["dropped"])
                passes = [f"{row['passes']:,.2f}", f"{row['total_passes']:,.2f}"]
                lines.append([*about, row["source"], f"{row['tokens'] / tokens:.2%}", *counts, *passes])
                about = [""] * len(about)
        all_counts = _counts(self.tokens, self.padding, self.dropped)
        return [*lines, ["all", f"{self.steps:,}", "", "", "", "", *all_counts, "", ""]]

    def report(self, path: StrPath) -> None:
        """Writes one HTML page that draws the mix and each source's passes. It takes the extra `report`."""
        from .._report.forecast import write_forecast

        write_forecast(self, destination("the report", path))

    def __str__(self) -> str:
        return aligned([HEADER, *self._cells()], left=[HEADER.index("source")])

    __repr__ = __str__


def _counts(tokens: int, padding: int, dropped: int) -> list[str]:
    return [f"{tokens:,}", f"{padding / max(tokens + padding, 1):.2%}", f"{dropped:,}"]


def _totals_by_step(schedule: _native.Schedule, stages: Sequence[Phase], progress: bool | None) -> dict[int, Totals]:
    """Walks the run, and returns the totals before some of its steps."""
    iterator = _native.SeekableRun(schedule, 0)
    all_steps = stages[-1].end_step
    totals = {}
    first_row = 0
    with contextlib.closing(ProgressDisplay(progress, "forecasting", "steps")) as display:
        for stage in stages:
            for step in [*range(stage.first_step, stage.end_step, all_steps // POINTS + 1), stage.end_step]:
                row = first_row + (step - stage.first_step) * stage.batch_size
                totals[step] = Totals(*iterator.totals(row).reshape(-1, len(Totals._fields)).T)
                display.show(step, all_steps)
            first_row += stage.steps * stage.batch_size
    return totals
