"""Checks the separation once for each model, on a small batch that is made for it."""

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from .. import Batch, Loader, PackedDataset, TokenStore
from .._pack.batch_rows import BatchStyle
from .._util.arrays import Int64Array
from ..options import TreeMask
from . import models
from .separation import check_separation

# The documents of the batch, which fill two rows.
LENGTHS = (29, 21, 14, 33, 19, 12)
SEQ_LEN = 64
# For trees, they are taken two by two, and each two begin with this many tokens in common.
PREFIX = 6
# A batch of mere padding has one id, so the lowest ones are always used too.
LOWEST_IDS = 8

# For each model, the kinds of mask and of attention under which it needs no further check.
_checked: WeakKeyDictionary[Any, set[tuple[Any, ...]]] = WeakKeyDictionary()


def batch_of(known_ids: Int64Array, style: BatchStyle, row_count: int) -> Batch:
    """Returns a batch of that style and of those ids, which is sure to have several documents in a row."""
    ids = np.resize(np.union1d(known_ids, np.arange(LOWEST_IDS)), sum(LENGTHS))
    sequences = np.split(ids, np.cumsum(LENGTHS[:-1]))
    has_trees = style.tree_mask is not None
    if has_trees:
        for first, second in zip(sequences[::2], sequences[1::2], strict=True):
            second[:PREFIX] = first[:PREFIX]
    masks = [np.arange(length) >= PREFIX for length in LENGTHS]
    store = TokenStore.from_tokens(sequences, loss_masks=masks, pairs=has_trees)
    loader = Loader.for_evaluation(
        PackedDataset(store, SEQ_LEN, strategy="next-fit", seed=None, share_prefix=has_trees),
        global_batch_size=min(row_count, 2),
        dp_rank=0,
        dp_world_size=1,
        padding_free=style.padding_free,
        seq_idx=style.seq_idx,
        mask=style.tree_mask or "dense",
    )
    batch: Batch = next(iter(loader))
    return batch


def check_once(model: Any, mask: TreeMask | None, make_batch: Callable[[], Mapping[str, Any]] | None) -> None:
    """Runs `check_separation`, unless the model has passed it. Without `make_batch`, the model is taken to pass."""
    core = next((module for module in model.modules() if hasattr(module, "config")), model)
    checked = _checked.setdefault(core, set())
    setting = mask, getattr(models.config_of(model), "_attn_implementation", None)
    if setting not in checked and make_batch is not None:
        check_separation(model, make_batch())
    checked.add(setting)
