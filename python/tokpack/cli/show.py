"""Print one document, with its origin and its trained tokens

examples:
  tokpack show out/web 0
  tokpack show out/chat -1 --json

Trained tokens stand between ⟦ and ⟧, and are green in a terminal. Of a pair, both sides are printed.
"""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from .flags import add_store, count, open_store
from .output import Row, printable, report

if TYPE_CHECKING:
    from .._store.store import TokenStore

GREEN = "\x1b[32m"
DIM = "\x1b[2m"
PLAIN = "\x1b[0m"


def add(parser: ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("index", type=count, metavar="INDEX", help="from 0; a negative one counts from the end")


def run(arguments: Namespace) -> None:
    store = open_store(arguments)
    result = _described(store, arguments.index)
    origin = result["origin"]
    shown = {"": result}
    if store.has_pairs:
        chosen = arguments.index % len(store) // 2 * 2
        shown = {"chosen": _described(store, chosen), "rejected": _described(store, chosen + 1)}
        result = result | {"side": list(shown)[arguments.index % 2], "pair": shown}

    rows: list[Row] = [("origin", origin and "{}, line {}".format(*origin))]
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

    ids = store[index]
    mask = store.loss_mask(index)
    document = {
        "index": index,
        "origin": store.origin(index),
        "ids": ids.tolist(),
        "loss_mask": mask.tolist(),
        "text": store.decode(index) if store.tokenizer_path else None,
        "spans": [{"trained": trained, "text": text} for trained, text in store._decode_runs(ids, mask)],
    }
    if store.columns:
        [document["columns"]] = rows_of(store._native, [index])
    return document


def _marked(text: str, is_trained: bool) -> str:
    # Brackets in the text itself must not pass for marks.
    text = text.replace("⟦", r"\u27e6").replace("⟧", r"\u27e7")
    shown = printable(f"⟦{text}⟧" if is_trained else text)
    has_colour = not os.environ.get("NO_COLOR") and (sys.stdout.isatty() or os.environ.get("FORCE_COLOR"))
    return f"{GREEN if is_trained else DIM}{shown}{PLAIN}" if has_colour else shown
