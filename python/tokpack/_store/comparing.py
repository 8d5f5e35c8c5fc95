"""Compares documents with each other and with other texts, with a display of the progress."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._util.notices import warn
from .._util.progress import showing
from ..errors import ArgumentError, ArgumentTypeError
from .columns import read_column
from .groups import Grouped

if TYPE_CHECKING:
    from .store import TokenStore

FEWEST_WORDS = 5


def sample_fingerprint(store: "TokenStore", count: int) -> str:
    """Returns the fingerprint of up to `count` documents, which are spread evenly."""
    sampled = np.arange(0, len(store), len(store) // count + 1, dtype=np.int64)
    return store._native.select(sampled).fingerprint()


def duplicates(documents: _native.Documents, progress: bool | None) -> NDArray[np.bool_]:
    if documents.preference_shape != "unpaired":
        return _repeats(documents, progress)
    labels = read_column(documents, "label").data
    is_duplicate = np.zeros(len(documents), bool)
    for alike in np.flatnonzero(labels), np.flatnonzero(~labels):
        is_duplicate[alike] = _repeats(documents.select(alike), progress)
    return is_duplicate


def _repeats(documents: _native.Documents, progress: bool | None) -> NDArray[np.bool_]:
    grouped = Grouped.of(documents)
    with showing("finding duplicates", progress):
        return grouped.for_each_document(_native.duplicates(grouped.documents, grouped.offsets))


def content_hashes(documents: _native.Documents, progress: bool | None) -> NDArray[np.uint64]:
    """Returns, for each document, a hash of its ids or of those of its whole group, as that is stored."""
    # A view that has lost some of a group's documents must still send the rest to the same side.
    whole = documents.without_selection() if documents.has_groups else documents
    grouped = Grouped.of(whole)
    with showing("hashing", progress):
        hashes = grouped.for_each_document(_native.content_hashes(grouped.documents, grouped.offsets))
    if whole is documents:
        return hashes
    by_id = np.empty_like(hashes)
    by_id[whole.document_ids()] = hashes
    return by_id[documents.document_ids()]


def overlaps(store: "TokenStore", needles: _native.Needles, progress: bool | None) -> NDArray[np.bool_]:
    with showing("finding overlaps", progress):
        found = needles.find_in(store._native, store._tokenizer.native)
    if store._native.has_groups:
        groups = store._native.group_ids()
        found = np.isin(groups, groups[found])
    return found


def add_texts(needles: _native.Needles, texts: Iterable[str]) -> None:
    if isinstance(texts, str | bytes | os.PathLike | Mapping) or not isinstance(texts, Iterable):
        raise ArgumentTypeError(
            f"texts must be a store or a list of strings, not a {type(texts).__name__}. Open a store with tokpack.open"
        )
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            raise ArgumentTypeError(f"text {number} is a {type(text).__name__}. Pass one string for each record")
        needles.add(text)


def add_store(needles: _native.Needles, texts: "TokenStore") -> None:
    if texts.has_loss_masks:
        warn(
            "these texts are chats, so their template's words count too: a system prompt that they share with the "
            "documents makes all of those overlap, and a short question cannot match. Pass the questions as strings"
        )
    needles.add_documents(texts._native, texts._tokenizer.native)


def check_enough(needles: _native.Needles, words: int) -> None:
    """Warns of the texts that were too short. Raises `ValueError` if there was none at all."""
    used, left_out = needles.counts()
    if not used + left_out:
        raise ArgumentError("there are no texts to look for")
    if left_out:
        warn(
            f"{left_out:,} of {used + left_out:,} texts have fewer than {min(words, FEWEST_WORDS)} words, and are left "
            "out, since they would match by chance"
        )
