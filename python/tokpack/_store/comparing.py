"""Compares documents with each other, with a display of the progress."""

import numbers
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._tokenize import on_ray
from .._tokenize.running import checked_task
from .._util.arrays import Int64Array
from .._util.notices import warn
from .._util.progress import progress_bar, show_documents
from .._util.storage import Location, destination
from ..errors import ArgumentError, ArgumentTypeError
from ..options import StrPath
from .columns import check_name, read_column

if TYPE_CHECKING:
    from .store import TokenStore

# Below this, MinHash would name so many pairs that the search would no longer take linear time.
LOWEST_SIMILARITY = 0.5


def duplicates(documents: _native.Documents, progress: bool | None) -> NDArray[np.bool_]:
    """Returns a mask of the documents that repeat an earlier one."""
    with progress_bar("finding duplicates", progress):
        if documents.preference_shape != "unpaired":
            return _native.duplicates(documents)
        is_duplicate = np.zeros(len(documents), bool)
        for indices in _by_label(documents):
            is_duplicate[indices] = _native.duplicates(documents.select(indices))
        return is_duplicate


def clusters(
    store: "TokenStore", similarity: float, signatures: StrPath | None, progress: bool | None
) -> tuple[Int64Array, NDArray[np.bool_]]:
    """Returns the first document of each one's cluster, and a mask of the near duplicates."""
    documents = store._native
    similarity = checked_similarity(similarity)
    folder = None if signatures is None else destination("a folder of signatures", signatures)
    # It tells the lines of prompts. For text, loading it would take longer than a small search.
    needs_tokenizer = store._has_tokenizer and (store.has_loss_masks or store.has_pairs)
    tokenizer = store._tokenizer.native if needs_tokenizer else None
    with progress_bar("finding near duplicates", progress):
        if documents.preference_shape != "unpaired":
            return _native.clusters(documents, similarity, tokenizer, folder)
        firsts = np.zeros(len(documents), np.int64)
        for indices in _by_label(documents):
            own_firsts, _ = _native.clusters(documents.select(indices), similarity, tokenizer, folder)
            firsts[indices] = indices[own_firsts]
        return firsts, firsts != np.arange(len(documents))


def checked_similarity(similarity: Any) -> float:
    if isinstance(similarity, bool) or not isinstance(similarity, numbers.Real):
        raise ArgumentTypeError(f"similarity must be a number such as 0.8, not {similarity!r}")
    if not LOWEST_SIMILARITY <= float(similarity) <= 1:
        raise ArgumentError(f"similarity must be from {LOWEST_SIMILARITY} to 1, such as 0.8, and not {similarity!r}")
    return float(similarity)


def _by_label(documents: _native.Documents) -> Iterator[Int64Array]:
    """Yields the indices of the good answers and of the bad ones, which are never duplicates of each other."""
    labels = read_column(documents, "label").data
    yield np.flatnonzero(labels)
    yield np.flatnonzero(np.logical_not(labels))


def save_signatures(
    store: "TokenStore", path: StrPath, task: tuple[int, int] | None, executor: str, progress: bool | None
) -> None:
    """Does the work of `TokenStore.save_signatures`."""
    folder = destination("a folder of signatures", path)
    if executor not in ("threads", "ray"):
        raise ArgumentError(f'executor must be "threads" or "ray", not {executor!r}')
    if executor == "ray" and task is not None:
        raise ArgumentError("Ray shares out the work itself, so executor='ray' takes no task")
    with progress_bar("computing signatures", progress):
        if executor == "threads":
            _save_share(store, folder, (0, 1) if task is None else checked_task(task))
            return
        for done, count in on_ray.run_on_nodes(_save_share, store, folder):
            show_documents(len(store) * done // count, len(store))


def _save_share(store: "TokenStore", folder: Location, task: tuple[int, int]) -> None:
    documents = store._native
    parts = map(documents.select, _by_label(documents)) if documents.preference_shape == "unpaired" else [documents]
    for part in parts:
        _native.save_signatures(part, folder, *task)


def content_hashes(documents: _native.Documents, progress: bool | None) -> NDArray[np.uint64]:
    """Returns each document's hash of its ids or, for preference data, of its prompt."""
    with progress_bar("hashing", progress):
        if not documents.preference_shape:
            return _native.content_hashes(documents)
        return _native.prompt_hashes(documents).repeat(2 if documents.preference_shape == "preference" else 1)


def split_hashes(documents: _native.Documents, by: str, progress: bool | None) -> NDArray[np.uint64] | None:
    """Returns each document's hash of what `split(by=)` names, or None for `"index"`. A column of that name wins."""
    if by == "content":
        return content_hashes(documents, progress)
    if by == "index" and by not in documents.column_names:
        return None
    if by == "record" and by not in documents.column_names:
        with progress_bar("hashing", progress):
            return _native.content_hashes(documents)
    check_name(by, documents.column_names)
    hashes, nulls = _native.column_hashes(documents, by)
    if nulls:
        warn(f"{nulls:,} of {len(documents):,} documents have no {by!r}, and all of those go to one side")
    return hashes


def with_their_groups(documents: _native.Documents, lists: list[Int64Array]) -> list[Int64Array]:
    """Adds to each list of rising indices the other documents of its records, which have the same prompts."""
    if not documents.has_groups:
        return lists
    groups = documents.group_ids()
    return [np.flatnonzero(np.isin(groups, groups[indices])) for indices in lists]
