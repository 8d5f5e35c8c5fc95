"""Shows users' text safely, in a terminal or a page."""

import re
from collections.abc import Container, Iterable, Sequence

# Control characters could steer a terminal, the overrides of direction could disguise what is shown,
# and lone surrogates cannot be encoded.
INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Returns `text` with an escape such as `\\x1b` for each character that should not be shown as itself."""
    return INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """Like `visible`, for a name or a message, in which a line break could pass for more of tokpack's output."""
    return visible(text).replace("\n", "\\n")


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, such as `1 row` or `2,048 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def record_place(path: object, number: int) -> str:
    """Says where a stored record came from. It goes by the file's name, since the file itself may be gone."""
    extensions = set(str(path).lower().rpartition("/")[2].split(".")[1:][-2:])
    if extensions & {"csv", "tsv", "xlsx", "xlsm", "parquet", "arrow"} and not extensions & {"jsonl", "txt"}:
        return f"{path}, row {number}"
    return f"{path}, {'record' if 'json' in extensions else 'line'} {number}"


def listed(names: Iterable[str], most: int = 5) -> str:
    """Returns the first few names in quotes, and how many others there are."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def suggestion(word: str, known: Iterable[str]) -> str:
    """Returns the end of a message that offers the closest known word, or nothing if none is close."""
    import difflib

    closest = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f". Did you mean {closest[0]!r}?" if closest else ""


def aligned(table: Sequence[Sequence[str]], left: Container[int] = ()) -> str:
    """Returns the cells in columns. Those whose numbers are in `left` hold words, and the others figures."""
    shown = [[one_line(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]

    def line(row: list[str]) -> str:
        cells = (cell.ljust(widths[at]) if at in left else cell.rjust(widths[at]) for at, cell in enumerate(row))
        return "  ".join(cells).rstrip()

    return "\n".join(map(line, shown))
