"""Print one document, with its origin and its trained tokens

examples:
  tokpack show out/web 0
  tokpack show out/chat -1 --json

Trained tokens stand between ⟦ and ⟧, and are green in a terminal.
"""

import json
import os
import sys
from argparse import ArgumentParser, Namespace

from .flags import add_store, open_store
from .output import printable, report

GREEN = "\x1b[32m"
DIM = "\x1b[2m"
PLAIN = "\x1b[0m"


def add(parser: ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("index", type=int, metavar="INDEX", help="from 0; a negative one counts from the end")


def run(arguments: Namespace) -> None:
    from .._store.columns import rows_of

    store = open_store(arguments)
    index = arguments.index
    ids = store[index].tolist()
    mask = store.loss_mask(index).tolist()
    origin = store.origin(index)
    runs = store._decode_runs(store[index], store.loss_mask(index))
    spans = [{"trained": trained, "text": text} for trained, text in runs]
    text = store.decode(index) if store.tokenizer_path else None
    result = {"index": index, "origin": origin, "ids": ids, "loss_mask": mask, "text": text, "spans": spans}
    rows = [("origin", origin and "{}, line {}".format(*origin)), ("tokens", len(ids))]
    if store.columns:
        [result["columns"]] = rows_of(store._native, [index])
        rows.append(("columns", json.dumps(result["columns"], ensure_ascii=False)))
    report(arguments, result, [*rows, ("trained", sum(mask) if store.has_loss_masks else None)])
    if not arguments.json and not arguments.quiet:
        shown = (_marked(text, trained) for trained, text in runs)
        print("\n" + ("".join(shown) if store.has_loss_masks else printable("".join(text for _, text in runs))))


def _marked(text: str, is_trained: bool) -> str:
    # Brackets in the text itself must not pass for marks.
    text = text.replace("⟦", r"\u27e6").replace("⟧", r"\u27e7")
    shown = printable(f"⟦{text}⟧" if is_trained else text)
    has_colour = not os.environ.get("NO_COLOR") and (sys.stdout.isatty() or os.environ.get("FORCE_COLOR"))
    return f"{GREEN if is_trained else DIM}{shown}{PLAIN}" if has_colour else shown
