"""Save stores without their duplicates, or without what overlaps other texts

examples:
  tokpack filter out/web --duplicates --output out/web-unique
  tokpack filter out/web out/books --similarity 0.8 --no-copy --output out/clean
  tokpack filter out/web --overlaps evals/gsm8k.jsonl evals/mmlu --field question --output out/web-clean

Of documents that are alike, the first is kept. So name the store that you prefer first.
"""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from .._util.storage import locate
from ..errors import ArgumentError
from .flags import add_saving, add_store, open_store, share
from .output import account_rows, report

if TYPE_CHECKING:
    from .._store.store import TokenStore

DEFAULT_WORDS = 13


def add(parser: ArgumentParser) -> None:
    add_store(parser, several=True)
    parser.add_argument("--output", "-o", required=True, metavar="DIR", help="the new store's folder")
    add_saving(parser)
    parser.add_argument("--duplicates", action="store_true", help="leave out documents that equal an earlier one")
    parser.add_argument(
        "--similarity", type=float, metavar="S", help="also those that are this similar to one, from 0.5 to 1"
    )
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
    cluster = parser.add_argument_group("sharing out the work of --similarity")
    cluster.add_argument("--signatures", metavar="DIR", help="keep the MinHash signatures there, and reuse them")
    cluster.add_argument("--task", type=share, metavar="I/N", help="only sign share I, from 0, of N; then run without")
    cluster.add_argument("--executor", choices=["threads", "ray"], default="threads", help="ray signs on a Ray cluster")


def run(arguments: Namespace) -> None:
    from .._store.overlaps import Evaluations, mask_of

    _check(arguments)
    store = open_store(arguments)
    progress = not arguments.quiet
    # They are read first, so that a mistake in them shows before the long work.
    texts = {path: locate(path) for path in arguments.overlaps}
    words = DEFAULT_WORDS if arguments.words is None else arguments.words
    evaluations = Evaluations(texts, words, arguments.field) if texts else None
    if arguments.task is not None or arguments.executor == "ray":
        store.save_signatures(arguments.signatures, task=arguments.task, executor=arguments.executor, progress=progress)
    if arguments.task is not None:
        rows = [("signatures", f"{arguments.signatures}; once all tasks are done, run without --task")]
        return report(arguments, {"signatures": arguments.signatures, "finished": False}, rows)

    store = _without_duplicates(store, arguments)
    removed = {}
    if evaluations:
        found = evaluations.find_in(store, progress)
        removed = {
            path: len(indices) // (2 if store.has_pairs else 1) for path, indices in zip(texts, found, strict=True)
        }
        store = store.filter(~mask_of(len(store), *found), reason="overlap")
    counts = store.save(arguments.output, copy=arguments.copy, overwrite=arguments.overwrite, progress=progress).counts
    rows = [("store", arguments.output), *account_rows(counts)]
    rows += [("overlaps", f"{count:,} with {path}") for path, count in removed.items()]
    report(arguments, {"output": arguments.output, "counts": counts, "overlaps": removed}, rows)


def _check(arguments: Namespace) -> None:
    from .._store.comparing import checked_similarity

    if arguments.similarity is not None:
        checked_similarity(arguments.similarity)
    elif not arguments.duplicates and not arguments.overlaps:
        raise ArgumentError("pass --duplicates, --similarity or --overlaps")
    elif arguments.signatures is not None:
        raise ArgumentError("--signatures needs --similarity")
    if arguments.signatures and f"{locate(arguments.signatures)}/".startswith(f"{locate(arguments.output)}/"):
        raise ArgumentError("--signatures must be outside of --output, which holds only the store")
    if not arguments.overlaps and (arguments.words is not None or arguments.field is not None):
        raise ArgumentError("--words and --field need --overlaps")
    if (arguments.task is not None or arguments.executor == "ray") and arguments.signatures is None:
        raise ArgumentError("--task and --executor ray need --signatures, with a folder that all machines see")


def _without_duplicates(store: "TokenStore", arguments: Namespace) -> "TokenStore":
    """Counts exact and near duplicates apart."""
    if not arguments.duplicates and arguments.similarity is None:
        return store
    progress = not arguments.quiet
    is_unique = ~store.duplicates(progress=progress)
    unique = store.filter(is_unique, reason="duplicate")
    if arguments.similarity is None:
        return unique
    is_near = store.duplicates(arguments.similarity, signatures=arguments.signatures, progress=progress)
    return unique.filter(~is_near[is_unique], reason="near_duplicate")
