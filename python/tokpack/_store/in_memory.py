"""Documents from ids that a caller holds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._util.arguments import boolean, optional_integer
from .._util.arrays import Int64Array, flatten, int64, integers
from ..errors import ArgumentError
from ..options import MAX_LENGTH


def documents_in_memory(
    sequences: Any, offsets: Any, loss_masks: Any, eos_id: int | None, groups: Any, pairs: bool
) -> _native.Documents:
    """Checks and copies the arguments of `TokenStore.from_tokens`."""
    if offsets is None:
        flat, bounds = flatten("sequences", sequences)
    else:
        flat = sequences
        bounds = int64("offsets", offsets)
    ids = integers("sequences", flat)
    if ids.dtype.kind == "i" and ids.size and ids.min() < 0:
        raise ArgumentError(f"sequences hold the negative id {ids.min()}. For untrained tokens, pass loss_masks")
    if ids.dtype.itemsize > 2 and ids.size and ids.max() > MAX_LENGTH:
        raise ArgumentError(f"sequences hold the id {ids.max()}, and ids go up to 2^31 - 1. Check their dtype")
    masks = None if loss_masks is None else _mask_bytes(loss_masks, bounds, is_flat=offsets is not None)
    vocabulary = {"eos_id": optional_integer("eos_id", eos_id, maximum=MAX_LENGTH)}
    if boolean("pairs", pairs) and groups is not None:
        raise ArgumentError("each pair is a group already, so pairs=True takes no groups")
    group_offsets = None if groups is None else int64("groups", groups)
    return _native.Documents.in_memory(
        ids.view(np.uint8), ids.dtype.name, bounds, masks, group_offsets, pairs, vocabulary
    )


def _mask_bytes(loss_masks: Any, bounds: Int64Array, is_flat: bool) -> NDArray[np.uint8]:
    masks, mask_bounds = (np.asarray(loss_masks), bounds) if is_flat else flatten("loss_masks", loss_masks, True)
    if not np.array_equal(mask_bounds, bounds) or masks.ndim != 1:
        raise ArgumentError("loss_masks must have one entry for each token of each sequence")
    if masks.dtype != np.bool_ and not ((masks == 0) | (masks == 1)).all():
        raise ArgumentError("loss_masks must be booleans, or 0 and 1. From labels, pass labels != -100")
    return np.ascontiguousarray(masks, np.bool_).view(np.uint8)
