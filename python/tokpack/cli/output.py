"""Results on standard output, for people or as JSON."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .._util.text import visible

Row = tuple[str, Any]


def printable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return visible(text).encode(encoding, "backslashreplace").decode(encoding)


def report(arguments: Namespace, result: Mapping[str, Any], rows: Iterable[Row]) -> None:
    if arguments.json:
        print(json.dumps(result))
    elif not arguments.quiet:
        shown = [(label.replace("_", " "), value) for label, value in rows if value is not None]
        width = max(len(label) for label, _ in shown)
        for label, value in shown:
            text = f"{value:,}" if isinstance(value, int) else str(value)
            print(f"{label:<{width}}  {printable(text)}".rstrip())


def report_table(arguments: Namespace, result: Mapping[str, Any], table: str) -> None:
    if arguments.json:
        print(json.dumps(result))
    elif not arguments.quiet:
        print(printable(table))


def account_rows(counts: Mapping[str, Any]) -> Iterator[Row]:
    yield "records", counts["records"]
    yield "documents", counts["documents"]
    yield "dropped", sum(counts["dropped"].values())
    yield from ((f"  {reason}", count) for reason, count in counts["dropped"].items())
    for name, count in counts.items():
        if name not in ("records", "documents", "dropped"):
            yield name, count if isinstance(count, int) else json.dumps(count, ensure_ascii=False)


def skipped_rows(skipped: Iterable[tuple[str, int, str]]) -> Iterator[Row]:
    return (("skipped", f"{path}, line {line}: {reason}") for path, line, reason in skipped)
