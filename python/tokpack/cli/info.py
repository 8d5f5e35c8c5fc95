"""Describe stores, or say what is left of an unfinished one

examples:
  tokpack info out/web
  tokpack info out/web out/code
  tokpack info out/web --weight 0.7
  tokpack info out/web --skipped --json

With --json, each store has a line of its own.
"""

import shlex
from argparse import ArgumentParser, Namespace
from typing import Any

from .. import _native
from .._util.storage import locate, may_be_store
from ..errors import ArgumentError
from . import data_path as megatron
from .flags import add_store, open_store
from .output import Row, account_rows, report, skipped_rows

# The same facts as JSON, and as rows for people.
Description = tuple[dict[str, Any], list[Row]]


def add(parser: ArgumentParser) -> None:
    add_store(parser, several=True)
    parser.add_argument("--skipped", action="store_true", help="list every record that --on-error skip left out")
    parser.add_argument("--weight", type=float, help="this store's share of a Megatron blend, spread over its shards")


def run(arguments: Namespace) -> None:
    paths = list(dict.fromkeys(arguments.store))
    if len(paths) > 1 and arguments.weight is not None:
        raise ArgumentError("--weight is one store's share, so run the command for each store")
    # All are opened first, so that a mistake in the last leaves no half of a list.
    described = [_describe(arguments, path) for path in paths]
    is_for_people = not arguments.json and not arguments.quiet
    for path, (result, rows) in zip(paths, described, strict=True):
        report(arguments, {"store": path, **result}, rows)
        if len(paths) > 1 and is_for_people:
            print()
    if len(paths) > 1 and is_for_people:
        report(arguments, {}, _total([result for result, _ in described]))


def _total(results: list[dict[str, Any]]) -> list[Row]:
    finished = [result for result in results if result["finished"]]
    counts = [result["counts"] for result in finished]
    unfinished = len(results) - len(counts)
    tokenizers = {(result["tokenizer"], result["vocab_size"]) for result in finished if result["tokenizer"]}
    return [
        ("in all", f"{len(counts):,} stores" + (f", and {unfinished:,} unfinished" if unfinished else "")),
        *((name, sum(own[name] for own in counts)) for name in ("records", "documents", "tokens")),
        ("warning", "these stores name different tokenizers" if len(tokenizers) > 1 else None),
    ]


def _describe(arguments: Namespace, path: str) -> Description:
    job = _unfinished_job(path)
    if job is None or job["replaces_a_store"]:
        return _describe_store(arguments, path, job)
    rows = [
        ("store", f"{path} is unfinished; the same tokenize command finishes it"),
        ("units done", f"{job['units_done']:,}" + (f" of {job['units']:,}" if job["units"] else "")),
        ("bytes left", job["bytes_left"] if job["units"] else None),
    ]
    return {"finished": False, **job}, rows


def _unfinished_job(path: str) -> dict[str, Any] | None:
    """Returns how far the job at `path` has come, if there is one."""
    root = locate(path)
    return _native.unfinished(root) if may_be_store(root) else None


def _describe_store(arguments: Namespace, path: str, job: dict[str, Any] | None) -> Description:
    import numpy as np

    store = open_store(arguments, path)
    summary = store._native.summary
    quantiles = np.quantile(store.lengths if len(store) else [0], [0, 0.5, 0.99, 1], method="lower").tolist()
    lengths = dict(zip(("min", "median", "p99", "max"), quantiles, strict=True))
    facts = {
        "dtype": summary.get("dtype"),
        "tokenizer": store.tokenizer_name,
        "tokenizer_revision": store.tokenizer_revision,
        "engine": summary.get("engine"),
        "vocab_size": store.vocab_size,
        "eos_id": store.eos_id,
        "pad_id": store.pad_id,
        "fingerprint": store._native.known_fingerprint,
    }
    revisions = store._native.revision_sizes
    sources = [{"path": root, "revision": revision} for root, revision in store._native.pinned_sources]
    skipped = store.skipped() if arguments.skipped else []
    data_path = megatron.data_path(store, arguments.weight)
    warnings = megatron.warnings(store, path, arguments.weight)
    if job is not None:
        warnings.append(
            f"an append or overwrite is unfinished, with {job['units_done']:,} units done, which are not part of the "
            "store yet. The same tokenize command finishes it"
        )
    shards = store._native.megatron_prefixes
    result = {
        "data_path": data_path,
        "warnings": warnings,
        "finished": True,
        "counts": store.counts,
        "lengths": lengths,
        "has_loss_masks": store.has_loss_masks,
        "has_pairs": store.has_pairs,
        "columns": store.columns,
        "revisions": revisions,
        "sources": sources,
        **facts,
        "recipe": summary.get("recipe"),
        "prefixes": None if store.has_loss_masks or shards is None else store.prefixes,
        **({"skipped": skipped} if arguments.skipped else {}),
    }
    rows = [
        ("store", path),
        *(("view of", "{path}, revision {revision}".format(**source)) for source in sources),
        *account_rows(store.counts),
        ("lengths", ", ".join(f"{name} {length:,}" for name, length in lengths.items())),
        ("loss masks", "yes" if store.has_loss_masks else "no"),
        ("pairs", len(store) // 2 if store.has_pairs else None),
        ("columns", ", ".join(store.columns) or None),
        ("revisions", "; ".join(f"{count:,}" for count in revisions) + " documents" if len(revisions) > 1 else None),
        *((name, None if value is None else str(value)) for name, value in facts.items()),
        ("shards", len(shards or []) or None),
        ("Megatron", data_path and f"--data-path {shlex.join(data_path)}"),
        *(("warning", warning) for warning in warnings),
        *skipped_rows(skipped),
    ]
    return result, rows
