"""Save a store without its duplicates, or without what overlaps other texts

examples:
  tokpack filter out/web --duplicates --output out/web-unique
  tokpack filter out/web --overlaps evals/gsm8k.jsonl --field question --output out/web-clean
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from .._util.storage import Url, locate
from ..errors import ArgumentError
from .flags import add_store, open_store
from .output import account_rows, report

DEFAULT_WORDS = 13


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
    parser.add_argument("--words", type=int, metavar="N", help=f"the length of that run (default: {DEFAULT_WORDS})")
    parser.add_argument(
        "--field",
        action="append",
        help="a field to read in those data files; repeat it for several (default: all)",
    )


def run(arguments: Namespace) -> None:
    from .._store import comparing

    if not arguments.duplicates and not arguments.overlaps:
        raise ArgumentError("pass --duplicates, --overlaps or both")
    if not arguments.overlaps and (arguments.words is not None or arguments.field is not None):
        raise ArgumentError("--words and --field need --overlaps")
    store = open_store(arguments)
    progress = not arguments.quiet
    # They are read first, so that a mistake in them shows before the long work.
    words = DEFAULT_WORDS if arguments.words is None else arguments.words
    evaluations = [comparing.needles_of(texts, words, field) for texts, field in _evaluations(arguments)]
    if arguments.duplicates:
        store = store.filter(~store.duplicates(progress=progress), reason="duplicate")
    for needles in evaluations:
        store = store.filter(~comparing.overlaps(store, needles, progress), reason="overlap")
    counts = store.save(arguments.output, overwrite=arguments.overwrite, progress=progress).counts
    report(
        arguments, {"output": arguments.output, "counts": counts}, [("store", arguments.output), *account_rows(counts)]
    )


def _evaluations(arguments: Namespace) -> Iterator[tuple[object, list[str] | None]]:
    """Yields each store among `--overlaps`, and then all the data files there, each with the fields to read."""
    from .._store.opening import open

    stores = [path for path in arguments.overlaps if _is_store(path)]
    yield from ((open(path), None) for path in stores)
    if files := [locate(path) for path in arguments.overlaps if path not in stores]:
        yield files, arguments.field


def _is_store(path: str) -> bool:
    root = locate(path)
    if isinstance(root, Url):
        return any(name.endswith("/manifest.json") for name in root.objects()[0])
    return (root / "manifest.json").exists()
