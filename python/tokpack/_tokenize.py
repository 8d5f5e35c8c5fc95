"""`tokenize`: checks its arguments, and has the job run here or on Ray."""

import contextlib
from typing import TYPE_CHECKING, Any

from . import _inputs, _native, _ray
from ._arguments import StrPath, choice, integer, optional_integer
from ._files import absolute
from ._job import Job
from ._progress import ProgressDisplay
from ._records import warn_of_losses
from ._tokenizer import Tokenizer

if TYPE_CHECKING:
    from ._store import TokenStore

UNIT_BYTES = 256_000_000
MOST_THREADS = 1024


def tokenize(
    inputs: Any,
    output: StrPath,
    *,
    tokenizer: Any,
    tokenizer_revision: str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    max_tokens: int | None = None,
    unit_bytes: int = UNIT_BYTES,
    task: tuple[int, int] | None = None,
    executor: str = "threads",
    progress: bool | None = None,
    **record_options: Any,
) -> "TokenStore | Any":
    """Tokenizes `inputs` into the store `output`, and opens it.

    The same call again finishes an unfinished store, and reuses a finished one.

    Args:
        inputs: A path, folder, glob or URL, or a list of them; `"-"` for standard input; a `datasets` object;
            a `HubDataset`; or an iterable of records.
        output: A new or empty folder, or a store. It may be an `s3://` or `gs://` URL.
        tokenizer: A Hub name, a folder, a file (`tokenizer.json`, `tokenizer.model` or `tekken.json`), or a loaded
            tokenizer from tokenizers, transformers, tiktoken or sentencepiece.
        tokenizer_revision: For a Hub name: a branch, tag or commit. The store records the commit.
        threads: All cores by default. The output does not depend on it.
        overwrite: Replace a store that was made from other inputs or options, once the new one is whole.
        max_tokens: Stop with the record that reaches this many tokens.
        unit_bytes: About how much input goes into one shard, and is lost at most if the job is killed.
        task: `(i, n)` does share `i`, from 0, of `n`, and returns None. The same call without it finishes the store.
        executor: `"ray"` runs the units on the Ray cluster in use, or on a local one that it starts.
        progress: Whether to show progress on standard error. By default, only in a terminal.
        **record_options: `field`, `shape`, `eos`, `drop_shorter_than`, `drop_longer_than`, `on_error`,
            `special_tokens`, `strip_newlines`, `max_record_bytes` and `max_depth`; for chat, `chat_template`,
            `template_vars`, `train_on`, `reasoning_content`, `split_turns`, `reply_header`, `reply_terminator`
            and `date`.
    """
    job: dict[str, Any] = {
        "threads": threads,
        "overwrite": overwrite,
        "max_tokens": max_tokens,
        "unit_bytes": unit_bytes,
        "tokenizer_revision": tokenizer_revision,
    }
    run_job(
        inputs, output, tokenizer=tokenizer, task=task, executor=executor, progress=progress, **job, **record_options
    )
    if task is not None:
        return None
    from ._opening import open

    return open(output)


def run_job(
    inputs: Any,
    output: StrPath,
    *,
    tokenizer: Any,
    tokenizer_revision: str | None = None,
    threads: Any = None,
    overwrite: Any = False,
    max_tokens: Any = None,
    unit_bytes: Any = UNIT_BYTES,
    task: Any = None,
    executor: str = "threads",
    progress: bool | None = None,
    **record_options: Any,
) -> dict[str, Any]:
    """Returns the job's accounts and its last progress. It does not import NumPy."""
    options: dict[str, Any] = {
        "threads": optional_integer("threads", threads, 1, MOST_THREADS) or _native.available_threads(),
        "overwrite": bool(overwrite),
        "max_tokens": optional_integer("max_tokens", max_tokens, least=1),
        "unit_bytes": integer("unit_bytes", unit_bytes, least=1),
    }
    root = absolute(output)
    if root.startswith("http"):
        raise ValueError("output cannot be an https:// URL. Use s3:// or gs://")
    source = _inputs.resolve(inputs, root)
    if task is not None:
        index, count = task
        options["task"] = (
            integer("the task", index, most=integer("the number of tasks", count, least=1) - 1),
            int(count),
        )
    is_ray = choice("executor", executor, ("threads", "ray")) == "ray"
    if (is_ray or task is not None) and (source.kind != "files" or max_tokens is not None or (is_ray and task)):
        raise ValueError(
            "task and executor='ray' share out files, so they go with no stream, no max_tokens and not each other"
        )
    job = Job(source, root, Tokenizer.of(tokenizer, tokenizer_revision), record_options, options)
    with contextlib.closing(ProgressDisplay(progress)) as display:
        result = _ray.run(job, threads, display) if is_ray else job.run(display)
    warn_of_losses(result["counts"], stacklevel=4)
    return result
