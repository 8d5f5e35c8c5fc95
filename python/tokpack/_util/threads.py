"""Work on several threads, for calls that release the GIL."""

import collections
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from .. import _native

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_ahead(function: Callable[[Item], Result], items: Iterable[Item], max_threads: int) -> Iterator[Result]:
    """Yields what `map` does, and works on up to `max_threads` further items meanwhile."""
    threads = min(_native.available_threads(), max_threads)
    if threads == 1:
        yield from map(function, items)
        return
    running: collections.deque[Future[Result]] = collections.deque()
    for item in items:
        running.append(_started(function, item))
        if len(running) > threads:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


def _started(function: Callable[[Item], Result], item: Item) -> Future[Result]:
    """Runs a call on a thread of its own. An executor would take no work once the main thread has ended."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function(item))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run).start()
    return future
