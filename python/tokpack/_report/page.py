"""One self-contained HTML page about some documents. Everything from the data passes through `text`."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._pack.comparison import HEADER, cells, compare
from .._pack.dataset import PackedDataset
from .._pack.formats import IGNORED
from .._pack.packing import decided_overflow, quiet_pack
from .._store.store import TokenStore
from .._util.counts import row_length
from .._util.storage import Location
from ..errors import PlanError, StoreError
from . import charts, findings
from .markup import cards, check_page, table, text, write_page

SAMPLE_TOKENS = 400
SAMPLE_DOCUMENTS = 4
SAMPLE_ROWS = 2
MAX_PIECES = 12
# Of a long piece in a sample row, only its two ends are shown.
EDGE_TOKENS = 40
OVERFLOW_WORDS = {"drop": "dropped, since a chat should not be cut", "split": "split"}


def write_report(store: TokenStore, path: Location, seq_lens: Sequence[int] | None) -> list[str]:
    check_page(path)
    if not store.counts["tokens"]:
        raise StoreError("there are no tokens to report on", path=store.path, reason="no_documents")
    chosen = sorted(map(row_length, seq_lens)) if seq_lens else _suitable_seq_lens(store)
    survey = findings.survey(store)
    results = compare(store, chosen, {})
    warnings = findings.warnings(store, survey)
    overflow = OVERFLOW_WORDS[decided_overflow("auto", store.has_loss_masks)]
    too_long = (
        "Pairs longer than a row are dropped" if store.has_pairs else f"Documents longer than a row are {overflow}"
    )
    quantiles = np.quantile(store.lengths, [0, 0.5, 0.9, 0.99, 1], method="lower")
    body = [
        _accounts(store, survey["trained_tokens"]),
        "<h2>Warnings</h2>",
        "".join(f'<p class="warning">{text(warning)}</p>' for warning in warnings) or "<p>Nothing stands out.</p>",
        "<h2>Lengths</h2>",
        charts.lengths(store.lengths),
        table(["shortest", "median", "90%", "99%", "longest"], [[f"{length:,}" for length in quantiles]]),
        f"<h2>Packing</h2><p>{too_long}.</p>",
        charts.packing(results),
        table(HEADER, map(cells, results)),
        "<h2>Documents</h2><p><mark>Trained</mark> tokens are underlined and green;",
        '<span class="plain">untrained</span> ones are grey.</p>',
        *_samples(store),
        *_rows(store, chosen[len(chosen) // 2]),
    ]
    write_page(path, Path(store.path).name if store.path else "Token data", body)
    return warnings


def _suitable_seq_lens(store: TokenStore) -> list[int]:
    """Returns powers of two around the first that holds 90% of the documents, or of the pairs."""
    lengths = store.lengths.reshape(-1, 2).sum(axis=1) if store.has_pairs else store.lengths
    length = max(float(np.quantile(lengths, 0.9)), 1)
    exponent = int(np.clip(np.ceil(np.log2(length)), 8, 15))
    return [2 ** (exponent + step) for step in (-1, 0, 1, 2)]


def _accounts(store: TokenStore, trained: int) -> str:
    counts: Mapping[str, Any] = store.counts
    figures = [
        (counts["records"], "records read"),
        (counts["documents"], "documents"),
        (counts["tokens"], "tokens"),
        (trained, f"trained tokens ({trained / counts['tokens']:.1%})"),
    ]
    notes = {
        name: count
        for name, count in counts.items()
        if name not in ("records", "documents", "tokens", "dropped", "trained_tokens", "unread_keys")
    }
    details = {f"dropped: {reason}": count for reason, count in counts["dropped"].items()} | notes
    rows = [[name.replace("_", " "), f"{count:,}"] for name, count in details.items()]
    rows += [[f"unread key: {key}", f"{count:,}"] for key, count in counts.get("unread_keys", {}).items()]
    return cards(figures) + (table(["on the way", "count"], rows) if rows else "")


def _runs(store: TokenStore, ids: Any, mask: Any) -> str:
    runs = store._decode_runs(ids, mask)
    return "".join(
        f"<mark>{text(run)}</mark>" if trained else f'<span class="plain">{text(run)}</span>' for trained, run in runs
    )


def _gap(tokens: int, what: str) -> str:
    return f'<span class="gap">{tokens:,} {what}</span>' if tokens > 0 else ""


def _samples(store: TokenStore) -> Iterable[str]:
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
    source = "" if origin is None else ", from {}, line {}".format(*origin)
    # A long prompt must not hide the answers that are judged.
    start = max(int(mask.argmax()) - SAMPLE_TOKENS // 2, 0) if store._native.preference_shape and len(ids) else 0
    end = start + SAMPLE_TOKENS
    shown = _gap(start, "tokens") + _runs(store, ids[start:end], mask[start:end]) + _gap(len(ids) - end, "more tokens")
    caption = f"Document {_name(store, index)}: {len(ids):,} tokens{text(source)}"
    return f"<figure><figcaption>{caption}</figcaption><pre>{shown}</pre></figure>"


def _rows(store: TokenStore, seq_len: int) -> Iterable[str]:
    with contextlib.suppress(PlanError):
        dataset = PackedDataset(store, seq_len, plan=quiet_pack(store, seq_len, {}))
        yield f"<h2>Packed rows of {seq_len:,}</h2>"
        yield "<p>Each box is a piece. Attention and positions begin anew at each join.</p>"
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
        mask = row["labels"][in_row] != IGNORED
        tail = max(len(ids) - EDGE_TOKENS, EDGE_TOKENS)
        shown = _runs(store, ids[:EDGE_TOKENS], mask[:EDGE_TOKENS]) + _gap(tail - EDGE_TOKENS, "tokens")
        shown += _runs(store, ids[tail:], mask[tail:])
        caption = f"document {_name(store, document)}, tokens {start:,} to {end:,}"
        boxes.append(f'<pre class="piece"><small>{caption}</small>{shown}</pre>')
    padding = dataset.seq_len - sum(end - start for _, start, end in pieces)
    rest = _gap(len(pieces) - MAX_PIECES, "more pieces") + _gap(padding, "tokens of padding")
    return f"<figure><figcaption>Row {index}</figcaption>{''.join(boxes)}{rest}</figure>"
