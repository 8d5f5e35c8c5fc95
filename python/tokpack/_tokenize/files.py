"""Finds the data files that paths, folders and globs stand for."""

import glob
import os
from collections import Counter
from collections.abc import Iterable

from .._util.notices import warn
from .._util.storage import Url, absolute, locate
from ..errors import InputError
from ..options import StrPath
from .folders import data_among, some
from .held_out import refuse_held_out_files


def expand(pattern: StrPath) -> list[str]:
    """Returns the path itself if it exists, and else what it matches as a glob, in sorted order."""
    if os.fspath(pattern) and os.path.lexists(absolute(pattern)):
        return [absolute(pattern)]
    matches = map(absolute, glob.glob(os.path.expanduser(pattern), recursive=True))
    return sorted(matches, key=lambda path: path.split(os.sep))


def is_store(folder: str) -> bool:
    """Whether a folder holds a store, finished or not."""

    def has(name: str) -> bool:
        return os.path.exists(os.path.join(folder, name))

    if has("manifest.json") and (has("tokens") or has("origins")):
        return True
    return bool(glob.glob("unfinished/*/job.json", root_dir=folder))


def find_data_files(
    paths: StrPath | Iterable[StrPath],
    output: str | None = None,
    takes_held_out: bool = False,
    once: bool = False,
    sample_by: str | None = None,
) -> list[str]:
    """Returns the files that are named, whatever their extension, and the data files of each folder or glob."""
    found: list[str] = []
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        given = str(locate(path))
        files, are_named = _files_of(path, output)
        data = (
            files
            if files == [given]
            else data_among(files, given, sample_by is not None) or (files if are_named else [])
        )
        if not data:
            fix = ". Check the path"
            if files:
                fix = f", only {some(files)}. For text, pass sample_by (--sample-by). Name any other files one by one"
            raise InputError(
                f"{os.fspath(path)} holds no .jsonl, .json, .csv, .tsv, .xlsx, .txt, .parquet or .arrow files, "
                f"plain or compressed{fix}",
                path=locate(path),
                reason="not_found",
            )
        if len(data) > 1 and not takes_held_out:
            refuse_held_out_files(data, given, sample_by == "document")
        found += data
    if once:
        return list(dict.fromkeys(found))
    _warn_of_repeats(found)
    return found


def _warn_of_repeats(files: list[str]) -> None:
    if len(set(files)) < len(files):
        repeated = [file for file, count in Counter(files).items() if count > 1]
        warn(
            f"a file that is among the inputs more than once is read each time, as for {len(repeated):,} here: "
            f"{some(repeated)}. Unless that is meant, name each file or folder once"
        )


def _files_of(path: StrPath, output: str | None) -> tuple[list[str], bool]:
    """Returns the files, and whether the path names them itself rather than a folder of them."""
    location = locate(path)

    def is_input(match: str) -> bool:
        return output is None or match == str(location) or not match.startswith(output + os.sep)

    if output is not None and (str(location) + os.sep).startswith(output + os.sep) and not os.path.isfile(location):
        raise InputError(
            f"{location} is within the output {output}, where no input is looked for. Name another output",
            path=location,
            reason="unsupported",
        )
    if isinstance(location, Url):
        found, is_one = location.objects()
        return list(filter(is_input, found)), is_one
    matches = list(filter(is_input, expand(path)))
    if not matches:
        raise InputError(
            f"{os.fspath(path)}: there is no such file, and no file matches it. Check the path",
            path=location,
            reason="not_found",
        )
    # A glob with ** matches a folder and also what is in it.
    files = [file for match in matches for file in _walk(match, output, frozenset())]
    if len(matches) > 1:
        files = list(dict.fromkeys(files))
    return files, files == matches


def _walk(path: str, output: str | None, ancestors: frozenset[str]) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    real = os.path.realpath(path)
    if real in ancestors or (output is not None and real == os.path.realpath(output)):
        return []
    if is_store(path):
        return [path + os.sep]
    try:
        with os.scandir(path) as listing:
            # The listing tells that, which spares a call to the system for each file.
            is_a_plain_file = {entry.name: entry.is_file(follow_symlinks=False) for entry in listing}
    except OSError as error:
        raise InputError(
            f"{path} cannot be listed: {error.strerror}. Check the permissions", path=path, reason="unreadable"
        ) from None
    prefix = os.path.join(path, "")
    files = []
    for name in sorted(is_a_plain_file):
        if name.startswith("."):
            continue
        if is_a_plain_file[name]:
            files.append(prefix + name)
        else:
            files += _walk(prefix + name, output, ancestors | {real})
    return files
