"""Fits a `Loader`'s batches to a transformers model."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._load.batch import Batch
from .._load.loader import Loader
from .._load.rows import BOUNDARY_FIELDS
from .._pack.dataset import PackedDataset
from .._store.store import TokenStore
from .._util.tensors import as_tensors
from ..errors import ArgumentError
from .separation import accepts, has_convolutions

# The documents of the batch that proves the separation, which fill two rows.
PROBE_LENGTHS = (29, 21, 14, 33, 19, 12)
PROBE_SEQ_LEN = 64


class Feed:
    """A loader's micro-batches, in the form that a model needs. `Trainer` iterates this in place of a DataLoader."""

    def __init__(self, loader: Loader, model: Any, micro_batch_size: int) -> None:
        if loader._style.format != "hf":
            raise ArgumentError(f'transformers takes rows with format="hf", not {loader._style.format!r}')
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
        for batch in self.loader:
            yield from map(self._for_model, batch.micro_batches(self.batch_size))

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
        return batch._with_fields(fields)

    def probe(self) -> Batch:
        """Returns a small batch of the run's form and ids, which is sure to have several documents in a row."""
        own_ids = next(iter(self.loader.datasets.values()))[0]["input_ids"]
        ids = np.resize(np.unique(own_ids), sum(PROBE_LENGTHS))
        store = TokenStore.from_tokens(ids, offsets=np.cumsum([0, *PROBE_LENGTHS]))
        loader = Loader.for_evaluation(
            PackedDataset(store, PROBE_SEQ_LEN, strategy="next-fit", seed=None),
            global_batch_size=min(self.batch_size, 2),
            dp_rank=0,
            dp_world_size=1,
            padding_free=self.loader._style.padding_free,
            seq_idx=self.loader._style.seq_idx,
        )
        return self._for_model(next(iter(loader)))
