"""Fits a `Loader`'s batches to a transformers model."""

from collections.abc import Iterator
from typing import Any

from .._load.batch import Batch
from .._load.in_order import row_at
from .._load.loader import Loader
from .._load.rows import BOUNDARY_FIELDS
from .._pack.trees import check_dense_size
from .._util.tensors import as_tensors
from ..errors import ArgumentError
from . import preparation, probe, sharing
from .models import accepts, mixers, with_mask_in_type_of
from .settings import micro_batch_count, micro_batch_rows


class Feed:
    """A loader's micro-batches, in the form that a model needs. `Trainer` iterates this in place of a DataLoader."""

    def __init__(self, loader: Loader, model: Any, micro_batch_size: int) -> None:
        if loader._style.format != "hf":
            raise ArgumentError(f'transformers takes rows with format="hf", not {loader._style.format!r}')
        self._model = model
        self.loader = loader
        self.batch_size = micro_batch_size
        shapes = loader._schedule.shapes
        if loader._style.tree_mask:
            sharing.refuse_unfit_model(model, max(shape.seq_len for shape in shapes), loader._style.tree_mask)
        if loader._style.tree_mask == "dense":
            for shape in shapes:
                check_dense_size(micro_batch_rows(loader, shape, micro_batch_size), shape.seq_len)
        self.has_boundaries = loader._schedule.has_boundaries
        self._is_hybrid = bool(mixers(model))
        # Like transformers, it leaves out what the model cannot take. The check of the separation has the last word.
        self._unwanted = {name for name in (*BOUNDARY_FIELDS, "position_ids", "use_cache") if not accepts(model, name)}

    def __len__(self) -> int:
        if self.loader.run is None:
            return len(self.loader) * self.micro_batches_at(self.loader.step)
        return sum(stage.steps * self.micro_batches_at(stage.first_step) for stage in self.loader.run._stage_phases)

    def micro_batches_at(self, step: int) -> int:
        return micro_batch_count(self.loader, self.loader._schedule.shape_at(step), self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        # transformers begins an epoch for each that it has counted, even if skips have ended the run sooner.
        if self.loader._is_at_its_end and not self.loader._restarts:
            return
        for batch in self.loader._without_tree_masks():
            for micro_batch in batch.micro_batches(len(batch._rows.ends) // self.micro_batches_at(batch.step)):
                yield self._for_model(micro_batch._with_tree_mask())

    @property
    def needs_separation(self) -> bool:
        """Whether the model gets rows in which documents must not see each other."""
        return self.has_boundaries or (self.loader._style.padding_free and self.batch_size > 1)

    def _for_model(self, batch: Batch) -> Batch:
        unwanted = self._unwanted
        if self._is_hybrid and not self.needs_separation and preparation.of_model(self._model) is None:
            # Without their kernels, hybrids refuse even the boundary before a row's padding.
            unwanted = unwanted | BOUNDARY_FIELDS
        fields = {name: value for name, value in as_tensors(batch).items() if name not in unwanted}
        return batch._with_fields(with_mask_in_type_of(self._model, fields))

    def probe(self) -> Batch:
        """Returns a small batch of the run's form and ids, which is sure to have several documents in a row."""
        own_ids = row_at(self.loader._schedule.frozen(), 0)["input_ids"]
        return self._for_model(probe.batch_of(own_ids, self.loader._style, self.batch_size))
