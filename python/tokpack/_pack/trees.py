"""The attention masks of rows in which documents share a prefix.

Such a row holds trees, laid out depth first, and its positions count along each path. So the positions alone say what
a token sees: a token is seen from its own place up to the next position that is no higher than its own.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._util.arguments import require
from .._util.arrays import Int64Array
from ..errors import ArgumentError

# As float32, that is 1 GiB.
MAX_DENSE_ENTRIES = 2**28
# The size of flex attention's blocks.
BLOCK = 128

Ends = NDArray[np.int32]


def subtree_ends(position_ids: Int64Array) -> Ends:
    """Returns, for each token, the first place in its row from which it is no longer seen."""
    flat = np.ascontiguousarray(position_ids, np.int64).ravel()
    return _native.subtree_ends(flat, position_ids.shape[-1]).reshape(position_ids.shape)


def starts_a_branch(position_ids: Int64Array) -> NDArray[np.bool_]:
    """Returns whether each token is the first of a document that goes on from another's prefix."""
    return (np.diff(position_ids, prepend=-1) <= 0) & (position_ids > 0)


def check_dense_size(row_count: int, seq_len: int) -> None:
    """Raises `ValueError` if the dense mask of that many rows is too large."""
    entries = row_count * seq_len**2
    if entries > MAX_DENSE_ENTRIES:
        raise ArgumentError(
            f"a dense mask for {row_count:,} rows of {seq_len:,} would take {entries / 2**28:.1f} GiB, and the limit "
            'is 1 GiB. Use Loader(mask="flex") with flex attention, or fewer or shorter rows'
        )


def dense_mask(position_ids: Int64Array) -> NDArray[np.float32]:
    """Returns what to add to the attention scores: `[1, queries, keys]` for each row.

    It has floats, since transformers' eager attention would add booleans as 0 and 1.
    """
    seq_len = position_ids.shape[-1]
    check_dense_size(position_ids.size // seq_len, seq_len)
    places = np.arange(seq_len, dtype=np.int32)
    is_seen = places[:, None] < subtree_ends(position_ids)[..., None, None, :]
    is_seen &= places[:, None] >= places
    return np.where(is_seen, np.float32(0), np.finfo(np.float32).min)


def block_mask(ends: Ends, device: Any = "cpu") -> Any:
    """Returns flex attention's `BlockMask` for these rows. Its cost grows with the blocks, and not with the scores."""
    torch = require("torch", "torch")
    row_count, seq_len = ends.shape
    # The last block is filled up with keys that nothing sees.
    padded = np.pad(ends, [(0, 0), (0, -seq_len % BLOCK)])
    by_block = padded.reshape(row_count, 1, 1, -1, BLOCK)
    keys = np.arange(by_block.shape[3])
    queries = keys[:, None]
    is_used = (keys <= queries) & (by_block.max(axis=-1) > queries * BLOCK)
    is_full = (keys < queries) & (by_block.min(axis=-1) >= (queries + 1) * BLOCK)

    def counts_and_indices(blocks: NDArray[np.bool_]) -> list[Any]:
        arrays = blocks.sum(axis=-1), np.argsort(~blocks, axis=-1, kind="stable")
        return [torch.from_numpy(array.astype(np.int32)).to(device) for array in arrays]

    ends_on_device = torch.from_numpy(padded).to(device)

    def sees(row: Any, head: Any, query: Any, key: Any) -> Any:
        return (key <= query) & (query < ends_on_device[row, key])

    mask = require("torch.nn.attention.flex_attention", "torch").BlockMask.from_kv_blocks(
        *counts_and_indices(is_used & ~is_full),
        *counts_and_indices(is_full),
        BLOCK_SIZE=BLOCK,
        mask_mod=sees,
        seq_lengths=(seq_len, seq_len),
    )
    mask.subtree_ends = ends
    # PyTorch's own method would leave behind the tensor that `sees` reads.
    mask.to = lambda device, non_blocking=False: block_mask(ends, device)
    return mask


def is_block_mask(value: Any) -> bool:
    return type(value).__name__ == "BlockMask"
