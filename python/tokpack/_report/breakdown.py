"""A store's figures by input file and by kept column."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._store.columns import Column, read_column
from .._store.store import TokenStore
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
            # A document is drawn as often as a random token falls in it.
            ends = lengths.cumsum()
            tokens = np.random.default_rng(0).integers(ends[-1], size=DECODED_DOCUMENTS)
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
        folder = _common_folder(files)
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
            yield self._table(name, documents, _groups_of(values))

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


def _common_folder(files: Sequence[str]) -> str:
    """Returns the folder that holds all these paths or URLs, or nothing."""
    folder = files[0].rpartition("/")[0]
    while folder and not all(file.startswith(f"{folder}/") for file in files):
        folder = folder.rpartition("/")[0]
    return folder


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else ""


def _groups_of(values: Column) -> Groups:
    """Groups a column by value or, for many numbers, by range. Nulls are a group of their own."""
    is_missing = np.ma.getmaskarray(values)
    if values.dtype.kind == "f":
        is_missing = is_missing | np.isnan(values.data)
    distinct, inverse = np.unique(values.data[~is_missing], return_inverse=True)
    if values.dtype.kind in "if" and len(distinct) >= MAX_GROUPS:
        # Each range begins at a value that occurs, and has about as many documents as the others.
        firsts = np.unique(np.quantile(inverse, np.arange(NUMBER_RANGES) / NUMBER_RANGES, method="lower"))
        lasts = np.append(firsts[1:], len(distinct)) - 1
        names = [
            _range(distinct[first].item(), distinct[last].item()) for first, last in zip(firsts, lasts, strict=True)
        ]
        inverse = firsts.searchsorted(inverse, "right") - 1
    else:
        names = [_label(value) for value in distinct.tolist()]
    numbers = np.full(len(values), len(names))
    numbers[~is_missing] = inverse
    return [*names, "(no value)"], numbers


def _range(low: float, high: float) -> str:
    return _label(low) if low == high else f"{_label(low)} to {_label(high)}"


def _label(value: object) -> str:
    label = f"{value:.6g}" if isinstance(value, float) else str(value) or "(empty)"
    return label if len(label) <= MAX_LABEL_CHARACTERS else label[:MAX_LABEL_CHARACTERS] + "…"
