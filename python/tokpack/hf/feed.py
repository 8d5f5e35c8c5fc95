"""Fits a `Loader`'s batches to a transformers model."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._load.batch import Batch
from .._load.loader import Loader
from .._load.rows import BOUNDARY_FIELDS
from .._pack.trees import check_dense_size
from .._util.tensors import as_tensors
from ..errors import ArgumentError
from . import probe, sharing
from .models import accepts, has_convolutions, with_mask_in_type_of


class Feed:
    """A loader's micro-batches, in the form that a model needs. `Trainer` iterates this in place of a DataLoader."""

    def __init__(self, loader: Loader, model: Any, micro_batch_size: int) -> None:
        if loader._style.format != "hf":
            raise ArgumentError(f'transformers takes rows with format="hf", not {loader._style.format!r}')
        if loader._style.tree_mask:
            sharing.refuse_unfit_model(model, loader._seq_len, loader._style.tree_mask)
        if loader._style.tree_mask == "dense":
            check_dense_size(micro_batch_size, loader._seq_len)
        self._model = model
        self.loader = loader
        self.batch_size = micro_batch_size
        self.has_boundaries = any(
            dataset.separate_documents and dataset.plan.options["max_documents"] != 1
            for dataset in loader.datasets.values()
        )
        self._is_hybrid = has_convolutions(model)
        self._has_cache = hasattr(model, "config") and accepts(model, "use_cache")
        # Like transformers, it leaves out what the model cannot take. The check of the separation has the last word.
        self._unwanted = {name for name in (*BOUNDARY_FIELDS, "position_ids") if not accepts(model, name)}
        if self._is_hybrid and self.has_boundaries:
            # The recurrent kernels take their boundaries only within one flat row.
            loader._style = loader._style._replace(seq_idx=True, padding_free=True)

    def __len__(self) -> int:
        return len(self.loader) * self.loader._rank_rows // self.batch_size

    def __iter__(self) -> Iterator[Batch]:
        for batch in self.loader._without_tree_masks():
            for micro_batch in batch.micro_batches(self.batch_size):
                yield self._for_model(micro_batch._with_tree_mask())

    @property
    def needs_separation(self) -> bool:
        """Whether the model gets rows in which documents must not see each other."""
        return self.has_boundaries or (self.loader._style.padding_free and self.batch_size > 1)

    def _for_model(self, batch: Batch) -> Batch:
        unwanted = self._unwanted
        if self._is_hybrid and not self.needs_separation:
            # Without their kernels, hybrids refuse even the boundary before a row's padding.
            unwanted = unwanted | BOUNDARY_FIELDS
        fields = {name: value for name, value in as_tensors(batch).items() if name not in unwanted}
        if self._has_cache:
            # With a cache, transformers ignores the boundaries.
            fields["use_cache"] = False
        return batch._with_fields(with_mask_in_type_of(self._model, fields))

    def probe(self) -> Batch:
        """Returns a small batch of the run's form and ids, which is sure to have several documents in a row."""
        own_ids = next(iter(self.loader.datasets.values()))._hf_rows(np.zeros(1, np.int64))[0]
        return self._for_model(probe.batch_of(own_ids, self.loader._style, self.batch_size))
