"""Results on standard output, for people or as JSON."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .._util.text import one_line, record_place, visible

Row = tuple[str, Any]


def printable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return visible(text).encode(encoding, "backslashreplace").decode(encoding)


def printable_line(text: str) -> str:
    return printable(one_line(text))


def as_json(value: Any) -> str:
    """Returns a result as strict JSON, with null for NaN and the infinities, which it lacks."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))


def report(arguments: Namespace, result: Mapping[str, Any], rows: Iterable[Row]) -> None:
    if arguments.json:
        print(as_json(result))
    elif not arguments.quiet:
        shown = [(printable_line(label.replace("_", " ")), value) for label, value in rows if value is not None]
        width = max(len(label) for label, _ in shown)
        for label, value in shown:
            text = f"{value:,}" if isinstance(value, int) else str(value)
            print(f"{label:<{width}}  {printable_line(text)}".rstrip())


def report_table(arguments: Namespace, result: Mapping[str, Any], table: str) -> None:
    if arguments.json:
        print(as_json(result))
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
    return (("skipped", f"{record_place(path, line)}: {reason}") for path, line, reason in skipped)
