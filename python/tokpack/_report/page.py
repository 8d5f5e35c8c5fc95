"""One self-contained HTML page about some documents. Everything from the data passes through `text`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._pack.comparison import HEADER, cells, compare, describe_saving, savings
from .._pack.overflow import may_have_prompts
from .._store import comparing
from .._store.store import TokenStore
from .._util.counts import row_length
from .._util.storage import Location
from ..errors import StoreError
from . import charts, findings, near_duplicates, samples
from .breakdown import Breakdown
from .markup import cards, check_page, message, table, text, write_page

BYTES_PER_TOKEN = '<p class="facts">Bytes per token are those of a sample, in which control tokens have no bytes.</p>'


def write_report(store: TokenStore, path: Location, seq_lens: Sequence[int] | None) -> list[str]:
    """Writes the HTML report on a store, and returns the warnings that it shows."""
    check_page(path)
    if not store.counts["tokens"]:
        raise StoreError("there are no tokens to report on", path=store.path, reason="no_documents")
    chosen = sorted(map(row_length, seq_lens)) if seq_lens else _suitable_seq_lens(store)
    is_duplicate = store.duplicates()
    clusters, is_near_duplicate = comparing.clusters(store, findings.SIMILARITY, None, None)
    is_near_duplicate &= ~is_duplicate
    survey = findings.survey(store, is_duplicate, is_near_duplicate)
    breakdown = Breakdown(store, is_duplicate)
    results = compare(store, chosen, {})
    warnings = findings.warnings(store, survey)
    too_long = "Documents longer than a row are split"
    if may_have_prompts(store, share_prefix=False):
        too_long = (
            f"{'Pairs' if store.has_pairs else 'Chats'} longer than a row need an overflow. Here they are dropped"
        )
    quantiles = np.quantile(store.lengths, [0, 0.5, 0.9, 0.99, 1], method="lower")
    body = [
        _tokenizer(store),
        cards(_figures(store, survey["trained_tokens"], breakdown)),
        BYTES_PER_TOKEN if breakdown.can_decode else "",
        _accounts(store),
        "<h2>Warnings</h2>",
        "".join(f'<p class="warning">{message(warning)}</p>' for warning in warnings) or "<p>Nothing stands out.</p>",
        *near_duplicates.section(store, clusters, is_duplicate, is_near_duplicate),
        *breakdown.by_file(),
        *breakdown.by_column(),
        "<h2>Lengths</h2>",
        charts.lengths(store.lengths),
        table(["shortest", "median", "90%", "99%", "longest"], [[f"{length:,}" for length in quantiles]]),
        f"<h2>Packing</h2><p>{too_long}.</p>",
        charts.packing(results),
        table(HEADER, map(cells, results), left=[1]),
        *(f'<p class="facts">{text(describe_saving(saving))}</p>' for saving in savings(store, chosen, {})),
        *samples.documents(store),
        *samples.rows(store, chosen[len(chosen) // 2]),
    ]
    write_page(path, Path(store.path).name if store.path else "Token data", body)
    return warnings


def _suitable_seq_lens(store: TokenStore) -> list[int]:
    """Returns powers of two around the first that holds 90% of the documents, or of the pairs."""
    lengths = store.lengths.reshape(-1, 2).sum(axis=1) if store.has_pairs else store.lengths
    # Longer chats cannot be split, so the largest of the four must hold them all.
    length = max(float(np.quantile(lengths, 0.9)), lengths.max() / 4 if store.has_loss_masks else 0, 1)
    exponent = int(np.clip(np.ceil(np.log2(length)), 8, 15))
    return [2 ** (exponent + step) for step in (-1, 0, 1, 2)]


def _tokenizer(store: TokenStore) -> str:
    unnamed = "not named, though the store has its files" if store._tokenizer_files() else "not known"
    facts = [
        f"Tokenizer: {store.tokenizer_name or unnamed}",
        store.tokenizer_revision and f"commit {store.tokenizer_revision[:7]}",
        store.vocab_size and f"{store.vocab_size:,} ids",
        store.eos_id is not None and f"EOS {store.eos_id}",
    ]
    return f'<p class="facts">{text(" · ".join(fact for fact in facts if fact))}</p>'


def _figures(store: TokenStore, trained: int, breakdown: Breakdown) -> list[tuple[float, str]]:
    counts = store.counts
    tokens = counts["tokens"]
    figures: list[tuple[float, str]] = [
        (counts["records"], "records read"),
        (counts["documents"], "documents"),
        (tokens, "tokens"),
    ]
    if store.has_pairs:
        figures.append((len(store) // 2, "pairs"))
    if store.has_loss_masks:
        figures.append((trained, f"trained tokens ({trained / tokens:.1%})"))
    repeated = breakdown.duplicate_tokens()
    figures.append((repeated, f"tokens in duplicates ({repeated / tokens:.1%})"))
    if breakdown.can_decode:
        figures.append((breakdown.bytes_per_token(np.arange(len(store))), "bytes per token"))
    return figures


def _accounts(store: TokenStore) -> str:
    counts: Mapping[str, Any] = store.counts
    shown_elsewhere = ["records", "documents", "tokens", "dropped", "trained_tokens", "unread_keys"]
    if store.has_pairs:
        shown_elsewhere.append("further_turns")
    notes = {name: count for name, count in counts.items() if name not in shown_elsewhere}
    details = {f"dropped: {reason}": count for reason, count in counts["dropped"].items()} | notes
    rows = [[name.replace("_", " "), f"{count:,}"] for name, count in details.items()]
    rows += [[f"unread key: {key}", f"{count:,}"] for key, count in counts.get("unread_keys", {}).items()]
    return table(["while tokenizing and filtering", "count"], rows, left=[0]) if rows else ""
