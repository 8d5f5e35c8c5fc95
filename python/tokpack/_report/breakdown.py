"""A store's figures by input file and by kept column."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._store.columns import Column, read_column
from .._store.store import TokenStore
from .._tokenize.held_out import common_folder
from .._util.arrays import Int64Array
from . import findings
from .markup import table, text

# A table has the groups with the most tokens, and one row for all the others.
MAX_GROUPS = 15
NUMBER_RANGES = 5
MAX_LABEL_CHARACTERS = 80
# A column of strings takes a Python object for each document.
MAX_COLUMN_DOCUMENTS = 1_000_000
# Bytes per token are measured by decoding, so on a sample of each group.
DECODED_DOCUMENTS = 300
DECODED_TOKENS_EACH = 10_000
STRETCH_TOKENS = 500

# The groups' names, and each document's index among them.
Groups = tuple[Sequence[str], NDArray[Any]]


class Breakdown:
    """Adds up a store's documents in groups."""

    def __init__(self, store: TokenStore, is_duplicate: NDArray[np.bool_]) -> None:
        self._store = store
        self._is_duplicate = is_duplicate
        self._control_ids = findings.control_ids(store)
        self.can_decode = bool(store._tokenizer_files())

    def duplicate_tokens(self) -> int:
        return int(self._store.lengths[self._is_duplicate].sum())

    def bytes_per_token(self, documents: Int64Array) -> float:
        """Returns the UTF-8 bytes of these documents' text for each of their tokens. Control tokens have no text."""
        lengths = self._store.lengths[documents]
        if len(documents) <= DECODED_DOCUMENTS:
            weights = lengths
        else:
            # One random token is drawn from each of so many equal stretches, and stands for its document.
            ends = lengths.cumsum()
            places = np.arange(DECODED_DOCUMENTS) + np.random.default_rng(0).random(DECODED_DOCUMENTS)
            tokens = (places / DECODED_DOCUMENTS * ends[-1]).astype(int)
            documents, weights = np.unique(documents[ends.searchsorted(tokens, "right")], return_counts=True)
        return float(np.average([self._bytes_per_token_of(index) for index in documents], weights=weights))

    def _bytes_per_token_of(self, document: int) -> float:
        ids = self._store[document]
        if len(ids) > DECODED_TOKENS_EACH:
            # From all over it, since the start of a long document is seldom like the rest.
            starts = np.linspace(0, len(ids) - STRETCH_TOKENS, DECODED_TOKENS_EACH // STRETCH_TOKENS).astype(int)
            ids = np.concatenate([ids[start : start + STRETCH_TOKENS] for start in starts])
        decoded = self._store._tokenizer.native.decode(ids[~np.isin(ids, self._control_ids)].tolist())
        return len(decoded.encode()) / max(len(ids), 1)

    def by_file(self) -> Iterator[str]:
        """Yields the section on input files, if the documents have any."""
        files, numbers = self._store._native.input_files()
        if not files:
            return
        folder = common_folder(files)
        names = [file.removeprefix(f"{folder}/") if folder else file for file in files]
        yield "<h2>By input file</h2>"
        if folder:
            yield f'<p class="facts">In {text(folder)}</p>'
        # Documents with no file have the number -1.
        yield self._table("file", np.arange(len(self._store)), (["(no file)", *names], numbers + 1))

    def by_column(self) -> Iterator[str]:
        """Yields a section for each kept column."""
        documents = np.arange(len(self._store))
        is_sample = len(documents) > MAX_COLUMN_DOCUMENTS
        if is_sample:
            documents = np.sort(np.random.default_rng(0).choice(len(documents), MAX_COLUMN_DOCUMENTS, replace=False))
        for name in self._store.columns:
            values = read_column(self._store._native.select(documents), name)
            yield f"<h2>By {text(name)}</h2>"
            if is_sample:
                yield f'<p class="facts">In a random sample of {len(documents):,} documents</p>'
            names, numbers = _groups_of(values)
            if len(documents) > MAX_GROUPS and np.bincount(numbers).max() == 1:
                yield "<p>No two documents have the same value.</p>"
            else:
                yield self._table(name, documents, (names, numbers))

    def _table(self, title: str, documents: Int64Array, groups: Groups) -> str:
        names, numbers = groups
        tokens = np.bincount(numbers, self._store.lengths[documents], len(names))
        used = np.flatnonzero(np.bincount(numbers))
        largest_first = used[np.argsort(-tokens[used], kind="stable")]
        shown = largest_first[: MAX_GROUPS - 1] if len(used) > MAX_GROUPS else used
        rows = [self._row(names[group], documents[numbers == group], tokens.sum()) for group in shown]
        if others := len(used) - len(shown):
            rows.append(self._row(f"{others:,} others", documents[~np.isin(numbers, shown)], tokens.sum()))
        header = [title, "documents", "tokens", "share", "in duplicates"]
        return table([*header, "bytes per token"] if self.can_decode else header, rows, left=[0])

    def _row(self, name: str, documents: Int64Array, all_tokens: float) -> list[str]:
        lengths = self._store.lengths[documents]
        tokens = int(lengths.sum())
        repeated = int(lengths[self._is_duplicate[documents]].sum())
        row = [name, f"{len(documents):,}", f"{tokens:,}", _share(tokens, all_tokens), _share(repeated, tokens)]
        if self.can_decode:
            row.append(f"{self.bytes_per_token(documents):.2f}" if tokens else "")
        return row


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else ""


def _groups_of(values: Column) -> Groups:
    """Groups a column by value or, for many numbers, by range. Nulls are a group of their own."""
    is_missing = np.ma.getmaskarray(values)
    if values.dtype.kind == "f":
        is_missing = is_missing | np.isnan(values.data)
    distinct, inverse, counts = np.unique(values.data[~is_missing], return_inverse=True, return_counts=True)
    if values.dtype.kind in "if" and len(distinct) >= MAX_GROUPS:
        firsts = _range_starts(counts)
        lasts = np.append(firsts[1:], len(distinct)) - 1
        ends = np.union1d(firsts, lasts)
        labels = dict(zip(ends, _labels(distinct[ends].tolist()), strict=True))
        names = [
            labels[first] if first == last else f"{labels[first]} to {labels[last]}"
            for first, last in zip(firsts, lasts, strict=True)
        ]
        inverse = firsts.searchsorted(inverse, "right") - 1
    else:
        names = _labels(distinct.tolist())
    numbers = np.full(len(values), len(names))
    numbers[~is_missing] = inverse
    return [*names, "(no value)"], numbers


def _range_starts(counts: Int64Array) -> Int64Array:
    """Cuts sorted values with these counts into ranges of about equal size. A value that fills one stands alone."""
    size = counts.sum() / NUMBER_RANGES
    starts = counts.cumsum().searchsorted(np.arange(NUMBER_RANGES) * size, "right")
    frequent = np.flatnonzero(counts >= size)
    starts = np.unique(np.concatenate([starts, frequent, frequent + 1]))
    return starts[starts < len(counts)]


def _labels(values: list[Any]) -> list[str]:
    """Returns short texts for distinct values. Floats get as many digits as it takes to tell them apart."""
    if not values or not isinstance(values[0], float):
        return [_shortened(str(value)) or "(empty)" for value in values]
    for digits in (4, 5, 6, 8, 12):
        labels = [f"{value:.{digits}g}" for value in values]
        if len(set(labels)) == len(labels):
            return labels
    return list(map(repr, values))


def _shortened(label: str) -> str:
    half = MAX_LABEL_CHARACTERS // 2
    return label if len(label) <= MAX_LABEL_CHARACTERS else f"{label[:half]}…{label[-half:]}"
