"""A run's rows by their index."""

from collections.abc import Mapping
from typing import Any

from .. import _native
from .._pack.dataset import PackedDataset
from .._pack.formats import Item
from .._util.arguments import position
from .schedule import Schedule


class RowsInOrder:
    """A map-style dataset of a loader's rows, in the run's global order. Get one from `Loader.as_dataset`."""

    def __init__(self, datasets: Mapping[str, PackedDataset], schedule: Schedule, row_count: int) -> None:
        self._datasets = datasets
        self._schedule = schedule
        self._row_count = row_count
        # By the row at which each began.
        self._blends: dict[int, tuple[_native.Blend, list[str], int]] = {}

    def __len__(self) -> int:
        return self._row_count

    def __getitem__(self, index: int) -> Item:
        row = position(index, self._row_count, "row")
        start = self._schedule.blend_start(row)
        if start not in self._blends:
            self._blends[start] = self._schedule.blend_at(row)
        blend, names, _ = self._blends[start]
        [(source, pack)] = blend.rows(row - start, 1)
        return self._datasets[names[source]][pack]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_blends": {}}
