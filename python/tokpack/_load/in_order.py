"""A run's rows by their index."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _native
from .._pack.dataset import model_fields
from .._pack.deferred_mask import with_deferred_mask
from .._pack.formats import Item
from .._util.arguments import normalize_index
from .._util.text import counted
from ..errors import ArgumentError
from .order import ENDLESS
from .timeline import Timeline


class RowsInOrder:
    """A map-style dataset of a loader's rows, in the run's global order. Get one from `Loader.as_dataset`."""

    def __init__(self, timeline: Timeline, stages: int | Sequence[int] | None, dp_world_size: int) -> None:
        self._timeline = timeline
        self._ranks = dp_world_size
        # The positions of the step that was last looked up, and its rows.
        self._latest: tuple[range, _native.ResolvedRows] | None = None
        first_step, end_step = _steps_of(timeline, stages)
        self._seq_len = timeline.stage_at(first_step).seq_len
        self._start = timeline.rows_at(first_step).start if first_step else 0
        end = ENDLESS if end_step is None else timeline.end_of(end_step)
        self._skipped = [rows for rows in timeline.skipped_rows() if self._start <= rows.start < end]
        self._row_count = ENDLESS // 2 if end_step is None else end - self._start - sum(map(len, self._skipped))

    def __len__(self) -> int:
        return self._row_count

    def __repr__(self) -> str:
        rows = "endless rows" if self._row_count == ENDLESS // 2 else counted(self._row_count, "row")
        return f"<RowsInOrder {rows} of {self._seq_len:,}, format {self._timeline.order.format!r}>"

    def __getitem__(self, index: int) -> Item:
        """Returns a row as a `PackedDataset` would."""
        row = self._start + normalize_index(index, self._row_count, "row")
        for skipped in self._skipped:
            if row >= skipped.start:
                row += len(skipped)
        resolved = self._resolved(row)
        order = self._timeline.order
        arrays = np.empty((3, 1, resolved.seq_len), np.int64)
        resolved.fill(row, arrays)
        item = model_fields(order.format, arrays, lambda: resolved.segments(row, 1))
        item = {name: values[0] for name, values in item.items()}
        return with_deferred_mask(item) if order.share_prefix else item

    def _resolved(self, row: int) -> _native.ResolvedRows:
        timeline = self._timeline
        if self._ranks == 1 and not timeline.balancing.regrouped:
            return timeline.resolve(range(row, row + 1), dealt_to=1)
        latest = self._latest
        if latest is None or row not in latest[0]:
            positions, dealt_to, _, _ = timeline.slice_at(timeline.step_of(row), 0, self._ranks)
            latest = self._latest = positions, timeline.resolve(positions, dealt_to)
        return latest[1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None}


def _steps_of(timeline: Timeline, stages: int | Sequence[int] | None) -> tuple[int, int | None]:
    """Returns the first step of those stages, and the step after their last."""
    shapes = timeline.order.stages
    given = range(len(shapes)) if stages is None else stages if isinstance(stages, Sequence) else [stages]
    numbers = [normalize_index(number, len(shapes), "stage") for number in given]
    if not numbers or numbers != list(range(numbers[0], numbers[-1] + 1)):
        raise ArgumentError(f"stages must be the numbers of stages that follow each other, not {stages!r}")
    lengths = sorted({shapes[number].seq_len for number in numbers})
    if len(lengths) > 1:
        raise ArgumentError(
            f"a dataset has rows of one length, and these stages have {lengths}. "
            f"Take one for each length, as in as_dataset(stages={numbers[0]})"
        )
    ends = [*(shape.first_step for shape in shapes[1:]), timeline.steps]
    return shapes[numbers[0]].first_step, ends[numbers[-1]]
