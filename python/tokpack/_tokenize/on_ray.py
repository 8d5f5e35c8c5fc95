"""Runs a job's shares as Ray tasks. They are the tasks of a job array, so they meet only in the output folder."""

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
    cores = [int(node["Resources"]["CPU"]) for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    threads = threads or min([MAX_TASK_THREADS, *cores])
    if threads > max(cores, default=threads):
        raise ArgumentError(f"threads is {threads}, and no node of the cluster has more than {max(cores)} CPUs")
    left = _native.unfinished(job.root) or {"units": 0}
    count = min(left["units"], TASKS_PER_SLOT * max(sum(each // threads for each in cores), 1))
    shared = ray.put(_with_its_files(job))
    # Ray retries a task whose worker is lost, and never one that has returned or raised.
    task = ray.remote(num_cpus=threads, max_retries=MAX_RETRIES)(_run_share)
    pending = [task.remote(shared, (index, count), threads) for index in range(count)]
    written = done_bytes = tokens = 0
    try:
        while pending:
            ready, pending = ray.wait(pending, timeout=POLL_SECONDS)
            for result in ray.get(ready):
                if isinstance(result, Exception):
                    raise result
                written += result["progress"]["units_written"]
                done_bytes += result["progress"]["bytes"]
                tokens += result["counts"]["tokens"]
            display.show(done_bytes / 1e6, max(left["bytes_left"], done_bytes) / 1e6, f"{tokens:,} tokens")
    except ray.exceptions.RayError as error:
        raise WorkerError(
            f"Ray could not run a task: {error}. The same call continues from the units that are done",
            reason="worker_died",
        ) from error
    finally:
        for each in pending:
            ray.cancel(each)
    return written


def _with_its_files(job: Job) -> Job:
    """Returns a job for which the nodes need neither the tokenizer's folder nor the template's file."""
    if job.tokenizer is None:
        return job
    options = dict(job.record_options)
    if options.get("chat_template"):
        options["chat_template"] = as_text(job.tokenizer.chat_templates(options["chat_template"]))
    tokenizer = Tokenizer(job.tokenizer.name, job.tokenizer.files, job.tokenizer.revision)
    return job._replace(tokenizer=tokenizer, record_options=options)


def _run_share(job: Job, task: tuple[int, int], threads: int) -> dict[str, Any] | Exception:
    """Runs one share. An error is returned, so that it arrives as itself and not wrapped in Ray's."""
    try:
        return job.run(ProgressDisplay(False), task=task, threads=threads)
    except (TokpackError, ValueError) as error:
        return error
