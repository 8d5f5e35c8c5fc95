"""The user's own files and lines, behind an input that a filter or a function has made from them."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import TokpackError

if TYPE_CHECKING:
    from .._util.arrays import Int64Array


class Sources(NamedTuple):
    """Where each line of an input came from. Lines count from 0."""

    files: list[str]
    runs: "Int64Array"
    """A row for each run of consecutive lines: its first line in the input, its file, and its first line there."""

    @classmethod
    def of(cls, files: list[str], places: Iterable[tuple["Int64Array", "Int64Array"]]) -> "Sources":
        """Returns the sources of an input, given each line's file and line there, some at a time."""
        import numpy as np

        runs = [np.empty((0, 3), np.int64)]
        first = 0
        for in_files, lines in places:
            begins_a_run = np.append(True, (np.diff(in_files) != 0) | (np.diff(lines) != 1))
            starts = np.flatnonzero(begins_a_run)
            runs.append(np.stack([first + starts, in_files[starts], lines[starts]], axis=1))
            first += len(lines)
        return cls(files, np.concatenate(runs))

    def lookup(self, lines: Any) -> tuple[Any, Any]:
        """Returns the file and the line there, for one line of the input or an array of them."""
        run = self.runs[:, 0].searchsorted(lines, "right") - 1
        return self.runs[run, 1], self.runs[run, 2] + lines - self.runs[run, 0]


@contextlib.contextmanager
def remap_error_locations(path: str, sources: Sources | None) -> Iterator[None]:
    """Makes an error about a line of the input at `path` name the user's file and line instead."""
    try:
        yield
    except TokpackError as error:
        if sources is None or error.line is None or str(error.path) != path:
            raise
        file, line = sources.lookup(error.line - 1)
        own_path, own_line = sources.files[file], int(line) + 1
        place = re.compile(rf"{re.escape(path)}, (line|record) {error.line}\b")
        message = place.sub(lambda _: f"{own_path}, line {own_line}", str(error))
        raise type(error)(message, path=own_path, line=own_line, reason=error.reason) from None
