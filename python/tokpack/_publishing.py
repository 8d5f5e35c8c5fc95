"""Files and folders that appear whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ._arguments import StrPath
from .errors import FileError, TokpackError


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def published(path: StrPath, outdated: Path | None = None) -> Iterator[Path]:
    """Gives a hidden path beside `path`, at which to write a file or a folder. It takes its name if all goes well.

    A folder that is there is replaced, and the file `outdated` is removed, only once the new one is on disk.
    """
    target = Path(path).expanduser().absolute()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=target.parent) as folder:
            draft = Path(folder, target.name)
            yield draft
            for each in [*draft.rglob("*"), draft] if draft.is_dir() else [draft]:
                sync(each)
            with _set_aside(outdated or target, Path(folder, f"{target.name}.old"), outdated or draft.is_dir()):
                draft.replace(target)
    except OSError as error:
        if isinstance(error, TokpackError):
            raise
        raise FileError(f"cannot write {target}: {error.strerror or error}") from error


@contextlib.contextmanager
def _set_aside(old: Path, aside: Path, applies: object) -> Iterator[None]:
    if applies and old.exists():
        old.rename(aside)
    try:
        yield
    except BaseException:
        if aside.exists():
            aside.rename(old)
        raise
