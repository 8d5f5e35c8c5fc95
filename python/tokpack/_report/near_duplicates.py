"""The report's section on duplicates and their largest clusters."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from .._store.showing import decoded_runs
from .._store.store import TokenStore
from .._util.arrays import Int64Array
from .findings import SIMILARITY
from .markup import table

MAX_CLUSTERS = 10
EXCERPT_TOKENS = 24


def section(
    store: TokenStore, clusters: Int64Array, is_duplicate: NDArray[np.bool_], is_near_duplicate: NDArray[np.bool_]
) -> Iterator[str]:
    """Yields the section. `is_near_duplicate` marks no exact copy."""
    yield "<h2>Duplicates</h2>"
    is_repeated = is_duplicate | is_near_duplicate
    if not is_repeated.any():
        yield f"<p>No two documents are equal, or have a similarity of {SIMILARITY} or more.</p>"
        return
    kinds = {"exact": is_duplicate, f"near, at a similarity of {SIMILARITY}": is_near_duplicate}
    rows = [[kind, *_sizes(store, mask)] for kind, mask in kinds.items()]
    yield table(["duplicates", "documents", "tokens", "share"], rows, left=[0])

    firsts, repeats = np.unique(clusters[is_repeated], return_counts=True)
    largest = firsts[np.argsort(-repeats, kind="stable")[:MAX_CLUSTERS]].tolist()
    yield f"<p>They are in {len(firsts):,} {'cluster' if len(firsts) == 1 else 'clusters'}. The largest come first.</p>"
    rows = [[f"{first:,}", *_sizes(store, clusters == first), _excerpt(store, first)] for first in largest]
    yield table(["first document", "documents", "tokens", "share", "its text"], rows, left=[4])


def _sizes(store: TokenStore, mask: NDArray[np.bool_]) -> list[str]:
    tokens = int(store.lengths[mask].sum())
    return [f"{np.count_nonzero(mask):,}", f"{tokens:,}", f"{tokens / store.counts['tokens']:.1%}"]


def _excerpt(store: TokenStore, index: int) -> str:
    """Returns the start of what a document trains, since every chat begins with its template."""
    start = int(store.loss_mask(index).argmax()) if store.lengths[index] else 0
    ids = store[index][start:]
    shown = ids[:EXCERPT_TOKENS]
    words = "".join(run for _, run in decoded_runs(store, shown, np.ones(len(shown), bool))).split()
    return " ".join(words) + ("…" if len(ids) > len(shown) else "")
