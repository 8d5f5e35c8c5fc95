"""Runs a function over a dataset's records in worker processes."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import _native
from .._util.arguments import optional_integer
from .._util.atomic import draft_folder
from .._util.progress import ProgressDisplay
from ..errors import WorkerError
from . import worker

if TYPE_CHECKING:
    from .dataset import JsonlDataset

Function = Callable[[Any], Any]

CHUNKS_PER_WORKER = 16
MAX_CHUNK_RECORDS = 50_000
POLL_SECONDS = 0.1


def write_cached(cache_dir: str, batches: Iterable[bytes]) -> str:
    """Writes JSONL under a name that follows from its contents, so that ranks that all do so share one file."""
    folder = Path(cache_dir, "maps")
    digest = hashlib.sha256()
    with draft_folder(folder / "records") as drafts:
        with open(drafts.draft, "wb") as out:
            for batch in batches:
                digest.update(batch)
                out.write(batch)
        path = folder / f"{digest.hexdigest()[:32]}.jsonl"
        if not path.exists():
            drafts.publish(path)
    return str(path)


def run_in_workers(
    records: "JsonlDataset", function: Function, workers: int | None, progress: bool | None, is_map: bool
) -> Any:
    """Runs a `map` or `filter` function over chunks of records in worker processes, and yields the output in order."""
    import cloudpickle
    from loky import ProcessPoolExecutor

    count = min(optional_integer("workers", workers, minimum=1) or _native.available_threads(), len(records))
    size = min(len(records) // (CHUNKS_PER_WORKER * max(count, 1)) + 1, MAX_CHUNK_RECORDS)
    chunks: Iterator[worker.Chunk] = records._chunks(size)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".work-", dir=records.cache_dir)))
        (folder / "function").write_bytes(cloudpickle.dumps(function))
        display = stack.enter_context(
            contextlib.closing(ProgressDisplay(progress, "map" if is_map else "filter", "records"))
        )
        # A pool that loses a process kills the others, so only pools of one can tell whose record it was.
        idle = [ProcessPoolExecutor(1, initializer=worker.start, initargs=(os.getpid(),)) for _ in range(count)]
        for pool in idle:
            stack.callback(pool.shutdown, wait=True, kill_workers=True)
        running: dict[Future[bool], tuple[Any, worker.Chunk]] = {}
        finished: dict[int, int] = {}
        done = 0
        while done < len(records):
            while idle and (chunk := next(chunks, None)):
                (folder / f"{chunk.first}.at").write_bytes(bytes(8))
                pool = idle.pop()
                future = pool.submit(worker.run, str(folder), chunk, is_map)
                running[future] = pool, chunk
            while done in finished:
                yield (folder / f"{done}.out").read_bytes()
                for extension in ("out", "at"):
                    (folder / f"{done}.{extension}").unlink()
                done += finished.pop(done)
            for future in wait(running, POLL_SECONDS, FIRST_COMPLETED).done:
                pool, chunk = running.pop(future)
                records._check(chunk.paths)
                if future.exception() or not future.result():
                    raise _failure(records, folder / str(chunk.first), chunk.first) from future.exception()
                idle.append(pool)
                finished[chunk.first] = chunk.records()
            display.show(done, len(records))


def _failure(records: "JsonlDataset", stem: Path, first: int) -> WorkerError:
    """Returns the error for a chunk that failed, from the files that its worker left."""
    within_stretch = int(np.fromfile(stem.with_suffix(".at"), np.int64)[0])
    path, line = records.origin(first + within_stretch)
    if not stem.with_suffix(".error").exists():
        return WorkerError(
            f"{path}, line {line}: the worker died at this record. If memory ran out, use fewer workers",
            path=path,
            line=line,
            reason="worker_died",
        )
    # A line that cannot be parsed is no fault of the function. Reading it here raises its own error.
    _ = records[first + within_stretch]
    trace = stem.with_suffix(".error").read_text().rstrip()
    return WorkerError(
        f"{path}, line {line}: {trace.splitlines()[-1]}\n\nIn the worker:\n{trace}",
        path=path,
        line=line,
        reason="function_raised",
    )
