"""Rows to a batch, where another library does the loading."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._pack.batch_rows import WITHOUT_CACHE, BatchRows, attention_fields, bounds_of, seq_idx_of
from .._pack.deferred_mask import DeferredMask, DictWithDeferredMask
from .._pack.formats import IGNORE_INDEX
from .._pack.trees import starts_a_branch
from .._util.arguments import boolean, choice
from .._util.arrays import Int64Array
from .._util.frameworks import accelerate_deals_out_to
from .._util.keywords import checked_kwargs
from .._util.tensors import as_array, as_tensors, is_tensor, to_device_of
from ..errors import ArgumentError
from ..options import ReturnTensors

ROW_FIELDS = ("input_ids", "labels", "position_ids")


class Collator:
    """Stacks rows in the `hf` format, and adds the fields that keep a model within their documents.

    It derives them from `position_ids`, since `Trainer` removes other keys from the rows before a collator sees them.
    It adds no `attention_mask`, which would let attention cross documents. Rows with a shared prefix get their own in
    place of those fields, which is built only if a model that is not prepared reads it.

    >>> rows = tokpack.PackedDataset(tokpack.TokenStore.from_tokens([[5, 6, 7], [8]]), 4)
    >>> tokpack.hf.Collator("np")([rows[0]])["cu_seq_lens_q"].tolist()
    [0, 3, 4]

    Args:
        return_tensors: `"pt"` for PyTorch's tensors, or `"np"` for NumPy's arrays.
        seq_idx: Add `seq_idx`, from which models with convolutions or recurrent layers take the boundaries.
            By default, a batch has it if one of its rows holds several documents.
        padding_free: Join the rows into one of `[1, tokens]`, without the segments at their ends that train nothing.
    """

    seq_idx: bool | None = None
    padding_free = False
    # A spawned worker cannot see who reads its batches, so this is noted when the collator is sent there.
    _dealt_out_to: int | None = None

    @checked_kwargs()
    def __init__(
        self, return_tensors: ReturnTensors = "pt", *, seq_idx: bool | None = None, padding_free: bool = False
    ) -> None:
        self.return_tensors = choice("return_tensors", return_tensors, ReturnTensors)
        self.seq_idx = None if seq_idx is None else boolean("seq_idx", seq_idx)
        self.padding_free = boolean("padding_free", padding_free)

    def __repr__(self) -> str:
        return f"Collator({self.return_tensors!r}, seq_idx={self.seq_idx}, padding_free={self.padding_free})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_dealt_out_to": accelerate_deals_out_to()}

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Returns the rows as one batch, to pass to the model.

        Raises `ValueError` if Accelerate would cut the batch up for several processes.
        """
        processes = self._dealt_out_to or accelerate_deals_out_to()
        if processes and processes > 1:
            raise ArgumentError(
                "Accelerate reads on one process and cuts each batch up for the others, which would break its "
                "cu_seq_lens. Set dispatch_batches=False, which Trainer takes as "
                "accelerator_config={'dispatch_batches': False}"
            )
        if "position_ids" not in rows[0]:
            raise ArgumentError(
                "these rows have no position_ids. Pass a PackedDataset or a stream in the hf format, and not to_hf(). "
                "If a Trainer has removed them, set remove_unused_columns=False"
            )
        fields: dict[str, Any] = {name: np.stack([row[name] for row in rows]) for name in ROW_FIELDS}
        if starts_a_branch(fields["position_ids"]).any() or _has_tree_mask(rows[0]):
            return self._trees(fields)
        if self.padding_free:
            fields = dict(zip(ROW_FIELDS, _without_padding(np.stack(list(fields.values()))), strict=True))
        bounds = bounds_of(fields["position_ids"])
        fields |= attention_fields(bounds)
        seq_idx = seq_idx_of(bounds, len(fields["input_ids"]))
        # Padding has segments too, but trains nothing.
        shares_rows = seq_idx[fields["labels"] != IGNORE_INDEX].any()
        if self.seq_idx or (self.seq_idx is None and shares_rows):
            fields["seq_idx"] = seq_idx
        fields |= WITHOUT_CACHE
        batch = as_tensors(fields) if self.return_tensors == "pt" else fields
        return _BatchWithWholeBounds(batch) if processes else batch

    def _trees(self, fields: dict[str, Any]) -> dict[str, Any]:
        if self.padding_free or self.seq_idx:
            raise ArgumentError(
                "padding_free and seq_idx are for kernels that take no mask, and share_prefix needs one"
            )
        fields |= {"attention_mask": DeferredMask(fields["position_ids"]), **WITHOUT_CACHE}
        return as_tensors(fields) if self.return_tensors == "pt" else DictWithDeferredMask(fields)


def _has_tree_mask(row: Mapping[str, Any]) -> bool:
    # Reading it from a dataset's own row would build it.
    return len(np.shape(getattr(row, "data", row).get("attention_mask", 0))) == 3


def _without_padding(arrays: Int64Array) -> Int64Array:
    """Returns ids, labels and positions as one long row. Each row ends with its last segment that has a target."""
    _, labels, position_ids = arrays
    bounds = bounds_of(position_ids)
    segments = seq_idx_of(bounds, len(labels))
    last_trained = np.where(labels != IGNORE_INDEX, segments, -1).max(axis=1, keepdims=True)
    ends = (segments <= last_trained).sum(axis=1)
    return BatchRows(arrays, bounds, ends).joined(arrays)


class _BatchWithWholeBounds(dict[str, Any]):
    """Derives `cu_seq_lens` again each time it is rebuilt.

    Even on one process, Accelerate cuts every tensor of a stream's batch to the batch size, and rebuilds the dict.
    """

    def __init__(self, fields: Any = ()) -> None:
        super().__init__(fields)
        position_ids = self.get("position_ids")
        if is_tensor(position_ids):
            bounds = to_device_of(position_ids, bounds_of(as_array(position_ids)))
            self.update(dict.fromkeys(self.keys() & {"cu_seq_lens_q", "cu_seq_lens_k"}, bounds))
