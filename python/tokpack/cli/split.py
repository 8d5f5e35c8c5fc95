"""Split stores into parts, such as one to train on and one to validate with

examples:
  tokpack split out/web --fractions 0.99 0.01 --output out/train out/validation
  tokpack split out/web --fractions 0.99 0.01 --similarity 0.8 --no-copy --output out/train out/validation
  tokpack split out/web --fractions 0.9 0.05 0.05 --by url --output out/train out/validation out/test

Equal documents are on one side, and none changes sides as the stores grow. With --similarity, a cluster goes where
its first document would, so it can change sides only if it gets another first one.
"""

import os
from argparse import ArgumentParser, Namespace

from .._util.storage import Url, destination, locate, size_of
from ..errors import ArgumentError
from .flags import add_saving, add_store, open_store
from .output import report


def add(parser: ArgumentParser) -> None:
    add_store(parser, several=True)
    parser.add_argument(
        "--fractions", required=True, nargs="+", type=float, metavar="F", help="the parts' shares, which must make 1"
    )
    parser.add_argument("--output", "-o", required=True, nargs="+", metavar="DIR", help="a folder for each part")
    add_saving(parser)
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="another gives other parts (default: 0)")
    together = parser.add_mutually_exclusive_group()
    together.add_argument(
        "--by", metavar="NAME", help="what stays together: content, record, index or a column (default: content)"
    )
    together.add_argument(
        "--similarity", type=float, metavar="S", help="keep documents together that are this similar, from 0.5 to 1"
    )


def run(arguments: Namespace) -> None:
    from .._store.comparing import content_hashes
    from .._store.splitting import Hashes, checked_shares

    outputs = arguments.output
    if len(checked_shares(arguments.fractions)) != len(outputs) or min(arguments.fractions) == 0:
        raise ArgumentError("--output takes one folder for each of the --fractions, and none of those can be 0")
    store = open_store(arguments)
    _check_outputs(outputs, store._native.roots)
    progress = not arguments.quiet
    by = arguments.by
    if arguments.similarity is not None:
        # The index of a cluster's first document would change whenever an earlier store grows. Its content does not.
        clusters = store.clusters(arguments.similarity, progress=progress)
        by = Hashes(content_hashes(store._native, progress)[clusters])
    parts = store.split(arguments.fractions, arguments.seed, by, progress=progress)
    if empty := [output for output, part in zip(outputs, parts, strict=True) if not len(part)]:
        raise ArgumentError(f"{empty[0]} would get none of the {len(store):,} documents. Give it a larger fraction")
    saved = dict.fromkeys(outputs, store.counts)
    # Folders that are taken come first. A refusal then leaves no new part beside an old one that overlaps it.
    for output, part in sorted(zip(outputs, parts, strict=True), key=lambda each: not _holds_a_store(each[0])):
        saved[output] = part.save(output, copy=arguments.copy, overwrite=arguments.overwrite, progress=progress).counts
    rows = [
        ("part", f"{output}: {own['documents']:,} documents, {own['tokens']:,} tokens") for output, own in saved.items()
    ]
    report(arguments, {"parts": [{"output": output, "counts": own} for output, own in saved.items()]}, rows)


def _check_outputs(outputs: list[str], sources: list[str]) -> None:
    """Raises `ValueError` if a part would replace another, or a store that the others have yet to be read from."""

    def place_of(path: str) -> str:
        location = destination("a store", path)
        return location if isinstance(location, Url) else os.path.realpath(location)

    taken = set(map(place_of, sources))
    for output in outputs:
        if place_of(output) in taken:
            raise ArgumentError(f"{output} is being split, or is named twice. Give each part a new folder")
        taken.add(place_of(output))


def _holds_a_store(path: str) -> bool:
    return size_of(locate(f"{path}/manifest.json")) is not None
