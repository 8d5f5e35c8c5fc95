"""One run of the native pipeline, followed from Python."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import _native
from ._inputs import Source
from ._progress import ProgressDisplay
from ._records import encoding_of
from ._tokenizer import Tokenizer

POLL_SECONDS = 0.05


class Job(NamedTuple):
    source: Source
    root: str
    tokenizer: Tokenizer
    record_options: dict[str, Any]
    options: dict[str, Any]

    def run(self, display: ProgressDisplay, **changes: Any) -> dict[str, Any]:
        """Returns the accounts and the last progress. `changes` are to the job's options."""
        encoding, options = encoding_of(self.tokenizer, **self.record_options), json.dumps(self.options | changes)
        running = _native.Job(self.source.kind, self.source.paths, self.root, encoding, options)
        try:
            outcome = _follow(running, self.source.batches, display)
        except BaseException:
            running.cancel()
            raise
        return {**json.loads(outcome), "progress": json.loads(running.progress())}


def _follow(job: _native.Job, batches: Iterator[Any] | None, display: ProgressDisplay) -> str:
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
        done = json.loads(job.progress())
        display.show(done["bytes"] / 1e6, done["total_bytes"] / 1e6, f"{done['tokens']:,} tokens")
    return outcome
