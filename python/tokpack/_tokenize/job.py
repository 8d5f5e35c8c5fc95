"""One run of the native pipeline, followed from Python."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .. import _native
from .._util.progress import ProgressDisplay
from .inputs import JobInput
from .records import encoding_of
from .sources import remap_error_locations
from .tokenizer import Tokenizer

POLL_SECONDS = 0.05


class Job(NamedTuple):
    """All that a process needs to run a job or a share of it."""

    input: JobInput
    root: str
    tokenizer: Tokenizer | None
    record_options: dict[str, Any]
    options: dict[str, Any]
    drop_in: Mapping[str, Any] | None

    def run(self, display: ProgressDisplay, **changes: Any) -> dict[str, Any]:
        """Runs the job with `changes` to its options, and returns the accounts and the last progress."""
        encoding = encoding_of(self.tokenizer, self.record_options, self.drop_in)
        kind, paths, batches, sources = self.input
        runs = None if sources is None else (sources.files, sources.runs.ravel().view("uint64"))
        running = _native.Job(kind, paths, self.root, encoding, self.options | changes, runs)
        try:
            with remap_error_locations(paths[0] if paths else "", sources):
                outcome = _follow(running, batches, display)
        except BaseException:
            running.cancel()
            raise
        return {**outcome, "progress": running.progress()}


def _follow(job: _native.Job, batches: Iterator[Any] | None, display: ProgressDisplay) -> dict[str, Any]:
    """Feeds a job its batches and shows its progress, until it ends. Returns its outcome."""
    while (outcome := job.wait(POLL_SECONDS if batches is None else 0)) is None:
        if batches is not None and job.wait_for_room(POLL_SECONDS):
            batch = next(batches, None)
            if batch is None:
                job.push_end()
                batches = None
            elif isinstance(batch, bytes):
                job.push_lines(batch)
            else:
                job.push_table(batch)
        done = job.progress()
        display.show(done["bytes"] / 1e6, done["total_bytes"] / 1e6, f"{done['tokens']:,} tokens")
    return outcome
