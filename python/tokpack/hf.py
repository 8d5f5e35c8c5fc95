"""For transformers' `Trainer` and PyTorch's `DataLoader`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ._arguments import choice
from ._batch import as_tensors, attention_fields, bounds_of

__all__ = ["Collator"]


class Collator:
    """Stacks rows in the `hf` format, and adds the four fields that keep flash attention within documents.

    It derives them from `position_ids`, since `Trainer` removes other keys from the rows before a collator sees them.
    It adds no `attention_mask`, which would let attention cross documents.
    """

    def __init__(self, return_tensors: str = "pt") -> None:
        self.return_tensors = choice("return_tensors", return_tensors, ("np", "pt"))

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        fields = {name: np.stack([row[name] for row in rows]) for name in ("input_ids", "labels", "position_ids")}
        fields |= attention_fields(bounds_of(fields["position_ids"]))
        return as_tensors(fields) if self.return_tensors == "pt" else fields
