"""What one step holds, worked out when it is first asked for."""

from functools import cached_property
from typing import Any

from .. import _native
from .._pack.segments import Segments
from .._util.arrays import Int64Array


class Step:
    """The accounts of one step. Any rank can work out those of all ranks, with no communication.

    `rows` are the step's positions in the blend, and `own_rows` are this rank's.
    """

    def __init__(self, batches: _native.Batches, source_names: list[str], rows: range, own_rows: range) -> None:
        self.source_names = source_names
        self._batches = batches
        self._rows = rows
        self._own_rows = own_rows

    @cached_property
    def own_segments(self) -> Segments:
        return self._segments(self._own_rows)

    @cached_property
    def targets(self) -> int:
        """The trained tokens on all ranks."""
        return self._batches.targets(self._rows.start, len(self._rows))

    @cached_property
    def segment_targets(self) -> Int64Array:
        """The trained tokens of each segment on all ranks."""
        return self._segments(self._rows).targets

    def _segments(self, rows: range) -> Segments:
        return Segments.from_table(self._batches.segments(rows.start, len(rows)))

    def __getstate__(self) -> dict[str, Any]:
        """Works everything out, since the data stays behind."""
        return {name: getattr(self, name) for name in ("source_names", "own_segments", "targets", "segment_targets")}
