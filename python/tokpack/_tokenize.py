"""Runs a tokenizing job."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from . import _inputs, _native
from ._arguments import StrPath, integer, optional_integer
from ._files import absolute
from ._progress import ProgressDisplay
from ._records import encoding_of, warn_of_losses
from ._tokenizer import Tokenizer

if TYPE_CHECKING:
    from ._store import TokenStore

UNIT_BYTES = 256_000_000
MOST_THREADS = 1024
POLL_SECONDS = 0.05


def tokenize(
    inputs: Any,
    output: StrPath,
    *,
    tokenizer: Any,
    threads: int | None = None,
    overwrite: bool = False,
    max_tokens: int | None = None,
    unit_bytes: int = UNIT_BYTES,
    progress: bool | None = None,
    **record_options: Any,
) -> "TokenStore":
    """Tokenizes `inputs` into the store `output`, and opens it.

    The same call again finishes an unfinished store, and reuses a finished one.

    Args:
        inputs: A path, folder or glob, or a list of them; `"-"` for standard input; a `datasets` object;
            a `HubDataset`; or an iterable of records.
        output: A new or empty folder, or a store.
        tokenizer: A Hub name, a folder, a `tokenizer.json` or a loaded tokenizer.
        threads: All cores by default. The output does not depend on it.
        overwrite: Replace a store that was made from other inputs or options, once the new one is whole.
        max_tokens: Stop with the record that reaches this many tokens.
        unit_bytes: About how much input goes into one shard, and is lost at most if the job is killed.
        progress: Whether to show progress on standard error. By default, only in a terminal.
        **record_options: `field`, `shape`, `eos`, `drop_shorter_than`, `drop_longer_than`, `on_error`,
            `special_tokens`, `strip_newlines`, `max_record_bytes` and `max_depth`; for chat, `chat_template`,
            `template_vars`, `train_on`, `reasoning_content`, `split_turns`, `reply_header`, `reply_terminator`
            and `date`.
    """
    job = {"threads": threads, "overwrite": overwrite, "max_tokens": max_tokens, "unit_bytes": unit_bytes}
    run_job(inputs, output, tokenizer=tokenizer, progress=progress, **job, **record_options)
    from ._opening import open

    return open(output)


def run_job(
    inputs: Any,
    output: StrPath,
    *,
    tokenizer: Any,
    threads: Any = None,
    overwrite: Any = False,
    max_tokens: Any = None,
    unit_bytes: Any = UNIT_BYTES,
    progress: bool | None = None,
    **record_options: Any,
) -> dict[str, Any]:
    """Returns the job's accounts and its last progress. It does not import NumPy."""
    options = {
        "threads": optional_integer("threads", threads, 1, MOST_THREADS) or _native.available_threads(),
        "overwrite": bool(overwrite),
        "max_tokens": optional_integer("max_tokens", max_tokens, least=1),
        "unit_bytes": integer("unit_bytes", unit_bytes, least=1),
    }
    root = absolute(output)
    source = _inputs.resolve(inputs, root)
    job = _native.Job(
        source.kind, source.paths, root, encoding_of(Tokenizer.of(tokenizer), **record_options), json.dumps(options)
    )
    display = ProgressDisplay(progress)
    try:
        outcome = _follow(job, source.batches, display)
    except BaseException:
        job.cancel()
        raise
    finally:
        display.close()
    result = {**json.loads(outcome), "progress": json.loads(job.progress())}
    warn_of_losses(result["counts"], stacklevel=4)
    return result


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
