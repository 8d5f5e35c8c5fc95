"""A JSONL file together with the index of its lines."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

from .. import _native
from .._util.arrays import Int64Array
from ..errors import InputError, MismatchError


class IndexedFile:
    """A file as it was when it was indexed.

    Attributes:
        folder: Its index, which is named by the file's contents.
        offsets: Where each record starts, and where the last ends.
    """

    def __init__(self, path: str, cache_dir: str) -> None:
        self.path = path
        self._cache_dir = cache_dir
        # It is taken first, so that a change during the indexing is seen too.
        self._stamp = _stamp(os.stat(path)) if os.path.exists(path) else None
        self.folder = _native.index_lines(path, cache_dir)
        self.offsets = _mapped(self.folder / "offsets.npy")

    @functools.cached_property
    def _blanks(self) -> Int64Array:
        return _mapped(self.folder / "blanks.npy")

    def lines_of(self, records: Any) -> Any:
        """Returns the line, from 0, of one record or of each in an array."""
        return records + self._blanks.searchsorted(records, "right")

    def read(self, record: int) -> bytes:
        start, end = self.offsets[record : record + 2].tolist()
        with open(self.path, "rb", buffering=0) as file:
            line = os.pread(file.fileno(), end - start, start)
            self.check(os.fstat(file.fileno()))
        return line

    def check(self, status: os.stat_result | None = None) -> None:
        """Raises `MismatchError` if the file's contents have changed. One that was only touched is read once more."""
        found = _stamp(status or os.stat(self.path))
        if found == self._stamp:
            return
        has_its_size = self._stamp is not None and found[0] == self._stamp[0]
        if not has_its_size or _native.index_lines(self.path, self._cache_dir) != self.folder:
            raise MismatchError(
                f"{self.path}: it has changed since the dataset was made. Make it again",
                path=self.path,
                reason="changed",
            )
        self._stamp = found


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _mapped(path: Path) -> Int64Array:
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(
            f"the index {path} is damaged ({error}). Delete its folder", path=path, reason="damaged"
        ) from None
