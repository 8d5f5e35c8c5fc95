"""JSONL by index, with no store."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, overload

import numpy as np

from .. import _native
from .._store.views import Remake, Selectable
from .._tokenize.files import find_data_files
from .._tokenize.inputs import RECORDS_NAME, JobInput, Tokenizable
from .._tokenize.records import tokenizer_for
from .._util.arguments import position
from .._util.arrays import Int64Array
from .._util.keywords import takes
from .._util.storage import Url, cache_folder, locate, on_disk
from ..errors import ArgumentError, ArgumentTypeError, InputError, MismatchError, RecordReason
from ..options import DocumentOptions, StrPath
from ..results import Counts
from . import transforms
from .documents import JsonlDocuments
from .worker import Stretch, parse

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

STRETCH_RECORDS = 50_000
STRETCH_BYTES = 8 << 20

Paths: TypeAlias = "StrPath | Iterable[StrPath] | JsonlDataset"


class JsonlDataset(Selectable["JsonlDataset"], Tokenizable):
    """Records by index, straight from plain JSONL. Each item is a line, parsed. Blank lines are no records.

    With a tokenizer it gives a `TokenStore` instead, whose documents are tokenized when they are read.

    >>> _ = open("notes.jsonl", "w").write('{"text": "Hello world"}\\n{"text": "Bye"}\\n')
    >>> records = tokpack.JsonlDataset("notes.jsonl", cache_dir="cache")
    >>> len(records), records[1]
    (2, {'text': 'Bye'})
    >>> tokpack.JsonlDataset(records, tokenizer="openai-community/gpt2")[0].tolist()
    [15496, 995, 50256]

    Args:
        paths: A file, folder or glob, or a list of them; or a `JsonlDataset` of records.
        tokenizer: As for `tokenize`, and likewise `tokenizer_revision`.
        cache_dir: Where the index is kept, by the files' contents and the options. All ranks may share it, and start
            at once. The default is `$XDG_CACHE_HOME/tokpack/jsonl`.
        **options: The record options of `tokenize`, and `keep`. They need a tokenizer, or `shape="tokens"`.

    Raises:
        InputError: A file is missing or is not plain JSONL or, with a tokenizer, a record is bad.
        TokenizerError: The tokenizer or its chat template cannot be loaded, or does not suit the records.
        FileError: `cache_dir` cannot be written.
    """

    paths: list[str]
    cache_dir: str

    @overload
    def __new__(cls, paths: Paths, *, tokenizer: None = None, cache_dir: StrPath | None = None) -> "Self": ...

    @overload
    def __new__(  # type: ignore[misc]
        cls,
        paths: Paths,
        *,
        tokenizer: object = None,
        tokenizer_revision: str | None = None,
        cache_dir: StrPath | None = None,
        **options: "Unpack[DocumentOptions]",
    ) -> JsonlDocuments: ...

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        gives_documents = keywords.get("tokenizer") is not None or keywords.get("shape") == "tokens"
        if cls is JsonlDataset and gives_documents:
            return _documents(*arguments, **keywords)
        return super().__new__(cls)

    # mypy would take `__init__` for the constructor's type, and ignore the overloads.
    if not TYPE_CHECKING:

        @takes(DocumentOptions)
        def __init__(
            self,
            paths: Paths,
            *,
            tokenizer: object = None,
            tokenizer_revision: str | None = None,
            cache_dir: StrPath | None = None,
            **options: "Unpack[DocumentOptions]",
        ) -> None:
            """Indexes the files, unless `cache_dir` already has their index."""
            if tokenizer is not None:
                raise ArgumentTypeError(
                    "a subclass holds records. To tokenize them: JsonlDataset(records, tokenizer=...)"
                )
            if tokenizer_revision is not None:
                options["tokenizer_revision"] = tokenizer_revision
            if options:
                raise ArgumentTypeError(f"{', '.join(options)} would have no effect without a tokenizer")
            self._open(paths, cache_dir)

        # For `help()`.
        __new__.__signature__ = __init__.__signature__

    def _open(self, paths: Paths, cache_dir: StrPath | None) -> None:
        self.paths, self.cache_dir = _files_and_cache(paths, cache_dir)
        self._folders = [_native.index_lines(path, self.cache_dir) for path in self.paths]
        self._offsets = [_mapped(folder / "offsets.npy") for folder in self._folders]
        # Each file's first record, counted over all files, and then their number.
        self._firsts = np.cumsum([0, *(len(offsets) - 1 for offsets in self._offsets)])
        self._selection: Int64Array | None = None
        self._remake: Remake = _reopen, (self.paths, self.cache_dir, self._folders)

    def __len__(self) -> int:
        return int(self._firsts[-1]) if self._selection is None else len(self._selection)

    def __getitem__(self, index: int) -> Any:
        """Returns a record. Raises `InputError` if its line is not JSON."""
        file, record = self._locate(index)
        start, end = self._offsets[file][record : record + 2].tolist()
        with open(self.paths[file], "rb", buffering=0) as lines:
            return self._parsed(index, os.pread(lines.fileno(), end - start, start))

    def __iter__(self) -> Iterator[Any]:
        for stretch in self._stretches():
            yield from map(self._parsed, range(stretch.first, len(self)), stretch.lines())

    def __repr__(self) -> str:
        return f"<JsonlDataset {len(self):,} records in {len(self.paths):,} files>"

    def __reduce__(self) -> tuple[Any, ...]:
        return self._remake

    @property
    def counts(self) -> Counts:
        """The accounts, in a store's form. Records have no tokens."""
        return {"records": len(self), "documents": len(self), "tokens": 0, "dropped": {}}

    def origin(self, index: int) -> tuple[str, int]:
        """Returns a record's file and its line, from 1."""
        file, record = self._locate(index)
        blank_lines_before = _mapped(self._folders[file] / "blanks.npy").searchsorted(record, "right")
        return self.paths[file], record + 1 + int(blank_lines_before)

    @takes()
    def map(
        self, fn: Callable[[Any], Any], workers: int | None = None, *, progress: bool | None = None
    ) -> "JsonlDataset":
        """Returns the records that `fn` makes of these, in order. They are written under `cache_dir`.

        `fn` runs in `workers` processes, by default one for each core, and may be a lambda or a closure.
        Raises `WorkerError`, with the record's file and line, if `fn` raises or its process dies.
        """
        return JsonlDataset(transforms.mapped(self, fn, workers, progress), cache_dir=self.cache_dir)

    @takes()
    def filter(self, fn: Any, workers: int | None = None, *, progress: bool | None = None) -> "JsonlDataset":
        """Returns a view of the records for which `fn` is true. It runs and fails as for `map`, or may be a mask."""
        return super().filter(transforms.verdicts(self, fn, workers, progress) if callable(fn) else fn)

    def _view(self, indices: Int64Array, remake: Remake) -> "JsonlDataset":
        if len(indices) and not -len(self) <= indices.min() <= indices.max() < len(self):
            raise ArgumentError(f"indices must be below the {len(self)} records")
        view = object.__new__(JsonlDataset)
        vars(view).update(vars(self))
        view._selection = indices % max(len(self), 1) if self._selection is None else self._selection[indices]
        view._remake = remake
        return view

    def _locate(self, index: int) -> tuple[int, int]:
        """Returns a record's file, and its number within that file."""
        record = position(index, len(self), "record")
        if self._selection is not None:
            record = int(self._selection[record])
        file = int(self._firsts.searchsorted(record, "right")) - 1
        return file, record - int(self._firsts[file])

    def _parsed(self, index: int, line: bytes) -> Any:
        try:
            return parse(line)
        except (ValueError, RecursionError) as error:
            path, number = self.origin(index)
            raise InputError(
                f"{path}, line {number}: broken JSON ({error}). Fix the record",
                path=path,
                line=number,
                reason=_reason_of(error),
            ) from None

    def _stretches(self, max_records: int = STRETCH_RECORDS) -> Iterator[Stretch]:
        """Yields all records, in stretches of up to `max_records` and about `STRETCH_BYTES`."""
        first = 0
        while first < len(self):
            last = min(first + max_records, len(self))
            spans = self._spans(np.arange(first, last) if self._selection is None else self._selection[first:last])
            bytes_so_far = (spans[:, 2] - spans[:, 1]).cumsum()
            spans = spans[: bytes_so_far.searchsorted(STRETCH_BYTES) + 1]
            paths = {file: self.paths[file] for file in np.unique(spans[:, 0]).tolist()}
            yield Stretch(first, paths, spans.tobytes())
            first += len(spans)

    def _spans(self, records: Int64Array) -> Int64Array:
        """Returns each record's file, and its start and end there."""
        files = self._firsts.searchsorted(records, "right") - 1
        spans = np.empty((len(records), 3), np.int64)
        spans[:, 0] = files
        for file in np.unique(files):
            is_here = files == file
            within_file = records[is_here] - self._firsts[file]
            spans[is_here, 1] = self._offsets[file][within_file]
            spans[is_here, 2] = self._offsets[file][within_file + 1]
        return spans

    def _batches(self) -> Iterator[bytes]:
        """Yields the records as JSONL."""
        for stretch in self._stretches():
            yield b"".join(line.strip() + b"\n" for line in stretch.lines())

    def _job_input(self) -> JobInput:
        if self._selection is None:
            return JobInput("files", self.paths)
        return JobInput("fed", [RECORDS_NAME], self._batches())


# What the constructor gives with a tokenizer passes `isinstance` too.
JsonlDataset.register(JsonlDocuments)


@takes(DocumentOptions, name="JsonlDataset")
def _documents(
    paths: Paths,
    *,
    tokenizer: object = None,
    tokenizer_revision: str | None = None,
    cache_dir: StrPath | None = None,
    **options: "Unpack[DocumentOptions]",
) -> JsonlDocuments:
    files, cache = _files_and_cache(paths, cache_dir)
    return JsonlDocuments(files, cache, tokenizer_for(tokenizer, tokenizer_revision, options), options)


def _files_and_cache(paths: Paths, cache_dir: StrPath | None) -> tuple[list[str], str]:
    """Returns the files to index, and the folder for their index. A view's records are first written to a file."""
    if isinstance(paths, JsonlDocuments):
        raise ArgumentTypeError("paths must be files or records, and these are already tokenized")
    if isinstance(paths, JsonlDataset):
        cache_dir = cache_dir or paths.cache_dir
        is_view = paths._selection is not None
        paths = transforms.written(paths.cache_dir, paths._batches()) if is_view else paths.paths
    files = find_data_files(paths)
    if not files:
        raise ArgumentError("paths is an empty list")
    if any(isinstance(locate(file), Url) for file in files):
        raise ArgumentError("JsonlDataset reads local files. For object storage, use tokenize or StreamingDataset")
    return files, str(on_disk("cache_dir", cache_dir or cache_folder() / "jsonl"))


def _reason_of(error: Exception) -> RecordReason:
    if isinstance(error, RecursionError):
        return "too_deep"
    return "invalid_utf8" if isinstance(error, UnicodeDecodeError) else "invalid_json"


def _mapped(path: Path) -> Int64Array:
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(
            f"the index {path} is damaged ({error}). Delete its folder", path=path, reason="damaged"
        ) from None


def _reopen(paths: list[str], cache_dir: str, folders: list[Path]) -> JsonlDataset:
    records = JsonlDataset(paths, cache_dir=cache_dir)
    if records._folders != folders:
        changed = next(path for path, old, new in zip(paths, folders, records._folders, strict=True) if old != new)
        raise MismatchError(
            f"the files of {records!r} have changed since it was made. Make it again", path=changed, reason="changed"
        )
    return records
