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
from numpy.typing import NDArray

from . import _native, _worker
from ._arguments import optional_integer
from ._progress import ProgressDisplay
from .errors import WorkerError

if TYPE_CHECKING:
    from ._jsonl import JsonlRecords

Function = Callable[[Any], Any]

STRETCHES_PER_WORKER = 16
MOST_STRETCH_RECORDS = 50_000
POLL_SECONDS = 0.1


def mapped(records: "JsonlRecords", function: Function, workers: int | None, progress: bool | None) -> str:
    with contextlib.closing(_results(records, function, workers, progress, is_map=True)) as results:
        return written(records.cache_dir, results)


def verdicts(
    records: "JsonlRecords", function: Function, workers: int | None, progress: bool | None
) -> NDArray[np.bool_]:
    with contextlib.closing(_results(records, function, workers, progress, is_map=False)) as results:
        return np.frombuffer(b"".join(results), np.bool_)


def written(cache_dir: str, batches: Iterable[bytes]) -> str:
    """Writes JSONL under a name that follows from its contents, so that ranks that all do so share one file."""
    folder, digest = Path(cache_dir, "maps"), hashlib.sha256()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as drafts:
        with open(draft := Path(drafts, "records"), "wb") as out:
            for batch in batches:
                digest.update(batch)
                out.write(batch)
            out.flush()
            os.fsync(out.fileno())
        if not (path := folder / f"{digest.hexdigest()[:32]}.jsonl").exists():
            draft.replace(path)
    return str(path)


def _results(
    records: "JsonlRecords", function: Function, workers: int | None, progress: bool | None, is_map: bool
) -> Any:
    """Yields each stretch's output, in order."""
    import cloudpickle
    from loky import ProcessPoolExecutor

    count = min(optional_integer("workers", workers, least=1) or _native.available_threads(), len(records))
    size = min(len(records) // (STRETCHES_PER_WORKER * max(count, 1)) + 1, MOST_STRETCH_RECORDS)
    stretches: Iterator[_worker.Stretch] = records._stretches(size)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".work-", dir=records.cache_dir)))
        (folder / "function").write_bytes(cloudpickle.dumps(function))
        display = stack.enter_context(
            contextlib.closing(ProgressDisplay(progress, "map" if is_map else "filter", "records"))
        )
        # A pool that loses a process kills the others, so only pools of one can tell whose record it was.
        idle = [ProcessPoolExecutor(1, initializer=_worker.start, initargs=(os.getpid(),)) for _ in range(count)]
        for pool in idle:
            stack.callback(pool.shutdown, wait=True, kill_workers=True)
        running: dict[Future[bool], tuple[Any, _worker.Stretch]] = {}
        finished: dict[int, int] = {}
        done = 0
        while done < len(records):
            while idle and (stretch := next(stretches, None)):
                (folder / f"{stretch.first}.at").write_bytes(bytes(8))
                running[idle[-1].submit(_worker.run, str(folder), stretch, is_map)] = idle[-1], stretch
                idle.pop()
            while done in finished:
                yield (folder / f"{done}.out").read_bytes()
                for extension in ("out", "at"):
                    (folder / f"{done}.{extension}").unlink()
                done += finished.pop(done)
            for future in wait(running, POLL_SECONDS, FIRST_COMPLETED).done:
                pool, stretch = running.pop(future)
                if future.exception() or not future.result():
                    raise _failure(records, folder / str(stretch.first), stretch.first) from future.exception()
                idle.append(pool)
                finished[stretch.first] = stretch.records()
            display.show(done, len(records))


def _failure(records: "JsonlRecords", stem: Path, first: int) -> WorkerError:
    path, line = records.origin(first + int(np.fromfile(stem.with_suffix(".at"), np.int64)[0]))
    if not stem.with_suffix(".error").exists():
        return WorkerError(f"{path}, line {line}: the worker died at this record. If memory ran out, use fewer workers")
    trace = stem.with_suffix(".error").read_text().rstrip()
    return WorkerError(f"{path}, line {line}: {trace.splitlines()[-1]}\n\nIn the worker:\n{trace}")
