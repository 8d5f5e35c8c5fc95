"""What the pages have in common. Everything from the data passes through `text`."""

import html
import re
from collections.abc import Container, Iterable, Sequence
from importlib import resources
from pathlib import Path

from .._util.arguments import require
from .._util.atomic import atomic_write
from .._util.storage import Location
from .._util.text import visible
from ..errors import ArgumentError

# A longer cell may wrap, so that a table of paths fits a phone.
LONGEST_UNBROKEN = 16
PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,"><title>{title} · tokpack</title><style>{style}</style></head>
<body><main><h1>{title}</h1>{body}</main></body></html>
"""


def text(value: object) -> str:
    return html.escape(visible(str(value)))


def message(value: str) -> str:
    """Returns one of tokpack's messages, with what it has between backticks as code."""
    return re.sub("`([^`]+)`", r"<code>\1</code>", text(value))


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: Container[int] = ()) -> str:
    """Returns a table. The columns whose numbers are in `left` hold words, and the others figures."""

    def cell(tag: str, column: int, value: str) -> str:
        if column not in left:
            return f"<{tag}>{text(value)}</{tag}>"
        kind = "words long" if len(value) > LONGEST_UNBROKEN else "words"
        return f'<{tag} class="{kind}">{text(value)}</{tag}>'

    def line(tag: str, row: Sequence[str]) -> str:
        return "<tr>" + "".join(cell(tag, column, value) for column, value in enumerate(row)) + "</tr>"

    return f'<div class="scrolls"><table>{line("th", header)}{"".join(line("td", row) for row in rows)}</table></div>'


def cards(figures: Iterable[tuple[float, str]]) -> str:
    """Returns each number, large, above its label."""
    each = "".join(f"<div><b>{round(number, 2):,}</b>{label}</div>" for number, label in figures)
    return f'<div class="cards">{each}</div>'


def check_page(path: Location) -> None:
    """Raises what would keep a page from being written, before the work for it is done."""
    require("matplotlib", "report")
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise ArgumentError(f"the report is a web page, so {Path(path).name} must end in .html")


def write_page(path: Location, title: str, body: Iterable[str]) -> None:
    style = resources.files(__package__).joinpath("page.css").read_text()
    with atomic_write(path) as draft:
        draft.write_text(PAGE.format(title=text(title), style=style, body="\n".join(body)), encoding="utf-8")
