"""Describe a store, or say what is left of an unfinished one

examples:
  tokpack info out/web
  tokpack info out/web --skipped --json
"""

import json
import os
from argparse import ArgumentParser, Namespace

from .. import _native
from .._files import absolute
from .flags import add_store, open_store
from .output import account_rows, report, skipped_rows


def add(parser: ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("--skipped", action="store_true", help="list every record that --on-error skip left out")


def run(arguments: Namespace) -> None:
    root = absolute(arguments.store)
    is_open_job = os.path.isdir(root) and not os.path.exists(os.path.join(root, "manifest.json"))
    if is_open_job and (job := json.loads(_native.unfinished(root))):
        rows = [
            ("store", f"{arguments.store} is unfinished; the same tokenize command finishes it"),
            ("units done", f"{job['units_done']:,}" + (f" of {job['units']:,}" if job["units"] else "")),
            ("bytes left", job["bytes_left"] if job["units"] else None),
        ]
        report(arguments, {"finished": False, **job}, rows)
        return

    import numpy as np

    store = open_store(arguments)
    summary = json.loads(store._native.summary) or {}
    quantiles = np.quantile(store.lengths if len(store) else [0], [0, 0.5, 0.99, 1], method="lower").tolist()
    lengths = dict(zip(("min", "median", "p99", "max"), quantiles, strict=True))
    facts = {
        "dtype": summary.get("dtype"),
        "vocab_size": store.vocab_size,
        "eos_id": store.eos_id,
        "pad_id": store.pad_id,
        "fingerprint": store._native.known_fingerprint,
    }
    skipped = store.skipped() if arguments.skipped else []
    result = {
        "finished": True,
        "counts": store.counts,
        "lengths": lengths,
        "has_loss_masks": store.has_loss_masks,
        **facts,
        "recipe": summary.get("recipe"),
        "prefixes": store._native.prefixes,
        **({"skipped": skipped} if arguments.skipped else {}),
    }
    rows = [
        ("store", arguments.store),
        *account_rows(store.counts),
        ("lengths", ", ".join(f"{name} {length:,}" for name, length in lengths.items())),
        ("loss masks", "yes" if store.has_loss_masks else "no"),
        *((name, None if value is None else str(value)) for name, value in facts.items()),
        ("shards", len(store._native.prefixes or []) or None),
        *skipped_rows(skipped),
    ]
    report(arguments, result, rows)
