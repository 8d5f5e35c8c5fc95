"""What runs in the processes of `map` and `filter`. It imports no NumPy, so that they start fast."""

import json
import mmap
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

PARENT_CHECK_SECONDS = 0.2
SPAN_BYTES = 24

_decode = json.JSONDecoder().decode
_encode = json.JSONEncoder(separators=(",", ":")).encode
_function: Callable[[Any], Any] | None = None


class Chunk(NamedTuple):
    """Consecutive records of a dataset."""

    first: int
    paths: dict[int, str]
    spans: bytes
    """A file, a start and an end for each record, as 64-bit integers."""

    def records(self) -> int:
        return len(self.spans) // SPAN_BYTES

    def lines(self) -> Iterator[bytes]:
        numbers = iter(memoryview(self.spans).cast("q"))
        mapped_file = None
        content = None
        for file, start, end in zip(numbers, numbers, numbers, strict=True):
            if file != mapped_file or content is None:
                with open(self.paths[file], "rb") as opened:
                    content = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
                mapped_file = file
            yield content[start:end]


def parse(line: bytes) -> Any:
    return _decode(line.decode().strip("\ufeff \t\r\n"))


def start(parent: int) -> None:
    """Makes this worker leave Ctrl-C to its parent, and end when that parent is killed."""

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(PARENT_CHECK_SECONDS)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow_parent, daemon=True).start()


def run(folder: str, chunk: Chunk, is_map: bool) -> bool:
    """Runs the function on a chunk, and returns whether all went well.

    Results and errors come back in files, since a process killed within a large reply would hang the pool.
    `FIRST.at` always holds the current record, in case this process dies.
    """
    global _function
    stem = Path(folder, str(chunk.first))
    with open(stem.with_suffix(".at"), "r+b") as file:
        current = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
    try:
        if _function is None:
            _function = pickle.loads(Path(folder, "function").read_bytes())
        results: list[Any] = []
        for index, line in enumerate(chunk.lines()):
            current[0] = index
            result = _function(parse(line))
            if is_map and type(result) is not dict:
                if not isinstance(result, Mapping):
                    raise TypeError(f"the function must return a dict, not {type(result).__name__}")
                result = dict(result)
            results.append(_encode(result) if is_map else bool(result))
        output = "\n".join([*results, ""]).encode() if is_map else bytes(results)
        stem.with_suffix(".out").write_bytes(output)
    except BaseException:
        stem.with_suffix(".error").write_text(traceback.format_exc(), errors="backslashreplace")
        return False
    return True
