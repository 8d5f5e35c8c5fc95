"""Files and folders that appear whole or not at all. The core syncs and renames them, as it does a store's."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from .. import _native
from ..errors import FileError, TokpackError
from .storage import Location, Url


@contextlib.contextmanager
def draft_folder(target: Location) -> Iterator[_native.StagingDir]:
    """Gives a hidden folder beside `target`, and removes it afterwards. A failure to write raises `FileError`.

    For a URL, it is a temporary folder.
    """
    try:
        with contextlib.closing(_native.StagingDir(target if isinstance(target, Url) else target.parent)) as folder:
            yield folder
    except TokpackError:
        raise
    except OSError as error:
        raise FileError(
            f"cannot write {target}: {error.strerror or error}", path=target, reason="os_error", errno=error.errno
        ) from error


@contextlib.contextmanager
def atomic_write(target: Location, replaces: bool = True) -> Iterator[Path]:
    """Gives a hidden path at which to write a file or a folder. It becomes `target` if all goes well.

    Unless it `replaces` what is there by then, that raises `StoreError`.
    """
    with draft_folder(target) as folder:
        yield folder.draft
        folder.publish(target, None, replaces)
