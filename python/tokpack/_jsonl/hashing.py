"""Hashes records for `split`, so that those which would be trained alike go to one side."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._util.progress import progress_bar, show_documents
from ..errors import ArgumentError

# Of the first of these sets of which a record has a field, those that it has are its content. Ids and scores are not.
CONTENT_FIELDS = (
    ["messages"],
    ["conversations"],
    ["instruction", "input"],
    ["prompt"],
    ["text"],
    ["chosen", "rejected"],
)


def record_hashes(records: Iterable[Any], count: int, by: str, progress: bool | None) -> NDArray[np.uint64]:
    """Returns each record's hash of its `"content"`, of the whole `"record"`, or of the field that `by` names."""
    encode = json.JSONEncoder(sort_keys=True).encode
    hashes = np.empty(count, np.uint64)
    with progress_bar("hashing", progress):
        for index, record in enumerate(records):
            show_documents(index, count)
            hashes[index] = int(_native.fingerprint(encode(_hashed_part(record, by, index)).encode())[:16], 16)
    return hashes


def _hashed_part(record: Any, by: str, index: int) -> Any:
    """Returns the part of a record that decides its side. Raises `ValueError` if it lacks the field that `by` names."""
    fields = record if isinstance(record, dict) else {}
    if by == "content":
        contents = ([fields[name] for name in names if fields.get(name)] for names in CONTENT_FIELDS)
        return next(filter(None, contents), record)
    if by not in fields and by != "record":
        raise ArgumentError(f"record {index} has no field {by!r} to split by. Name one that all records have")
    return fields.get(by, record)
