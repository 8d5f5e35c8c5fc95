"""What `PackedDataset.to_hf()` returns."""

from typing import Any

from .._util.frameworks import Rows, base_class, guard_trainer

_Dataset: Any = base_class("datasets", "Dataset", extra="hf")


class PackedTable(_Dataset):  # type: ignore[misc]
    """A `datasets.Dataset` of packed rows, which makes a trainer that reads it keep their documents apart."""

    _packed_rows: Rows | None = None

    @classmethod
    def of(cls, table: Any, rows: Rows | None) -> "PackedTable":
        packed: PackedTable = cls.__new__(cls)
        packed.__dict__.update(vars(table))
        packed._packed_rows = rows
        return packed

    def __len__(self) -> int:
        if (rows := self._packed_rows) is not None:
            guard_trainer(self, lambda: rows)
        return int(super().__len__())

    def select(self, *arguments: Any, **keywords: Any) -> "PackedTable":
        """Selects rows as `datasets` does. Its `shuffle`, `shard` and `train_test_split` come through here."""
        return self.of(super().select(*arguments, **keywords), self._packed_rows)

    def map(self, *arguments: Any, **keywords: Any) -> Any:
        """Maps the rows as `datasets` does, and as TRL does to prepare them. They stay guarded while they have ids."""
        mapped = super().map(*arguments, **keywords)
        return self.of(mapped, self._packed_rows) if "input_ids" in mapped.column_names else mapped
