"""Save a store without its duplicates, or without what overlaps other texts

examples:
  tokpack filter out/web --duplicates --output out/web-unique
  tokpack filter out/web --overlaps evals/gsm8k.jsonl --field question --output out/web-clean
"""

import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from .._util.notices import warn
from .._util.storage import Url, locate
from ..errors import ArgumentError
from .flags import add_store, open_store
from .output import account_rows, report

if TYPE_CHECKING:
    from .._store.store import TokenStore


def add(parser: ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("--output", "-o", required=True, metavar="DIR", help="the new store's folder")
    parser.add_argument("--overwrite", action="store_true", help="replace a store that is there")
    parser.add_argument("--duplicates", action="store_true", help="leave out documents that equal an earlier one")
    parser.add_argument(
        "--overlaps",
        nargs="+",
        action="extend",
        default=[],
        metavar="EVAL",
        help="leave out documents that share a run of words with these stores or data files",
    )
    parser.add_argument("--words", type=int, metavar="N", help="the length of that run (default: 13)")
    parser.add_argument("--field", help="where the text is in those data files (default: text)")


def run(arguments: Namespace) -> None:
    if not arguments.duplicates and not arguments.overlaps:
        raise ArgumentError("pass --duplicates, --overlaps or both")
    if not arguments.overlaps and (arguments.words is not None or arguments.field is not None):
        raise ArgumentError("--words and --field need --overlaps")
    store = open_store(arguments)
    progress = not arguments.quiet
    with tempfile.TemporaryDirectory() as scratch:
        # They are opened first, so that a mistake in them shows before the long work.
        evaluations = list(_evaluations(arguments, store, Path(scratch)))
        if arguments.duplicates:
            store = store.filter(~store.duplicates(progress=progress), reason="duplicate")
        for texts in evaluations:
            words = {} if arguments.words is None else {"words": arguments.words}
            store = store.filter(~store.overlaps(texts, **words, progress=progress), reason="overlap")
    counts = store.save(arguments.output, overwrite=arguments.overwrite, progress=progress).counts
    report(
        arguments, {"output": arguments.output, "counts": counts}, [("store", arguments.output), *account_rows(counts)]
    )


def _evaluations(arguments: Namespace, store: "TokenStore", scratch: Path) -> Iterator["TokenStore"]:
    """Yields each store among `--overlaps`, and then one that is made of all the data files there."""
    from .._store.opening import open
    from .._tokenize.api import tokenize

    stores = [path for path in arguments.overlaps if _is_store(path)]
    yield from map(open, stores)
    if files := [path for path in arguments.overlaps if path not in stores]:
        if text_files := [path for path in files if path.lower().endswith(".txt")]:
            warn(
                f"{text_files[0]} is read as one text, so its short lines cannot match by themselves. "
                "For a question on each line, use JSONL"
            )
        yield tokenize(files, scratch / "texts", tokenizer=store._tokenizer, field=arguments.field, eos=False)


def _is_store(path: str) -> bool:
    root = locate(path)
    if isinstance(root, Url):
        return any(name.endswith("/manifest.json") for name in root.objects()[0])
    return (root / "manifest.json").exists()
