"""Flags that several commands share."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .._store import TokenStore


def add_store(parser: ArgumentParser) -> None:
    parser.add_argument(
        "store", metavar="STORE", help="a store, or another tool's token files: a prefix, file, folder or glob"
    )
    files = parser.add_argument_group("other tools' token files")
    files.add_argument("--dtype", help="the type of the ids, such as uint16, where the files do not tell it")
    files.add_argument("--eos-id", type=int, metavar="ID")
    files.add_argument("--bos-id", type=int, metavar="ID")
    files.add_argument(
        "--boundaries", choices=("auto", "stored", "scan"), help="default: stored ones where there are any"
    )


def open_store(arguments: Namespace) -> "TokenStore":
    from .._opening import open

    return open(arguments.store, **given(arguments, "dtype", "eos_id", "bos_id", "boundaries"))


def given(arguments: Namespace, *names: str) -> dict[str, Any]:
    """The flags that were passed, so that defaults have one home: the Python functions."""
    return {name: getattr(arguments, name) for name in names if getattr(arguments, name) is not None}


def add_packing(parser: ArgumentParser) -> None:
    parser.add_argument("--strategy", choices=("best-fit", "tight", "next-fit", "concat"), help="default: best-fit")
    parser.add_argument(
        "--overflow",
        choices=("auto", "split", "truncate", "terminate", "drop", "error"),
        help="for documents longer than --seq-len (default: drop chats, split text)",
    )
    parser.add_argument("--seed", help="an integer, or none to shuffle nothing (default: 0)")
    parser.add_argument("--max-documents", type=int, metavar="N", help="the most pieces in a row")
    parser.add_argument("--align", type=int, metavar="N", help="start each piece at a multiple of N")
    parser.add_argument("--window", type=int, metavar="N", help="pack N documents at a time")


def packing(arguments: Namespace) -> dict[str, Any]:
    options = given(arguments, "strategy", "overflow", "seed", "max_documents", "align", "window")
    if "seed" in options:
        options["seed"] = None if options["seed"].lower() == "none" else int(options["seed"])
    return options
