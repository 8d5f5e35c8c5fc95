"""Sorts whatever is passed as `inputs` into files, a pipe, or batches to feed to a job."""

import contextlib
import datetime
import itertools
import json
import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from .. import _native
from .._util.storage import Url, locate
from ..errors import ArgumentError, ArgumentTypeError, InputError
from .files import find_data_files
from .sources import Sources
from .tables import HubDataset, commit_of, tables_of

BATCH_BYTES = 1 << 19
RECORDS_NAME = "<records>"


class JobInput(NamedTuple):
    """What a job reads. Batches that are fed to it have one path, which is only a name for their origin."""

    kind: Literal["files", "pipe", "fed"]
    paths: list[str]
    batches: Iterator[Any] | None = None
    sources: Sources | None = None


def resolve_inputs(
    inputs: Any, output: str, once: bool = False, sample_by: str | None = None, keep: Sequence[str] = ()
) -> JobInput:
    """Returns what a job is to read. Nothing within its `output` is taken for input.

    With `once`, a file counts once, however often it is named. `keep` has the fields that become columns.
    """
    # A JsonlDataset knows how it is best read.
    if hasattr(inputs, "_job_input"):
        inputs = inputs._job_input()
    if isinstance(inputs, JobInput):
        return inputs
    if isinstance(inputs, HubDataset):
        commit = commit_of(inputs)
        name = f"{inputs.name}@{commit}" if commit else inputs.name
        return JobInput("fed", [name], tables_of(inputs._replace(revision=commit or inputs.revision)))
    if (tables := tables_of(inputs)) is not None:
        return JobInput("fed", ["<dataset>"], tables)
    if _is_path(inputs):
        return _from_paths([inputs], output, once, sample_by)
    if isinstance(inputs, list | tuple | set) and any(map(_is_path, inputs)):
        if not all(map(_is_path, inputs)):
            raise ArgumentTypeError("inputs must be all paths or all records")
        return _from_paths(sorted(inputs) if isinstance(inputs, set) else list(inputs), output, once, sample_by)
    if isinstance(inputs, Mapping | bytes) or not (isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")):
        raise ArgumentTypeError(
            f"inputs must be paths, a dataset or an iterable of records, not {type(inputs).__name__}"
        )
    records = iter(inputs)
    first = list(itertools.islice(records, 1))
    if first and _is_path(first[0]):
        if not os.path.exists(first[0]):
            raise ArgumentTypeError(
                f'a string is always a path, and {str(first[0])[:60]!r} is none. For text, yield {{"text": ...}}'
            )
        # Such as Path.glob, whose order is the file system's.
        return _from_paths(sorted(map(os.fspath, [*first, *records])), output, once, sample_by)
    return JobInput("fed", [RECORDS_NAME], _lines(itertools.chain(first, records), keep))


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _from_paths(paths: list[Any], output: str, once: bool, sample_by: str | None) -> JobInput:
    pipes = [os.fspath(path) for path in paths if not isinstance(locate(path), Url) and _is_pipe(os.fspath(path))]
    if not pipes:
        return JobInput("files", find_data_files(paths, output, once=once, sample_by=sample_by))
    if len(paths) > 1:
        raise ArgumentError(f"the pipe {pipes[0]} cannot be one of several inputs. Join them into one stream")
    return JobInput("pipe", pipes)


def _is_pipe(path: str) -> bool:
    if path == "-":
        return True
    return os.path.exists(path) and stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFREG, stat.S_IFDIR)


def _lines(records: Iterator[Any], keep: Sequence[str]) -> Iterator[bytes]:
    """Yields the records as JSONL, a batch at a time."""
    encode = json.JSONEncoder(separators=(",", ":"), skipkeys=True, default=_json_form).encode
    lines: list[str] = []
    size = 0
    for number, record in enumerate(records, 1):
        try:
            line = _native.json_with_ids(record, encode) or encode(record)
            if keep and _native.NO_JSON_FORM in line:
                line = encode(_with_kept_dates_as_text(record, keep))
            lines.append(line)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{RECORDS_NAME}, record {number}: it has no form in JSON ({error}). Fix the record",
                path=RECORDS_NAME,
                line=number,
                reason="invalid_json",
            ) from None
        size += len(lines[-1])
        if size >= BATCH_BYTES:
            yield "\n".join(lines).encode()
            lines = []
            size = 0
    if lines:
        yield "\n".join(lines).encode()


def _with_kept_dates_as_text(value: Any, keep: Sequence[str], path: str = "") -> Any:
    """Returns a record with each kept date or timestamp in ISO 8601, and in UTC if it has a zone."""
    if isinstance(value, Mapping):
        outer = f"{path}." if path else ""
        return {key: _with_kept_dates_as_text(inner, keep, f"{outer}{key}") for key, inner in value.items()}
    if path not in keep:
        return value
    # NumPy has times of its own.
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, datetime.date):
        return value
    # pandas has a missing time as NaT, which equals nothing.
    if value != value:
        return None
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.timezone.utc)
    return value.isoformat()


def _json_form(value: Any) -> Any:
    """Returns a value that JSON lacks in a form that it has. It must neither stop the job nor pass for text."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
    return {_native.NO_JSON_FORM: type(value).__name__}
