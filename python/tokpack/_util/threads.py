"""Work on several threads, for calls that release the GIL."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from .. import _native

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_ahead(function: Callable[[Item], Result], items: Iterable[Item], max_threads: int) -> Iterator[Result]:
    """Yields what `map` does, and works on up to `max_threads` further items meanwhile.

    `Executor.map` would take all items at once, and hold all results.
    """
    threads = min(_native.available_threads(), max_threads)
    if threads == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        running: collections.deque[Future[Result]] = collections.deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
