"""A run's rows by their index."""

from collections.abc import Sequence

import numpy as np

from .._pack.formats import Item, Mask, formatted
from .._pack.segments import Segments
from .._pack.trees import dense_mask
from .._util.arguments import position
from ..errors import ArgumentError
from .schedule import ENDLESS, Schedule


class RowsInOrder:
    """A map-style dataset of a loader's rows, in the run's global order. Get one from `Loader.as_dataset`."""

    def __init__(self, schedule: Schedule, stages: int | Sequence[int] | None) -> None:
        self._schedule = schedule
        first_step, end_step = _steps_of(schedule, stages)
        start = schedule.rows_at(first_step).start if first_step else 0
        if end_step is None:
            self._skipped = schedule.skipped_rows()
            self._row_count = ENDLESS // 2
        else:
            end = schedule.end_row(end_step)
            self._skipped = [rows for rows in schedule.skipped_rows() if start <= rows.start < end]
            self._row_count = end - start - sum(map(len, self._skipped))
        self._start = start

    def __len__(self) -> int:
        return self._row_count

    def __getitem__(self, index: int) -> Item:
        row = self._start + position(index, self._row_count, "row")
        for skipped in self._skipped:
            if row >= skipped.start:
                row += len(skipped)
        return row_at(self._schedule, row)


def row_at(schedule: Schedule, row: int) -> Item:
    """Returns the row at a position, as a `PackedDataset` would."""
    stretch, _ = schedule.stretch(range(row, row + 1))
    arrays = np.empty((3, 1, stretch.seq_len), np.int64)
    stretch.fill(row, arrays)

    def find_tokens() -> Mask:
        return Segments.from_table(stretch.segments(row, 1)).ids(1, stretch.seq_len) >= 0

    item = formatted(schedule.format, arrays, find_tokens)
    if schedule.share_prefix:
        item["attention_mask"] = dense_mask(item["position_ids"])
    return {name: values[0] for name, values in item.items()}


def _steps_of(schedule: Schedule, stages: int | Sequence[int] | None) -> tuple[int, int | None]:
    """Returns the first step of those stages, and the step after their last."""
    shapes = schedule.shapes
    given = range(len(shapes)) if stages is None else stages if isinstance(stages, Sequence) else [stages]
    numbers = [position(number, len(shapes), "stage") for number in given]
    if not numbers or numbers != list(range(numbers[0], numbers[-1] + 1)):
        raise ArgumentError(f"stages must be the numbers of stages that follow each other, not {stages!r}")
    lengths = sorted({shapes[number].seq_len for number in numbers})
    if len(lengths) > 1:
        raise ArgumentError(
            f"a dataset has rows of one length, and these stages have {lengths}. "
            f"Take one for each length, as in as_dataset(stages={numbers[0]})"
        )
    ends = [*(shape.first_step for shape in shapes[1:]), schedule.steps]
    return shapes[numbers[0]].first_step, ends[numbers[-1]]
