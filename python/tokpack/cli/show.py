"""Print one document, with its origin

examples:
  tokpack show out/web 0
  tokpack show out/web -1 --json
"""

from argparse import ArgumentParser, Namespace

from .flags import add_store, open_store
from .output import printable, report


def add(parser: ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("index", type=int, metavar="INDEX", help="from 0; a negative one counts from the end")


def run(arguments: Namespace) -> None:
    store, index = open_store(arguments), arguments.index
    ids, mask, origin = store[index].tolist(), store.loss_mask(index).tolist(), store.origin(index)
    text = store.decode(index) if store.tokenizer_path else None
    result = {"index": index, "origin": origin, "ids": ids, "loss_mask": mask, "text": text}
    rows = [("origin", origin and "{}, line {}".format(*origin)), ("tokens", len(ids))]
    report(arguments, result, rows)
    if not arguments.json and not arguments.quiet:
        print("\n" + printable(" ".join(map(str, ids)) if text is None else text))
