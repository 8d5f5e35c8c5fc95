"""Documents from ids that a caller holds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._util.arguments import boolean, optional_integer
from .._util.arrays import Flattened, Int64Array, flatten, int64, integers, name_of
from ..errors import ArgumentError
from ..options import MAX_LENGTH


def documents_in_memory(
    sequences: Any, offsets: Any, loss_masks: Any, eos_id: int | None, groups: Any, pairs: bool, borrow: bool = False
) -> _native.Documents:
    """Checks and copies the arguments of `TokenStore.from_tokens`.

    With `borrow`, the caller's own array of ids may be kept in place of a copy. That is for documents which are
    dropped before the caller can change it.
    """
    flat = flatten("sequences", sequences) if offsets is None else Flattened(sequences, int64("offsets", offsets))
    bounds = flat.offsets
    ids = integers("sequences", flat.values)
    if not flat.has_only_ids:
        _check_range(ids)
    may_be_the_callers = offsets is not None or getattr(sequences, "ndim", None) == 2
    if may_be_the_callers and not borrow:
        ids = ids.copy()
    masks = None if loss_masks is None else _mask_bytes(loss_masks, bounds, is_flat=offsets is not None)
    vocabulary = {"eos_id": optional_integer("eos_id", eos_id, maximum=MAX_LENGTH)}
    if boolean("pairs", pairs) and groups is not None:
        raise ArgumentError("each pair is a group already, so pairs=True takes no groups")
    group_offsets = None if groups is None else int64("groups", groups)
    return _native.Documents.in_memory(
        ids.view(np.uint8), name_of(ids.dtype), bounds, masks, group_offsets, pairs, vocabulary
    )


def _check_range(ids: NDArray[np.integer[Any]]) -> None:
    always_fits = ids.dtype.kind == "u" and ids.dtype.itemsize <= 2
    # One pass shows whether any id has the sign bit or too high a bit.
    if always_fits or 0 <= int(np.bitwise_or.reduce(ids)) <= MAX_LENGTH:
        return
    if ids.min() < 0:
        raise ArgumentError(f"sequences hold the negative id {ids.min()}. For untrained tokens, pass loss_masks")
    raise ArgumentError(f"sequences hold the id {ids.max()}, and ids go up to 2^31 - 1. Check their dtype")


def _mask_bytes(loss_masks: Any, bounds: Int64Array, is_flat: bool) -> NDArray[np.uint8]:
    masks, mask_bounds, _ = (
        Flattened(np.asarray(loss_masks), bounds) if is_flat else flatten("loss_masks", loss_masks, True)
    )
    if not np.array_equal(mask_bounds, bounds) or masks.ndim != 1:
        raise ArgumentError("loss_masks must have one entry for each token of each sequence")
    if masks.dtype != np.bool_ and not ((masks == 0) | (masks == 1)).all():
        raise ArgumentError("loss_masks must be booleans, or 0 and 1. From labels, pass labels != -100")
    return np.ascontiguousarray(masks, np.bool_).view(np.uint8)
