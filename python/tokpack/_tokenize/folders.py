"""Tells the data in a folder from what lies beside it. It goes by the names alone, so it serves for objects too."""

import glob
import os
import re
from collections import defaultdict

from .._util.notices import log
from .._util.storage import URL
from .._util.text import counted
from ..errors import InputError

DATA_FILE = re.compile(
    r"\.(jsonl|ndjson|json|txt|arrow|parquet|csv|tsv|xlsx|xlsm)(\.gz|\.zst|\.zstd|\.xz|\.bz2)?\Z", re.IGNORECASE
)
# Beside a file of its own name, one of these is a table about that file, or the archive that it came in.
COMPANION = re.compile(r"\.(csv|tsv|xlsx|xlsm|xz|bz2)\Z", re.IGNORECASE)
TABLE_ABOUT_THE_DATA = re.compile(
    r"(.*[._ -])?(meta(data)?|index|manifest|stats|statistics|summary|report|counts?|sizes?|logs?|files)"
    r"\.(csv|tsv|xlsx)",
    re.IGNORECASE,
)
# Data in a compression or a format that tokpack does not read.
PACKED_DATA_FILE = re.compile(
    r"\.((jsonl|ndjson|json|txt|csv|tsv)\.(lz4|br|zip|7z|tar)\b|(xls|xlsb|ods)\Z)", re.IGNORECASE
)
NUMBERED_SHARD = re.compile(r"(?P<name>.*)-\d+(?P<total>-of-\d+)")
STORE_FILE = re.compile(r"/tokens/\d+-[0-9a-f]{16}\.idx\Z")
# What `datasets` writes beside its Arrow files.
DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|requirements)([-_]\w+)?(\.(txt|md|rst|cff|bib))?"
    r"|(.*[._-])?((sha\d*|md5|b2|check)sums?|sha\d+|md5)(\.txt)?|_success|.*\.crc|~\$.*",
    re.IGNORECASE,
)
# What Spark and archivers leave behind.
LEFTOVER_FOLDERS = {"_temporary", "_spark_metadata", "__MACOSX", "__pycache__"}


def data_among(files: list[str], given: str, are_all_text: bool = False) -> list[str]:
    """Returns the data files among those of a folder or glob, and logs the rest. With `are_all_text`, any file is one.

    Raises `InputError` if that would leave out data, or read some of it twice.
    """
    candidates = _without_side_files(files, given)
    data = candidates if are_all_text else _by_extension(candidates, given)
    if 0 < len(data) < len(files):
        passed_over = sorted(set(files) - set(data))
        log(f"passed over {counted(len(passed_over), 'file')} that tokpack does not take for data: {some(passed_over)}")
    return data


def _by_extension(files: list[str], given: str) -> list[str]:
    """Returns the files whose extension is that of data. Raises `InputError` as `data_among` does."""
    extension = DATA_FILE.search(files[0]) if files else None
    # A folder of very many files mostly has one kind, and then no file can be another's copy or companion.
    if extension and not COMPANION.search(files[0]) and all(file.endswith(extension[0]) for file in files):
        data = files
    elif data := _without_companions(list(filter(DATA_FILE.search, files))):
        _refuse_unread_data(data, [file for file in files if not DATA_FILE.search(file)], given)
        _refuse_duplicate_formats(data, given)
    _refuse_stale_shards(data, given)
    return data


def some(paths: list[str], limit: int = 20) -> str:
    return ", ".join(map(repr, paths[:limit])) + (", ..." if len(paths) > limit else "")


def _without_companions(data: list[str]) -> list[str]:
    """Leaves out the tables that describe other data files, and the archives of those that are unpacked."""
    if not any(map(COMPANION.search, data)):
        return data
    stems = {_stem(file) for file in data if not COMPANION.search(file)}
    kept = [file for file in data if not (COMPANION.search(file) and _stem(file) in stems)]
    return [file for file in kept if not TABLE_ABOUT_THE_DATA.fullmatch(os.path.basename(file))] or kept


def _without_side_files(files: list[str], given: str) -> list[str]:
    store_files = (file for file in files if file.endswith(".idx") and STORE_FILE.search(file))
    stores = tuple({os.path.dirname(os.path.dirname(file)) + "/" for file in store_files})
    names_in = defaultdict(list)
    for file in files:
        folder, slash, name = file.rpartition("/")
        names_in[folder + slash].append(name)
    side_files: set[str] = set()
    for folder, names in names_in.items():
        # What the user has named is wanted, whatever it is called.
        levels = set(folder.split("/")) - set(given.split("/"))
        if "_delta_log" in levels:
            raise InputError(
                f"{given} holds a Delta table, whose folder also has the files of its earlier versions. "
                "Pass its current files: deltalake.DeltaTable(path).file_uris()",
                path=given,
                reason="unsupported",
            )
        is_left_out = folder.startswith(stores) or levels & LEFTOVER_FOLDERS
        side_files.update(folder + name for name in (names if is_left_out else _side_files_among(names)))
    return [file for file in files if file not in side_files] if side_files else files


def _side_files_among(names: list[str]) -> list[str]:
    """Returns the names in one folder that are not those of data. An empty name stands for a store."""
    side_files = [*{"", *DESCRIPTIONS}.intersection(names), *filter(ABOUT_THE_DATA.fullmatch, names)]
    # `datasets` keeps the results of `map` beside a saved data set.
    caches = [name for name in names if name.startswith("cache-")]
    is_saved = caches and any(name in DESCRIPTIONS or name.startswith("data-00000-of-") for name in names)
    return side_files + caches if is_saved else side_files


def _refuse_unread_data(data: list[str], others: list[str], given: str) -> None:
    """Raises `InputError` if the files that cannot be read are plainly data too, or are most of the folder."""
    if not others:
        return
    stems = set(map(_stem, data))
    packed = [
        file for file in others if (found := PACKED_DATA_FILE.search(file)) and file[: found.start()] not in stems
    ]
    # Each data file may have an index and a checksum, and the folder a script or two.
    are_most = len(others) > 2 * len(data) + 2 or _size(others) > _size(data)
    if packed or are_most:
        pattern = f"{given.rstrip('/')}/**/*{data[0].removeprefix(_stem(data[0]))}"
        raise InputError(
            f"{given} has {len(others):,} files that tokpack does not read, beside {len(data):,} that it does: "
            f"{some(packed or others, 3)}. Unpack or convert them, or pass sample_by if all are text. "
            "To leave them out, pass a pattern" + ("" if "*" in given else f" such as {pattern!r}"),
            path=given,
            reason="unsupported",
        )


def _refuse_duplicate_formats(data: list[str], given: str) -> None:
    """Raises `InputError` for files that differ only in their compression or format."""
    by_stem = defaultdict(list)
    for file, stem in zip(data, map(_stem, data), strict=True):
        # A text file beside a file of records is no copy of it.
        by_stem[stem, ".txt" in file.removeprefix(stem).lower()].append(file)
    if twins := next((files for files in by_stem.values() if len(files) > 1), None):
        patterns = [f"*{file.removeprefix(_stem(file))}" for file in twins]
        raise InputError(
            f"{given} has {some(twins)}, which seem to hold the same records. "
            f"Pass a pattern that ends in one of {some(patterns)} or, if they differ, name each",
            path=given,
            reason="needs_option",
        )


def _refuse_stale_shards(data: list[str], given: str) -> None:
    """Raises `InputError` if shards of one name say that they are of different totals, as after saving twice."""
    totals = defaultdict(set)
    for shard in filter(None, (NUMBERED_SHARD.match(file) for file in data if "-of-" in file)):
        totals[shard["name"]].add(shard["total"])
    for name, own in totals.items():
        if len(own) > 1:
            patterns = [f"{glob.escape(name)}-*{total}*" for total in sorted(own)]
            raise InputError(
                f"{given} has the shards of several saves, of which the earlier may hold other records. "
                f"Pass the pattern of the last: one of {some(patterns)}",
                path=given,
                reason="needs_option",
            )


def _stem(file: str) -> str:
    return DATA_FILE.sub("", file)


def _size(files: list[str]) -> int:
    """Returns the bytes of those that are on a disk. An object's size would cost a request."""
    return sum(os.path.getsize(file) for file in files if not URL.match(file) and os.path.isfile(file))
