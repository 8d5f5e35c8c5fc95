"""Checks a job's arguments, and has it run here or on Ray."""

import contextlib
from collections.abc import Mapping
from typing import Any

from .. import _native
from .._util.arguments import integer
from .._util.definitions import resolve_options, select_options
from .._util.notices import warn
from .._util.progress import ProgressDisplay
from .._util.storage import destination
from ..errors import ArgumentError, ArgumentTypeError, InputError
from ..options import DocumentOptions, FileOptions, JobOptions, StrPath
from . import on_ray
from .inputs import resolve_inputs
from .job import Job
from .losses import warn_of_dropped_data
from .records import kept_fields, tokenizer_for


def run_job(
    inputs: Any,
    output: StrPath,
    *,
    tokenizer: object,
    tokenizer_revision: str | None = None,
    task: tuple[int, int] | None = None,
    drop_in: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Does the work of `tokenize`, and returns the job's accounts and its last progress.

    `drop_in` has the settings of `tokenize/drop_ins.rs`, for the scripts in `compat`.
    """
    job_options = resolve_options(JobOptions, options)
    is_on_ray = job_options.pop("executor") == "ray"
    progress = job_options.pop("progress")
    threads = job_options["threads"]
    job_options["threads"] = threads or _native.available_threads()

    if job_options["append"] and (job_options["overwrite"] or job_options["max_tokens"] is not None):
        raise ArgumentError("append adds all of the new input to a store, so it goes with no overwrite or max_tokens")

    if job_options["repair"] and (job_options["overwrite"] or task is not None or is_on_ray):
        raise ArgumentError("repair changes no document and runs here, so it goes with no overwrite, task or executor")

    root = destination("output", output)
    files = resolve_options(FileOptions, options)
    once = job_options["append"] or job_options["repair"]
    keep = kept_fields(options.get("keep"))
    job_input = resolve_inputs(inputs, str(root), once, files["sample_by"], keep)
    if job_input.kind == "fed" and (idle := [name for name, value in files.items() if value is not None]):
        raise ArgumentError(f"{', '.join(idle)} would have no effect, as the inputs are records and not files")
    if task is not None:
        job_options["task"] = checked_task(task)
    can_be_shared = job_input.kind == "files" and job_options["max_tokens"] is None
    if (is_on_ray and task is not None) or ((is_on_ray or task is not None) and not can_be_shared):
        raise ArgumentError(
            "task and executor='ray' share out files, so they go with no stream, no max_tokens and not each other"
        )

    loaded = tokenizer_for(tokenizer, tokenizer_revision, options)
    job = Job(job_input, str(root), loaded, select_options(DocumentOptions, options), job_options, drop_in)
    with contextlib.closing(ProgressDisplay(progress)) as display:
        try:
            result = on_ray.run(job, threads, display) if is_on_ray else job.run(display)
        except InputError as error:
            keeps_its_units = not job_options["append"] and not job_options["overwrite"]
            if error.reason in ("needs_option", "discarded") and keeps_its_units and _native.has_begun(job.root):
                error.args = (f"{error}. As this job has begun without that option, add overwrite=True (--overwrite)",)
            raise
    if result["keeps_older_rules"]:
        warn(
            f"{root} keeps the rules and defaults that it was made with, which have since changed. "
            "To apply today's, tokenize all of its input into a new folder"
        )
    else:
        warn_of_dropped_data(result["counts"], result["examples"])
    for warning in result["warnings"]:
        warn(warning)
    return result


def checked_task(task: tuple[int, int]) -> tuple[int, int]:
    try:
        index, count = task
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"task must be a pair such as (0, 4), not {task!r}") from None
    count = integer("the number of tasks", count, minimum=1)
    return integer("the task", index, maximum=count - 1), count
