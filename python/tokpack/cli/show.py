"""Print a document or a sample of them, each with its origin and its trained tokens

examples:
  tokpack show out/web 0
  tokpack show out/chat -1 --json
  tokpack show out/chat --sample 5

Trained tokens stand between ⟦ and ⟧, and are green in a terminal. Of a pair, both sides are printed.
With --json, each document of a sample is on a line of its own.
"""

import json
import os
import random
import sys
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from .._util.arguments import integer
from .._util.text import record_place
from .flags import add_store, count, open_store
from .output import Row, printable, report

if TYPE_CHECKING:
    from .._store.store import TokenStore

GREEN = "\x1b[32m"
DIM = "\x1b[2m"
PLAIN = "\x1b[0m"


def add(parser: ArgumentParser) -> None:
    add_store(parser)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument(
        "index", type=count, nargs="?", metavar="INDEX", help="from 0; a negative one counts from the end"
    )
    which.add_argument("--sample", type=count, metavar="N", help="print N documents or pairs, drawn at random")
    parser.add_argument("--seed", type=int, default=0, help="for --sample (default: 0)")


def run(arguments: Namespace) -> None:
    store = open_store(arguments)
    if arguments.sample is None:
        _show(arguments, store, arguments.index)
        return
    size = 2 if store.has_pairs else 1
    wanted = min(integer("--sample", arguments.sample, minimum=1), len(store) // size)
    drawn = random.Random(arguments.seed).sample(range(0, len(store), size), wanted)
    for place, index in enumerate(sorted(drawn)):
        if place and not (arguments.json or arguments.quiet):
            print()
        _show(arguments, store, index)


def _show(arguments: Namespace, store: "TokenStore", index: int) -> None:
    result = _described(store, index)
    origin = result["origin"]
    shown = {"": result}
    if store.has_pairs:
        chosen = index % len(store) // 2 * 2
        shown = {"chosen": _described(store, chosen), "rejected": _described(store, chosen + 1)}
        result = result | {"side": list(shown)[index % 2], "pair": shown}

    rows: list[Row] = [("document", arguments.sample and index), ("origin", origin and record_place(*origin))]
    rows += [(f"{side} tokens".strip(), len(document["ids"])) for side, document in shown.items()]
    if store.columns:
        rows.append(("columns", json.dumps(result["columns"], ensure_ascii=False)))
    if store.has_loss_masks:
        rows += [(f"{side} trained".strip(), sum(document["loss_mask"])) for side, document in shown.items()]
    report(arguments, result, rows)
    if arguments.json or arguments.quiet:
        return
    for side, document in shown.items():
        print(f"\n{side}, document {document['index']:,}:" if side else "")
        if store.has_loss_masks:
            print("".join(_marked(span["text"], span["trained"]) for span in document["spans"]))
        else:
            print(printable("".join(span["text"] for span in document["spans"])))


def _described(store: "TokenStore", index: int) -> dict[str, Any]:
    from .._store.columns import rows_of
    from .._store.showing import decoded_runs

    ids = store[index]
    mask = store.loss_mask(index)
    document = {
        "index": index,
        "origin": store.origin(index),
        "ids": ids.tolist(),
        "loss_mask": mask.tolist(),
        "text": store.decode(index) if store.tokenizer_path else None,
        "spans": [{"trained": trained, "text": text} for trained, text in decoded_runs(store, ids, mask)],
    }
    if store.columns:
        [document["columns"]] = rows_of(store._native, [index])
    return document


def _marked(text: str, is_trained: bool) -> str:
    from .._store.showing import marked

    shown = printable(marked(text, is_trained))
    has_colour = not os.environ.get("NO_COLOR") and (sys.stdout.isatty() or os.environ.get("FORCE_COLOR"))
    return f"{GREEN if is_trained else DIM}{shown}{PLAIN}" if has_colour else shown
