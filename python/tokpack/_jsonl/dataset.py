"""JSONL by index."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

from .._store.habits import for_index_of_records
from .._store.views import Remake, Selectable, pickled_flat
from .._tokenize.files import find_data_files
from .._tokenize.inputs import RECORDS_NAME, JobInput
from .._tokenize.records import tokenizer_for
from .._tokenize.sources import Sources
from .._util.arguments import normalize_index
from .._util.arrays import Int64Array
from .._util.keywords import checked_kwargs
from .._util.progress import progress_bar
from .._util.storage import Url, cache_folder, locate, on_disk
from .._util.text import counted
from ..errors import ArgumentError, ArgumentTypeError, InputError, MismatchError, RecordReason
from ..options import DocumentOptions, StrPath
from ..results import Counts
from . import transforms
from .documents import JsonlDocuments
from .hashing import record_hashes
from .indexed import IndexedFile
from .worker import Chunk, parse

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

CHUNK_RECORDS = 50_000
CHUNK_BYTES = 8 << 20

Paths: TypeAlias = "StrPath | Iterable[StrPath] | JsonlDataset"


class JsonlDataset(Selectable["JsonlDataset"]):
    """Records by index, straight from plain JSONL. Each item is a line, parsed. Blank lines are no records.

    With a tokenizer it gives a `TokenStore` instead, which it keeps in its cache.

    >>> _ = open("notes.jsonl", "w").write('{"text": "Hello world"}\\n{"text": "Bye"}\\n')
    >>> records = tokpack.JsonlDataset("notes.jsonl", cache_dir="cache")
    >>> len(records), records[1]
    (2, {'text': 'Bye'})
    >>> tokpack.JsonlDataset(records, tokenizer="openai-community/gpt2")[0].tolist()
    [15496, 995, 50256]

    Args:
        paths: A file, folder or glob, or a list of them; or a `JsonlDataset` of records.
        tokenizer: As for `tokenize`, and likewise `tokenizer_revision`.
        cache_dir: Where the index and the store are kept, by the files' contents and the options. All ranks may share
            it, and start at once. The default is `$XDG_CACHE_HOME/tokpack/jsonl`.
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

        @checked_kwargs(DocumentOptions)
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
        self.paths, self.cache_dir, sources = _files_and_cache(paths, cache_dir)
        with progress_bar("indexing"):
            self._files = [IndexedFile(path, self.cache_dir) for path in self.paths]
        # Each file's first record, counted over all files, and then their number.
        self._firsts = np.cumsum([0, *(len(file.offsets) - 1 for file in self._files)])
        self._selection: Int64Array | None = None
        self._take_sources(sources)

    def _take_sources(self, sources: Sources | None) -> None:
        """Notes where the lines of its one file came from, if tokpack wrote that."""
        self._sources = sources
        self._remake: Remake = _reopen, (self.paths, self.cache_dir, [file.folder for file in self._files], sources)

    def __len__(self) -> int:
        return int(self._firsts[-1]) if self._selection is None else len(self._selection)

    def __getitem__(self, index: int) -> Any:
        """Returns a record. Raises `InputError` if its line is not JSON, and `MismatchError` if its file changed."""
        record = normalize_index(index, len(self), "record", for_index_of_records)
        if self._selection is not None:
            record = int(self._selection[record])
        file = int(self._firsts.searchsorted(record, "right")) - 1
        return self._parsed(index, self._files[file].read(record - int(self._firsts[file])))

    def __iter__(self) -> Iterator[Any]:
        for chunk in self._chunks():
            yield from map(self._parsed, range(chunk.first, len(self)), self._lines(chunk))

    def __repr__(self) -> str:
        files = repr(self.paths[0]) if len(self.paths) == 1 else counted(len(self.paths), "file")
        return f"<JsonlDataset {counted(len(self), 'record')} in {files}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_flat(self, self._remake)

    @property
    def counts(self) -> Counts:
        """The accounts, in a store's form. Records have no tokens."""
        return {"records": len(self), "documents": len(self), "tokens": 0, "dropped": {}}

    def origin(self, index: int) -> tuple[str, int]:
        """Returns a record's file and its line, from 1. After `map`, those are of the record that it was made from."""
        record = normalize_index(index, len(self), "record")
        (file,), (line,) = self._places(self._records(record, record + 1))
        return (self.paths if self._sources is None else self._sources.files)[file], int(line) + 1

    @checked_kwargs()
    def map(
        self, fn: Callable[[Any], Any], workers: int | None = None, *, progress: bool | None = None
    ) -> "JsonlDataset":
        """Returns the records that `fn` makes of these, in order. They are written under `cache_dir`.

        `fn` runs in `workers` processes, by default one for each core, and may be a lambda or a closure.
        Raises `WorkerError`, with the record's file and line, if `fn` raises or its process dies.
        """
        with closing(transforms.run_in_workers(self, fn, workers, progress, is_map=True)) as lines:
            made = JsonlDataset(transforms.write_cached(self.cache_dir, lines), cache_dir=self.cache_dir)
        made._take_sources(self._sources_of_a_copy())
        return made

    @checked_kwargs()
    def filter(self, fn: Any, workers: int | None = None, *, progress: bool | None = None) -> "JsonlDataset":
        """Returns a view of the records for which `fn` is true. It runs and fails as for `map`, or may be a mask."""
        if not callable(fn):
            return super().filter(fn)
        with closing(transforms.run_in_workers(self, fn, workers, progress, is_map=False)) as verdicts:
            return super().filter(np.frombuffer(b"".join(verdicts), np.bool_))

    def _view(self, indices: Int64Array, remake: Remake) -> "JsonlDataset":
        if len(indices) and not -len(self) <= indices.min() <= indices.max() < len(self):
            raise ArgumentError(f"indices must be below the {len(self)} records")
        view = object.__new__(JsonlDataset)
        vars(view).update(vars(self))
        view._selection = indices % max(len(self), 1) if self._selection is None else self._selection[indices]
        view._remake = remake
        return view

    def _split_hashes(self, by: str, progress: bool | None) -> NDArray[np.uint64] | None:
        return None if by == "index" else record_hashes(self, len(self), by, progress)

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

    def _chunks(self, max_records: int = CHUNK_RECORDS) -> Iterator[Chunk]:
        """Yields all records, in chunks of up to `max_records` and about `CHUNK_BYTES`."""
        first = 0
        while first < len(self):
            last = min(first + max_records, len(self))
            spans = self._spans(self._records(first, last))
            bytes_so_far = (spans[:, 2] - spans[:, 1]).cumsum()
            spans = spans[: bytes_so_far.searchsorted(CHUNK_BYTES) + 1]
            paths = {file: self.paths[file] for file in np.unique(spans[:, 0]).tolist()}
            self._check(paths)
            yield Chunk(first, paths, spans.tobytes())
            first += len(spans)

    def _lines(self, chunk: Chunk) -> list[bytes]:
        lines = list(chunk.lines())
        self._check(chunk.paths)
        return lines

    def _check(self, files: Iterable[int] | None = None) -> None:
        """Raises `MismatchError` if one of those files has changed, or by default any."""
        for file in range(len(self._files)) if files is None else files:
            self._files[file].check()

    def _records(self, first: int, last: int) -> Int64Array:
        """Returns the numbers of some of its records, counted over all files."""
        return np.arange(first, min(last, len(self))) if self._selection is None else self._selection[first:last]

    def _sources_of_a_copy(self) -> Sources:
        """Returns the sources of a file that has a line for each of these records."""
        firsts = range(0, len(self), CHUNK_RECORDS)
        places = (self._places(self._records(first, first + CHUNK_RECORDS)) for first in firsts)
        return Sources.of(self.paths if self._sources is None else self._sources.files, places)

    def _places(self, records: Int64Array) -> tuple[Int64Array, Int64Array]:
        """Returns each record's file and its line, from 0, as `origin` names them."""
        files = self._firsts.searchsorted(records, "right") - 1
        lines = records - self._firsts[files]
        for file in np.unique(files):
            is_here = files == file
            lines[is_here] = self._files[file].lines_of(lines[is_here])
        return (files, lines) if self._sources is None else self._sources.lookup(lines)

    def _spans(self, records: Int64Array) -> Int64Array:
        """Returns each record's file, and its start and end there."""
        files = self._firsts.searchsorted(records, "right") - 1
        spans = np.empty((len(records), 3), np.int64)
        spans[:, 0] = files
        for file in np.unique(files):
            is_here = files == file
            within_file = records[is_here] - self._firsts[file]
            spans[is_here, 1] = self._files[file].offsets[within_file]
            spans[is_here, 2] = self._files[file].offsets[within_file + 1]
        return spans

    def _batches(self) -> Iterator[bytes]:
        """Yields the records as JSONL."""
        for chunk in self._chunks():
            yield b"".join(line.strip() + b"\n" for line in self._lines(chunk))

    def _job_input(self) -> JobInput:
        self._check()
        if self._selection is None:
            return JobInput("files", self.paths, sources=self._sources)
        return JobInput("fed", [RECORDS_NAME], self._batches(), self._sources_of_a_copy())


# What the constructor gives with a tokenizer passes `isinstance` too.
JsonlDataset.register(JsonlDocuments)


@checked_kwargs(DocumentOptions, name="JsonlDataset")
def _documents(
    paths: Paths,
    *,
    tokenizer: object = None,
    tokenizer_revision: str | None = None,
    cache_dir: StrPath | None = None,
    **options: "Unpack[DocumentOptions]",
) -> JsonlDocuments:
    files, cache, sources = _files_and_cache(paths, cache_dir)
    return JsonlDocuments(files, cache, tokenizer_for(tokenizer, tokenizer_revision, options), options, sources)


def _files_and_cache(paths: Paths, cache_dir: StrPath | None) -> tuple[list[str], str, Sources | None]:
    """Returns the files to index, the folder for their index, and their sources. A view is first written to a file."""
    if isinstance(paths, JsonlDocuments):
        raise ArgumentTypeError("paths must be files or records, and these are already tokenized")
    sources = None
    if isinstance(paths, JsonlDataset):
        paths._check()
        cache_dir = cache_dir or paths.cache_dir
        is_view = paths._selection is not None
        sources = paths._sources_of_a_copy() if is_view else paths._sources
        paths = transforms.write_cached(paths.cache_dir, paths._batches()) if is_view else paths.paths
    files = find_data_files(paths)
    if not files:
        raise ArgumentError("paths is an empty list")
    if any(isinstance(locate(file), Url) for file in files):
        raise ArgumentError("JsonlDataset reads local files. For object storage, use tokenize or StreamingDataset")
    return files, str(on_disk("cache_dir", cache_dir or cache_folder() / "jsonl")), sources


def _reason_of(error: Exception) -> RecordReason:
    if isinstance(error, RecursionError):
        return "too_deep"
    return "invalid_utf8" if isinstance(error, UnicodeDecodeError) else "invalid_json"


def _reopen(paths: list[str], cache_dir: str, folders: list[Path], sources: Sources | None) -> JsonlDataset:
    records = JsonlDataset(paths, cache_dir=cache_dir)
    for file, folder in zip(records._files, folders, strict=True):
        if file.folder != folder:
            raise MismatchError(
                f"the files of {records!r} have changed since it was made. Make it again",
                path=file.path,
                reason="changed",
            )
    records._take_sources(sources)
    return records
