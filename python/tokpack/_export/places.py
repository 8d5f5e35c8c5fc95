"""Decides whether an export may go to a path. It replaces only an earlier export, and only what that wrote."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from .. import _native
from .._util.arguments import require
from .._util.storage import Location, Url, first_bytes, locate, names_in, size_of
from ..errors import StoreError

TOKEN_FILE = re.compile(r"(token_ids|labels_mask)_part_\d+\.(npy|csv\.gz)|\d+_unshuffled\.ds(\.\w+)?")
TOKENIZER_FOLDER = "tokenizer"
# The hash of the files beside it that a user might edit. It shows that they are tokpack's, and hold none of their work.
MARK = ".exported"
MEGATRON_MAGIC = b"MMIDIDX"
PARQUET_MAGIC = b"PAR1"
ARROW_MAGIC = b"\xff" * 4
ID_COLUMNS = {"input_ids", "chosen_ids"}
SETTINGS_FILE = "settings.yaml"
AXOLOTL_CACHE = "axolotl-cache"
# A folder for `datasets.load_from_disk`, with the caches that its readers leave there.
TABLE_FILE = re.compile(
    rf"data-00000-of-00001\.arrow|state\.json|dataset_info\.json|settings\.yaml|cache-\w+\.arrow|{AXOLOTL_CACHE}"
)


class Place(NamedTuple):
    """Where an export goes."""

    path: Location
    replaces: bool
    """Whether it may replace what is there when it is done. Otherwise that would be another run's."""


def megatron_pair(prefix: Location) -> list[Location]:
    return [locate(f"{prefix}.bin"), locate(f"{prefix}.idx")]


def for_a_pair(prefix: Location, overwrite: bool) -> Place:
    """Raises `StoreError` unless Megatron's two files may be written at that prefix."""
    tokens, index = megatron_pair(prefix)
    # Only its index tells a file of tokens from any other .bin.
    if size_of(tokens) is not None and size_of(index) is None:
        message = f"{tokens} has no .idx beside it, so it is left alone. Name another path, or delete it"
        raise StoreError(message, path=tokens, reason="exists")
    for_a_file(tokens, overwrite, b"")
    for_a_file(index, overwrite, MEGATRON_MAGIC)
    return Place(prefix, overwrite)


def for_a_file(path: Location, overwrite: bool, magic: bytes = PARQUET_MAGIC) -> Place:
    """Raises `StoreError` unless the path is free, or has an export that begins with `magic` and is to be replaced."""
    is_folder = names_in(path) is not None
    if is_folder or size_of(path) is not None:
        if is_folder or not magic.startswith(first_bytes(path, len(magic))):
            raise _not_an_export(path)
        if magic in (PARQUET_MAGIC, ARROW_MAGIC) and _is_a_table_without_ids(path, magic):
            raise _not_an_export(path)
        _require_overwrite(path, overwrite)
    return Place(path, overwrite)


def for_a_folder(path: Location, overwrite: bool, tokenizer_files: dict[str, bytes]) -> Place:
    """Raises `StoreError` unless the path is free, or has an earlier export that is to be replaced."""
    names = names_in(path)
    if not names:
        if names is None and size_of(path) is not None:
            raise _not_an_export(path)
        return Place(path, overwrite)
    if not all(TOKEN_FILE.fullmatch(name) or name in (TOKENIZER_FOLDER, _native.UNFINISHED_MARK) for name in names):
        raise _not_an_export(path)
    # An export that was cut off in a bucket is of no use to anyone.
    if _native.UNFINISHED_MARK in names:
        return Place(path, replaces=True)
    if TOKENIZER_FOLDER in names and not _is_only_a_copy(locate(f"{path}/{TOKENIZER_FOLDER}"), tokenizer_files):
        raise StoreError(
            f"{path}/{TOKENIZER_FOLDER} has files that no export wrote, and would lose them. Move it away, or name "
            "another path",
            path=path,
            reason="exists",
        )
    _require_overwrite(path, overwrite)
    return Place(path, replaces=True)


def for_a_table_folder(path: Path, overwrite: bool) -> Place:
    """Raises `StoreError` unless the path is free, or has an earlier export for a fine-tuning tool, to be replaced."""
    names = names_in(path)
    if not names:
        return for_a_folder(path, overwrite, {})
    # Without the mark, it is a table that `datasets` has saved.
    if MARK not in names or not all(name == MARK or TABLE_FILE.fullmatch(name) for name in names):
        raise _not_an_export(path)
    settings = path / SETTINGS_FILE
    if settings.exists() and (path / MARK).read_bytes() != _hash_of({SETTINGS_FILE: settings.read_bytes()}):
        message = f"{settings} has been edited, and the changes would be lost. Move it away, or name another path"
        raise StoreError(message, path=path, reason="exists")
    _require_overwrite(path, overwrite)
    return Place(path, replaces=True)


def write_marked(folder: Path, files: dict[str, bytes]) -> None:
    """Writes files into a folder, with the mark that shows whether they have been changed since."""
    marked = files and {**files, MARK: _hash_of(files)}
    for name, content in marked.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _is_a_table_without_ids(path: Location, magic: bytes) -> bool:
    """Whether a file on a disk is a table of something else, such as the text that was tokenized."""
    if isinstance(path, Url):
        return False
    pyarrow = require("pyarrow", "hf")
    try:
        if magic == PARQUET_MAGIC:
            schema = require("pyarrow.parquet", "hf").read_schema(path)
        else:
            schema = pyarrow.ipc.open_stream(str(path)).schema
    except pyarrow.ArrowInvalid:
        return False
    return ID_COLUMNS.isdisjoint(schema.names)


def _is_only_a_copy(folder: Location, new_files: dict[str, bytes]) -> bool:
    """Whether a tokenizer's folder is as an export wrote it, or has just the files that are about to be written."""
    if isinstance(folder, Url):
        files = {os.path.relpath(each, folder): _native.read_object(each) for each in _native.list_objects(folder)}
    else:
        files = {str(each.relative_to(folder)): each.read_bytes() for each in folder.rglob("*") if each.is_file()}
    mark = files.pop(MARK, None)
    return bool(files) and (mark == _hash_of(files) or files == new_files)


def _hash_of(files: dict[str, bytes]) -> bytes:
    listing = "".join(f"{name} {_native.fingerprint(content)}\n" for name, content in sorted(files.items()))
    return _native.fingerprint(os.fsencode(listing)).encode()


def _require_overwrite(path: Location, overwrite: bool) -> None:
    if not overwrite:
        raise StoreError(f"{path} exists. Pass overwrite=True (--overwrite) to replace it", path=path, reason="exists")


def _not_an_export(path: Location) -> StoreError:
    message = f"{path} exists and is not such an export, so it is left alone. Name another path"
    return StoreError(message, path=path, reason="exists")
