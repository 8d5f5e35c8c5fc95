"""One self-contained HTML page about some documents. Everything from the data passes through `text`."""

import contextlib
import html
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from .._arguments import integer, require
from .._comparison import HEADER, cells, compare
from .._dataset import PackedDataset
from .._formats import IGNORED
from .._plan import quiet_pack
from .._publishing import published
from .._store import TokenStore
from ..errors import PlanError, StoreError
from . import charts, findings

SAMPLE_TOKENS, SAMPLE_DOCUMENTS, SAMPLE_ROWS = 400, 4, 2
# Of a long piece in a sample row, only its two ends are shown.
EDGE_TOKENS, MOST_PIECES = 40, 12
INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,"><title>{title} · tokpack</title><style>{style}</style></head>
<body><main><h1>{title}</h1>{body}</main></body></html>
"""


def text(value: object) -> str:
    return html.escape(INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], str(value)))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, row: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{text(cell)}</{tag}>" for cell in row) + "</tr>"

    return f'<div class="scrolls"><table>{line("th", header)}{"".join(line("td", row) for row in rows)}</table></div>'


def write_report(store: TokenStore, path: Path, seq_lens: Sequence[int] | None) -> list[str]:
    require("matplotlib", "report")
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"the report is a web page, so {path.name} must end in .html")
    if not store.counts["tokens"]:
        raise StoreError("there are no tokens to report on")
    chosen = sorted(integer("seq_len", each, least=1) for each in seq_lens) if seq_lens else _suitable_seq_lens(store)
    survey, results = findings.survey(store), compare(store, chosen)
    warnings = findings.warnings(store, survey)
    overflow = "dropped, since a chat should not be cut" if store.has_loss_masks else "split"
    quantiles = np.quantile(store.lengths, [0, 0.5, 0.9, 0.99, 1], method="lower")
    body = [
        _accounts(store, survey["trained_tokens"]),
        "<h2>Warnings</h2>",
        "".join(f'<p class="warning">{text(warning)}</p>' for warning in warnings) or "<p>Nothing stands out.</p>",
        "<h2>Lengths</h2>",
        charts.lengths(store.lengths),
        table(["shortest", "median", "90%", "99%", "longest"], [[f"{length:,}" for length in quantiles]]),
        f"<h2>Packing</h2><p>Documents longer than a row are {overflow}.</p>",
        charts.packing(results),
        table(HEADER, map(cells, results)),
        "<h2>Documents</h2><p><mark>Trained</mark> tokens are underlined and green;",
        '<span class="plain">untrained</span> ones are grey.</p>',
        *(
            _document(store, int(index))
            for index in np.unique(np.linspace(0, len(store) - 1, SAMPLE_DOCUMENTS).astype(int))
        ),
        *_rows(store, chosen[len(chosen) // 2]),
    ]
    style = resources.files(__package__).joinpath("page.css").read_text()
    title = text(Path(store.path).name if store.path else "Token data")
    with published(path) as draft:
        draft.write_text(PAGE.format(title=title, style=style, body="\n".join(body)), encoding="utf-8")
    return warnings


def _suitable_seq_lens(store: TokenStore) -> list[int]:
    most_fit = int(np.clip(np.ceil(np.log2(max(float(np.quantile(store.lengths, 0.9)), 1))), 8, 15))
    return [2 ** (most_fit + step) for step in (-1, 0, 1, 2)]


def _accounts(store: TokenStore, trained: int) -> str:
    counts = store.counts
    figures = [
        (counts["records"], "records read"),
        (counts["documents"], "documents"),
        (counts["tokens"], "tokens"),
        (trained, f"trained tokens ({trained / counts['tokens']:.1%})"),
    ]
    cards = "".join(f"<div><b>{number:,}</b>{label}</div>" for number, label in figures)
    notes = {
        name: count
        for name, count in counts.items()
        if name not in ("records", "documents", "tokens", "dropped", "trained_tokens")
    }
    details = {f"dropped: {reason}": count for reason, count in counts["dropped"].items()} | notes
    rows = [[name.replace("_", " "), f"{count:,}"] for name, count in details.items()]
    return f'<div class="cards">{cards}</div>' + (table(["on the way", "count"], rows) if rows else "")


def _runs(store: TokenStore, ids: Any, mask: Any) -> str:
    runs = store._decode_runs(ids, mask)
    return "".join(
        f"<mark>{text(run)}</mark>" if trained else f'<span class="plain">{text(run)}</span>' for trained, run in runs
    )


def _gap(tokens: int, what: str) -> str:
    return f'<span class="gap">{tokens:,} {what}</span>' if tokens > 0 else ""


def _document(store: TokenStore, index: int) -> str:
    ids, origin = store[index], store.origin(index)
    place = "" if origin is None else ", from {}, line {}".format(*origin)
    shown = _runs(store, ids[:SAMPLE_TOKENS], store.loss_mask(index)[:SAMPLE_TOKENS]) + _gap(
        len(ids) - SAMPLE_TOKENS, "more tokens"
    )
    caption = f"Document {index:,}: {len(ids):,} tokens{text(place)}"
    return f"<figure><figcaption>{caption}</figcaption><pre>{shown}</pre></figure>"


def _rows(store: TokenStore, seq_len: int) -> Iterable[str]:
    with contextlib.suppress(PlanError):
        dataset = PackedDataset(store, seq_len, plan=quiet_pack(store, seq_len))
        yield f"<h2>Packed rows of {seq_len:,}</h2>"
        yield "<p>Each box is a piece. Attention and positions begin anew at each join.</p>"
        for index in range(min(SAMPLE_ROWS, len(dataset))):
            row, pieces, boxes, at = dataset[index], dataset.plan[index], [], 0
            for document, start, end in pieces[:MOST_PIECES]:
                ids, mask = row["input_ids"][at : at + end - start], row["labels"][at : at + end - start] != IGNORED
                tail = max(len(ids) - EDGE_TOKENS, EDGE_TOKENS)
                shown = _runs(store, ids[:EDGE_TOKENS], mask[:EDGE_TOKENS]) + _gap(tail - EDGE_TOKENS, "tokens")
                shown += _runs(store, ids[tail:], mask[tail:])
                caption = f"document {document:,}, tokens {start:,} to {end:,}"
                boxes.append(f'<pre class="piece"><small>{caption}</small>{shown}</pre>')
                at += end - start
            padding = seq_len - sum(end - start for _, start, end in pieces)
            rest = _gap(len(pieces) - MOST_PIECES, "more pieces") + _gap(padding, "tokens of padding")
            yield f"<figure><figcaption>Row {index}</figcaption>{''.join(boxes)}{rest}</figure>"
