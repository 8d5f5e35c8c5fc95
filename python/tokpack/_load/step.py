"""What one step holds, worked out when it is first asked for."""

from functools import cached_property
from typing import Any

import numpy as np

from .. import _native
from .._pack.segments import Segments
from .._store.columns import Column, check_name, read_column
from .._util.arrays import Int64Array


class Step:
    """The accounts of one step. Any rank can work out those of all ranks, with no communication.

    `rows` are the step's positions in the run, and `own_rows` are this rank's.
    """

    def __init__(
        self,
        resolved: _native.ResolvedRows,
        stores: dict[str, _native.Documents],
        rows: range,
        own_rows: range,
        ranks: int,
    ) -> None:
        self.ranks = ranks
        self.source_names = list(stores)
        # All sources agree in this.
        self.preference_shape = next(iter(stores.values())).preference_shape
        self._stores = stores
        self._columns: dict[str, Column] = {}
        self._resolved = resolved
        self._rows = rows
        self._own_rows = own_rows

    @cached_property
    def _column_names(self) -> list[str]:
        return list(dict.fromkeys(name for store in self._stores.values() for name in store.column_names))

    def own_column(self, name: str) -> Column:
        """Returns a value for each of this rank's segments, which is null where its source has no such column."""
        check_name(name, self._column_names)
        if name not in self._columns:
            self._columns[name] = self._read_column(name)
        return self._columns[name]

    def _read_column(self, name: str) -> Column:
        segments = self.own_segments
        stores = list(self._stores.values())
        parts = []
        for source in np.unique(segments.sources):
            if name in stores[source].column_names:
                is_own = segments.sources == source
                parts.append((is_own, read_column(stores[source].select(segments.documents[is_own]), name)))
        dtypes = {values.dtype for _, values in parts if values.count()} or {np.dtype(float)}
        column: Column = np.ma.MaskedArray(
            np.zeros(len(segments.rows), dtypes.pop() if len(dtypes) == 1 else object), True
        )
        for is_own, values in parts:
            if values.count():
                column[is_own] = values
        return column

    @cached_property
    def own_segments(self) -> Segments:
        return self._segments(self._own_rows)

    @cached_property
    def targets(self) -> int:
        """The trained tokens on all ranks."""
        return self._resolved.targets(self._rows.start, len(self._rows))

    @cached_property
    def segment_targets(self) -> Int64Array:
        """The trained tokens of each segment on all ranks."""
        return self._segments(self._rows).targets

    def _segments(self, rows: range) -> Segments:
        return Segments.from_table(self._resolved.segments(rows.start, len(rows)))

    def __getstate__(self) -> dict[str, Any]:
        """Works everything out, since the data stays behind."""
        for name in self._column_names:
            self.own_column(name)
        of_the_data = "source_names", "preference_shape", "_column_names", "_columns"
        of_the_step = "ranks", "own_segments", "targets", "segment_targets"
        return {name: getattr(self, name) for name in (*of_the_data, *of_the_step)}
