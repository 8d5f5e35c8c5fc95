"""Runs shares of work as Ray tasks. They are the tasks of a job array, so they meet only in the output folder."""

from collections.abc import Callable, Iterator
from typing import Any

from .. import _native
from .._util.arguments import require
from .._util.progress import ProgressDisplay
from ..errors import ArgumentError, TokpackError, WorkerError
from .chat_templates import as_text
from .job import Job
from .tokenizer import Tokenizer

MAX_TASK_THREADS = 8
# Each task loads the tokenizer, so there are only enough of them to even out the work.
TASKS_PER_SLOT = 8
MAX_RETRIES = 3
POLL_SECONDS = 0.2


def run(job: Job, threads: int | None, display: ProgressDisplay) -> dict[str, Any]:
    """Plans the job here, has Ray write its units, and finishes it here. Returns what `Job.run` does."""
    ray = require("ray", "ray")
    planned = job.run(ProgressDisplay(False), task=(0, 0))
    if planned["is_finished"]:
        return planned
    # It is slow to import, and most jobs have no use for it.
    from .local_ray import connected

    with connected(ray):
        written = _run_tasks(ray, job._replace(options=job.options | {"units": planned["units"]}), threads, display)
    result = job.run(ProgressDisplay(False))
    # The last run takes the tasks' units for reused ones.
    result["progress"]["units_written"] += written
    result["progress"]["units_reused"] -= written
    return result


def _run_tasks(ray: Any, job: Job, threads: int | None, display: ProgressDisplay) -> int:
    """Runs the shares to their end, and returns how many units were written."""
    cores = _cores_of_nodes(ray)
    threads = threads or min([MAX_TASK_THREADS, *cores])
    if threads > max(cores, default=threads):
        raise ArgumentError(f"threads is {threads}, and no node of the cluster has more than {max(cores)} CPUs")
    left = _native.unfinished(job.root) or {"units": 0}
    count = min(left["units"], TASKS_PER_SLOT * max(sum(each // threads for each in cores), 1))
    written = done_bytes = tokens = 0
    for results in _results(ray, _run_share, (_with_its_files(job), threads), count, threads):
        written += sum(result["progress"]["units_written"] for result in results)
        done_bytes += sum(result["progress"]["bytes"] for result in results)
        tokens += sum(result["counts"]["tokens"] for result in results)
        display.show(done_bytes / 1e6, max(left["bytes_left"], done_bytes) / 1e6, f"{tokens:,} tokens")
    return written


def run_on_nodes(work: Callable[..., None], *arguments: Any) -> Iterator[tuple[int, int]]:
    """Calls `work(*arguments, task)` for each share, with a whole node. Yields how many are done, and of how many."""
    ray = require("ray", "ray")
    from .local_ray import connected

    with connected(ray):
        cores = _cores_of_nodes(ray) or [1]
        count = TASKS_PER_SLOT * len(cores)
        done = 0
        for results in _results(ray, work, arguments, count, min(cores)):
            done += len(results)
            yield done, count


def _cores_of_nodes(ray: Any) -> list[int]:
    return [int(node["Resources"]["CPU"]) for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]


def _results(
    ray: Any, work: Callable[..., Any], arguments: tuple[Any, ...], count: int, cpus: int
) -> Iterator[list[Any]]:
    """Calls `work(*arguments, task)` for each of `count` shares. Yields any new results, several times a second."""
    shared = ray.put(arguments)
    # Ray retries a task whose worker is lost, and never one that has returned or raised.
    task = ray.remote(num_cpus=cpus, max_retries=MAX_RETRIES)(_result_or_error)
    pending = [task.remote(work, shared, (index, count)) for index in range(count)]
    try:
        while pending:
            ready, pending = ray.wait(pending, timeout=POLL_SECONDS)
            results = ray.get(ready)
            for result in results:
                if isinstance(result, Exception):
                    raise result
            yield results
    except ray.exceptions.RayError as error:
        raise WorkerError(
            f"Ray could not run a task: {error}. The same call continues from the work that is done",
            reason="worker_died",
        ) from error
    finally:
        for each in pending:
            ray.cancel(each)


def _with_its_files(job: Job) -> Job:
    """Returns a job for which the nodes need neither the tokenizer's folder nor the template's file."""
    if job.tokenizer is None:
        return job
    options = dict(job.record_options)
    if options.get("chat_template"):
        options["chat_template"] = as_text(job.tokenizer.chat_templates(options["chat_template"]))
    tokenizer = Tokenizer(job.tokenizer.name, job.tokenizer.files, job.tokenizer.revision)
    return job._replace(tokenizer=tokenizer, record_options=options)


def _run_share(job: Job, threads: int, task: tuple[int, int]) -> dict[str, Any]:
    return job.run(ProgressDisplay(False), task=task, threads=threads)


def _result_or_error(work: Callable[..., Any], arguments: tuple[Any, ...], task: tuple[int, int]) -> Any:
    """Runs one share. An error is returned, so that it arrives as itself and not wrapped in Ray's."""
    try:
        return work(*arguments, task)
    except (TokpackError, ValueError) as error:
        return error
