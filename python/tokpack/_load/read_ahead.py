"""How many batches are under way at once."""

from collections.abc import Iterable

from .._store.store import TokenStore

# From a bucket, a batch takes two round trips whatever its size, so many must overlap. A built token takes 24 bytes.
TOKENS_AHEAD = 1 << 20
MOST_STEPS_AHEAD = 64


def steps_ahead(stores: Iterable[TokenStore], prefetch: int, rank_tokens: int) -> int:
    """Returns how many batches of that size to ask for, beyond the one that is taken next."""
    if prefetch and any(store._native.is_remote for store in stores):
        return max(prefetch, min(TOKENS_AHEAD // rank_tokens, MOST_STEPS_AHEAD))
    return prefetch
