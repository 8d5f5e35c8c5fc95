"""Some of a store's documents and packed rows, as they are shown on its page."""

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._pack.comparison import pack_or_drop
from .._pack.dataset import PackedDataset
from .._pack.formats import IGNORE_INDEX
from .._store.showing import decoded_runs
from .._store.store import TokenStore
from .._util.text import counted, record_place
from ..errors import PlanError
from .markup import text

SAMPLE_TOKENS = 400
SAMPLE_DOCUMENTS = 4
SAMPLE_ROWS = 2
MAX_PIECES = 12
# Of a long piece in a sample row, only its two ends are shown.
EDGE_TOKENS = 40


def _runs(store: TokenStore, ids: Any, mask: Any) -> str:
    if not store.has_loss_masks:
        return "".join(text(run) for _, run in decoded_runs(store, ids, np.ones_like(mask)))
    runs = decoded_runs(store, ids, mask)
    return "".join(
        f"<mark>{text(run)}</mark>" if trained else f'<span class="plain">{text(run)}</span>' for trained, run in runs
    )


def _gap(count: int, noun: str, ending: str = "") -> str:
    return f'<span class="gap">{counted(count, noun)}{ending}</span>' if count > 0 else ""


def documents(store: TokenStore) -> Iterable[str]:
    """Yields the section that shows a few documents, from the first to the last."""
    yield "<h2>Documents</h2>"
    if store.has_loss_masks:
        yield "<p><mark>Trained</mark> tokens are underlined and green;"
        yield '<span class="plain">untrained</span> ones are grey.</p>'
    size = 2 if store.has_pairs else 1
    for first in size * np.unique(np.linspace(0, len(store) // size - 1, SAMPLE_DOCUMENTS).astype(int)):
        yield from (_document(store, index) for index in range(first, first + size))


def _name(store: TokenStore, index: int) -> str:
    """Returns a document's number, and how its answer is judged."""
    if store.has_pairs:
        return f"{index:,} ({'rejected' if index % 2 else 'chosen'})"
    if store._native.preference_shape:
        return f"{index:,} ({'good' if store.select([index]).column('label')[0] else 'bad'})"
    return f"{index:,}"


def _document(store: TokenStore, index: int) -> str:
    ids = store[index]
    mask = store.loss_mask(index)
    origin = store.origin(index)
    source = "" if origin is None else f", from {record_place(*origin)}"
    # A long prompt must not hide the answers that are judged.
    start = max(int(mask.argmax()) - SAMPLE_TOKENS // 2, 0) if store._native.preference_shape and len(ids) else 0
    end = start + SAMPLE_TOKENS
    shown = _gap(start, "token") + _runs(store, ids[start:end], mask[start:end]) + _gap(len(ids) - end, "more token")
    caption = f"Document {_name(store, index)}: {len(ids):,} tokens{text(source)}"
    return f"<figure><figcaption>{caption}</figcaption><pre>{shown}</pre></figure>"


def rows(store: TokenStore, seq_len: int) -> Iterable[str]:
    """Yields the section that shows the first packed rows, if there are any."""
    with contextlib.suppress(PlanError):
        dataset = PackedDataset(store, seq_len, plan=pack_or_drop(store, seq_len, {}))
        yield f"<h2>Packed rows of {seq_len:,}</h2>"
        yield "<p>Each box is a document, or a piece of one. Attention and positions begin anew in each.</p>"
        for index in range(min(SAMPLE_ROWS, len(dataset))):
            yield _row(dataset, index)


def _row(dataset: PackedDataset, index: int) -> str:
    store = dataset.documents
    row = dataset[index]
    pieces = dataset.plan[index]
    boxes = []
    offset = 0
    for document, start, end in pieces[:MAX_PIECES]:
        in_row = slice(offset, offset + end - start)
        offset = in_row.stop
        ids = row["input_ids"][in_row]
        mask = row["labels"][in_row] != IGNORE_INDEX
        tail = max(len(ids) - EDGE_TOKENS, EDGE_TOKENS)
        shown = _runs(store, ids[:EDGE_TOKENS], mask[:EDGE_TOKENS]) + _gap(tail - EDGE_TOKENS, "token")
        shown += _runs(store, ids[tail:], mask[tail:])
        caption = f"document {_name(store, document)}, tokens {start:,} to {end:,}"
        boxes.append(f'<pre class="piece"><small>{caption}</small>{shown}</pre>')
    padding = dataset.seq_len - sum(end - start for _, start, end in pieces)
    rest = _gap(len(pieces) - MAX_PIECES, "more piece") + _gap(padding, "token", " of padding")
    return f"<figure><figcaption>Row {index}</figcaption>{''.join(boxes)}{rest}</figure>"
