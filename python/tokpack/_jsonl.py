"""JSONL by index, with no store: as records, or as documents that are tokenized when they are read."""

import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from . import _hub, _native, _transforms, _urls
from ._arguments import StrPath, optional_integer, position
from ._arrays import Int64Array
from ._files import absolute, find_data_files
from ._records import encoding_of, warn_of_losses
from ._store import TokenStore
from ._tokenizer import Tokenizer
from ._views import Remake, Selectable
from ._worker import Stretch, parse
from .errors import InputError, MismatchError

STRETCH_RECORDS, STRETCH_BYTES = 50_000, 8 << 20


class JsonlDataset:
    """Records by index, straight from plain JSONL. With a tokenizer, their ids instead, to be packed like a store's.

    Args:
        paths: A file, folder or glob, or a list of them; or a `JsonlDataset` of records.
        tokenizer: As for `tokenize`, and likewise `tokenizer_revision`.
        cache_dir: Where the index is kept, by the files' contents and the options. All ranks may share it, and start
            at once. The default is `$XDG_CACHE_HOME/tokpack/jsonl`.
        **record_options: As for `tokenize`. They need a tokenizer.

    The result is a `JsonlRecords` or a `JsonlDocuments`.
    """

    paths: list[str]
    cache_dir: str

    def __new__(cls, *_: Any, tokenizer: Any = None, **__: Any) -> Any:
        kind = cls if cls is not JsonlDataset else JsonlRecords if tokenizer is None else JsonlDocuments
        return super().__new__(kind)

    def __init__(
        self, paths: Any, *, tokenizer: Any = None, cache_dir: StrPath | None = None, **record_options: Any
    ) -> None:
        if isinstance(paths, JsonlRecords):
            cache_dir, paths = cache_dir or paths.cache_dir, paths._as_files()
        self.paths = find_data_files([paths] if isinstance(paths, str | os.PathLike) else paths)
        self.cache_dir = absolute(cache_dir or _hub.cache_home() / "tokpack/jsonl")
        if any(map(_urls.is_url, self.paths)):
            raise ValueError("JsonlDataset reads local files. For object storage, use tokenize or StreamingDataset")
        if not self.paths:
            raise ValueError("paths is an empty list")
        if record_options and tokenizer is None:
            raise TypeError(f"{', '.join(record_options)} would have no effect without a tokenizer")


class JsonlDocuments(JsonlDataset, TokenStore):
    """It serves wherever a store does, and gives the same documents as `tokenize` would."""

    def __init__(
        self,
        paths: Any,
        *,
        tokenizer: Any,
        tokenizer_revision: str | None = None,
        cache_dir: StrPath | None = None,
        **record_options: Any,
    ) -> None:
        JsonlDataset.__init__(self, paths, tokenizer=tokenizer, cache_dir=cache_dir, **record_options)
        loaded = Tokenizer.of(tokenizer, tokenizer_revision)
        native, counts, self._skipped = _native.open_jsonl(
            self.paths, self.cache_dir, encoding_of(loaded, **record_options)
        )
        remake = functools.partial(JsonlDocuments, tokenizer=loaded, cache_dir=self.cache_dir, **record_options)
        TokenStore.__init__(self, native, (remake, (self.paths,)), tokenizer=loaded)
        self._counts = counts
        warn_of_losses(self.counts, stacklevel=3)

    @property
    def counts(self) -> dict[str, Any]:
        return dict(json.loads(self._counts))

    def skipped(self, limit: int | None = None) -> list[tuple[str, int, str]]:
        return self._skipped[: optional_integer("limit", limit)]

    def filter(self, mask: Any) -> TokenStore:
        if callable(mask):
            raise TypeError("filter the records first: JsonlDataset(JsonlDataset(paths).filter(fn), tokenizer=...)")
        return super().filter(mask)


class JsonlRecords(JsonlDataset, Selectable["JsonlRecords"]):
    """Each item is a line, parsed. Blank lines are no records."""

    def __init__(
        self, paths: Any, *, tokenizer: None = None, cache_dir: StrPath | None = None, **record_options: Any
    ) -> None:
        super().__init__(paths, cache_dir=cache_dir, **record_options)
        self._folders = [_native.index_lines(path, self.cache_dir) for path in self.paths]
        self._offsets = [_mapped(folder / "offsets.npy") for folder in self._folders]
        self._firsts = np.cumsum([0, *(len(offsets) - 1 for offsets in self._offsets)])
        self._selection: Int64Array | None = None
        self._remake: Remake = _reopen, (self.paths, self.cache_dir, self._folders)

    def __len__(self) -> int:
        return int(self._firsts[-1]) if self._selection is None else len(self._selection)

    def __getitem__(self, index: int) -> Any:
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
    def counts(self) -> dict[str, Any]:
        return {"records": len(self), "documents": len(self), "tokens": 0, "dropped": {}}

    def origin(self, index: int) -> tuple[str, int]:
        """The file and the line, from 1."""
        file, record = self._locate(index)
        return self.paths[file], record + 1 + int(
            _mapped(self._folders[file] / "blanks.npy").searchsorted(record, "right")
        )

    def map(
        self, fn: Callable[[Any], Any], workers: int | None = None, *, progress: bool | None = None
    ) -> "JsonlRecords":
        """The records that `fn` makes of these, in order, written under `cache_dir`.

        `fn` runs in `workers` processes, by default one for each core, and may be a lambda or a closure.
        """
        return JsonlRecords(_transforms.mapped(self, fn, workers, progress), cache_dir=self.cache_dir)

    def filter(self, fn: Any, workers: int | None = None, *, progress: bool | None = None) -> "JsonlRecords":
        """A view of the records for which `fn` is true, which runs as for `map`. It may be a mask instead."""
        return super().filter(_transforms.verdicts(self, fn, workers, progress) if callable(fn) else fn)

    def _view(self, indices: Int64Array, remake: Remake) -> "JsonlRecords":
        if len(indices) and not -len(self) <= indices.min() <= indices.max() < len(self):
            raise ValueError(f"indices must be below the {len(self)} records")
        view = object.__new__(JsonlRecords)
        selection = indices % max(len(self), 1) if self._selection is None else self._selection[indices]
        vars(view).update(vars(self), _selection=selection, _remake=remake)
        return view

    def _locate(self, index: int) -> tuple[int, int]:
        at = position(index, len(self), "record")
        at = at if self._selection is None else int(self._selection[at])
        file = int(self._firsts.searchsorted(at, "right")) - 1
        return file, at - int(self._firsts[file])

    def _parsed(self, index: int, line: bytes) -> Any:
        try:
            return parse(line)
        except (ValueError, RecursionError) as error:
            raise InputError(
                "{}, line {}: ".format(*self.origin(index)) + f"broken JSON ({error}). Mend the record"
            ) from None

    def _stretches(self, most_records: int = STRETCH_RECORDS) -> Iterator[Stretch]:
        first = 0
        while first < len(self):
            last = min(first + most_records, len(self))
            records = np.arange(first, last) if self._selection is None else self._selection[first:last]
            files = self._firsts.searchsorted(records, "right") - 1
            places = np.stack([files, files, files], axis=1)
            for file in np.unique(files):
                is_here = files == file
                places[is_here, 1:] = self._offsets[file][(records[is_here] - self._firsts[file])[:, None] + [0, 1]]
            places = places[: (places[:, 2] - places[:, 1]).cumsum().searchsorted(STRETCH_BYTES) + 1]
            yield Stretch(
                first, {file: self.paths[file] for file in np.unique(places[:, 0]).tolist()}, places.tobytes()
            )
            first += len(places)

    def _batches(self) -> Iterable[bytes]:
        """The records as JSONL."""
        return (b"".join(line.strip() + b"\n" for line in stretch.lines()) for stretch in self._stretches())

    def _as_files(self) -> list[str]:
        return self.paths if self._selection is None else [_transforms.written(self.cache_dir, self._batches())]


def _mapped(path: Path) -> Int64Array:
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"the index {path} is damaged ({error}). Delete its folder") from None


def _reopen(paths: list[str], cache_dir: str, folders: list[Path]) -> JsonlRecords:
    records = JsonlRecords(paths, cache_dir=cache_dir)
    if records._folders != folders:
        raise MismatchError(f"the files of {records!r} have changed since it was made. Make it again")
    return records
