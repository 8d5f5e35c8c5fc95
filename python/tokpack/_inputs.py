"""Sorts whatever is passed as `inputs` into files, a pipe, or batches to feed to a job."""

import itertools
import json
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ._files import find_data_files
from ._tables import HubDataset, Tables, tables_of
from .errors import InputError

BATCH_BYTES = 1 << 19


class Source(NamedTuple):
    kind: str
    paths: list[str]
    batches: Iterator[Any] | None = None


def resolve(inputs: Any, output: str) -> Source:
    if (module := sys.modules.get(f"{__package__}._jsonl")) and isinstance(inputs, module.JsonlRecords):
        is_whole = inputs._selection is None
        return Source("files", inputs.paths) if is_whole else Source("fed", ["<records>"], iter(inputs._batches()))
    if (tables := tables_of(inputs)) is not None:
        return Source("fed", [inputs.name if isinstance(inputs, HubDataset | Tables) else "<dataset>"], tables)
    places = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if isinstance(places, list | tuple | set) and any(isinstance(place, str | os.PathLike) for place in places):
        if not all(isinstance(place, str | os.PathLike) for place in places):
            raise TypeError("inputs must be all places or all records")
        return _places(sorted(places) if isinstance(places, set) else list(places), output)
    if isinstance(inputs, Mapping | bytes) or not (isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")):
        raise TypeError(f"inputs must be paths, a dataset or an iterable of records, not {type(inputs).__name__}")
    records = iter(inputs)
    first = list(itertools.islice(records, 1))
    if first and isinstance(first[0], str | os.PathLike):
        if not os.path.exists(first[0]):
            raise TypeError(
                f'a string is always a place, and {str(first[0])[:60]!r} is none. For text, yield {{"text": ...}}'
            )
        # Such as Path.glob, whose order is the file system's.
        return _places(sorted(map(os.fspath, [*first, *records])), output)
    return Source("fed", ["<records>"], _lines(itertools.chain(first, records)))


def _places(places: list[Any], output: str) -> Source:
    pipes = [os.fspath(place) for place in places if _is_pipe(os.fspath(place))]
    if pipes and len(places) > 1:
        raise ValueError(f"the pipe {pipes[0]} cannot be one of several inputs. Join them into one stream")
    return Source("pipe", pipes) if pipes else Source("files", find_data_files(places, output))


def _is_pipe(path: str) -> bool:
    return path == "-" or (
        os.path.exists(path) and stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFREG, stat.S_IFDIR)
    )


def _lines(records: Iterator[Any]) -> Iterator[bytes]:
    encode = json.JSONEncoder(separators=(",", ":"), skipkeys=True, default=_plain).encode
    lines: list[str] = []
    size = 0
    for number, record in enumerate(records, 1):
        try:
            lines.append(encode(record))
        except (ValueError, RecursionError) as error:
            raise InputError(f"<records>, record {number}: it has no form in JSON ({error}). Mend the record") from None
        if (size := size + len(lines[-1])) >= BATCH_BYTES:
            yield "\n".join(lines).encode()
            lines, size = [], 0
    if lines:
        yield "\n".join(lines).encode()


def _plain(value: Any) -> Any:
    """A value in a field that is not used must not stop the job, and must never pass for text."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else {"type": type(value).__name__}
