"""Finds the data files that paths, folders and globs stand for."""

import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator

from . import _urls
from ._arguments import StrPath
from .errors import InputError

DATA_FILE = re.compile(r"\.(jsonl|ndjson|json|txt|arrow|parquet)(\.gz|\.zst|\.zstd)?\Z", re.IGNORECASE)
STORE_FILE = re.compile(r"/tokens/\d+-[0-9a-f]{16}\.idx\Z")
# What `datasets` writes beside its Arrow files.
DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")

logger = logging.getLogger("tokpack")


def absolute(place: StrPath) -> str:
    return _urls.checked(str(place)) if _urls.is_url(place) else os.path.abspath(os.path.expanduser(place))


def local(name: str, place: StrPath) -> str:
    if _urls.is_url(place):
        raise ValueError(f"{name} must be on a file system, not in object storage")
    return absolute(place)


def expand(place: StrPath) -> list[str]:
    """The path itself if it exists, else what it matches as a glob, in sorted order."""
    if os.fspath(place) and os.path.lexists(absolute(place)):
        return [absolute(place)]
    return sorted(map(absolute, glob.glob(os.path.expanduser(place), recursive=True)), key=_components)


def is_store(folder: str) -> bool:
    def has(name: str) -> bool:
        return os.path.exists(os.path.join(folder, name))

    return (has("manifest.json") and (has("tokens") or has("origins"))) or bool(
        glob.glob("unfinished/*/job.json", root_dir=folder)
    )


def find_data_files(places: Iterable[StrPath], output: str | None = None) -> list[str]:
    """Files that are named are taken whatever their extension; of a folder or glob, only the data files."""
    found: list[str] = []
    passed_over: list[str] = []
    for place in places:
        files, are_named = _files_of(place, output)
        data = _data_among(files) or (files if are_named else [])
        if not data:
            raise InputError(
                f"{os.fspath(place)} holds no .jsonl, .json, .txt, .parquet or .arrow files, plain or compressed"
                + (
                    f", only {_some(files)}. Name files with other extensions one by one"
                    if files
                    else ". Check the path"
                )
            )
        found += data
        passed_over += sorted(set(files) - set(data))
    if passed_over:
        logger.warning("passed over %d that are not data files: %s", len(passed_over), _some(passed_over))
    return found


def _files_of(place: StrPath, output: str | None) -> tuple[list[str], bool]:
    """The files, and whether the place names them itself rather than a folder of them."""

    def is_input(match: str) -> bool:
        return output is None or match == absolute(place) or not match.startswith(output + os.sep)

    if _urls.is_url(place):
        found, is_one = _urls.objects(absolute(place))
        return [*filter(is_input, found)], is_one
    if not (matches := [*filter(is_input, expand(place))]):
        raise InputError(f"{os.fspath(place)}: there is no such file, and no file matches it. Check the path")
    # A glob with ** matches a folder and also what is in it.
    files = list(dict.fromkeys(file for match in matches for file in _walk(match, output, frozenset())))
    return files, files == matches


def _data_among(files: list[str]) -> list[str]:
    """It goes by the names alone, so it serves for objects too."""
    places = [os.path.split(file) for file in files]
    # `datasets` keeps the results of `map` beside a saved data set.
    saved = {folder for folder, name in places if name in DESCRIPTIONS or name.startswith("data-00000-of-")}
    stores = {os.path.dirname(folder) + "/" for folder, name in places if STORE_FILE.search(f"{folder}/{name}")}
    return [
        file
        for file, (folder, name) in zip(files, places, strict=True)
        if DATA_FILE.search(name)
        and name not in DESCRIPTIONS
        and not (name.startswith("cache-") and folder in saved)
        and not file.startswith(tuple(stores))
    ]


def _walk(path: str, output: str | None, ancestors: frozenset[str]) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
        return
    real = os.path.realpath(path)
    if real in ancestors or (output is not None and real == os.path.realpath(output)):
        return
    if is_store(path):
        yield path + os.sep
        return
    try:
        names = sorted(name for name in os.listdir(path) if not name.startswith("."))
    except OSError as error:
        raise InputError(f"{path} cannot be listed: {error.strerror}. Check the permissions") from None
    for name in names:
        yield from _walk(os.path.join(path, name), output, ancestors | {real})


def _components(path: str) -> list[str]:
    return path.split(os.sep)


def _some(paths: list[str], most: int = 20) -> str:
    return ", ".join(map(repr, paths[:most])) + (", ..." if len(paths) > most else "")
