"""An iterator that outlives an error."""

from collections.abc import Callable, Generator
from typing import Any, TypeVar

Item = TypeVar("Item")


class RestartingGenerator(Generator[Item, None, None]):
    """Yields from `start()`, and after an error from a new `start()`, which must go on where the last one stood.

    A plain generator ends once it has raised. A loop that catches the error would take that for the end of the data.
    """

    def __init__(self, start: Callable[[], Generator[Item, None, None]]) -> None:
        self._start = start
        self._items = start()

    def send(self, value: None) -> Item:
        try:
            return next(self._items)
        except StopIteration:
            raise
        except BaseException:
            self._items = self._start()
            raise

    def throw(self, *error: Any) -> Item:
        return self._items.throw(*error)
