"""Reads the states of earlier releases, which were nested and had no checksum."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import MismatchError

# Version 1 of a stream's state has phrases for these guards.
STREAM_GUARDS = {
    "the files' names, sizes and ETags": "files",
    "the worker": "worker",
    "the number of workers": "workers",
}


def fields_of(state: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Returns today's `keys` of an older state. Raises `MismatchError` if it lacks one."""
    fields = copy.deepcopy({"skips": [], **state})
    try:
        if state["format"] == "tokpack-stream":
            fields["step"] = state["rows"]
            fields["guards"] = {STREAM_GUARDS.get(key, key): value for key, value in state["guards"].items()}
        return {key: fields[key] for key in keys}
    except KeyError as error:
        raise MismatchError(
            f"the state is damaged: it lacks {error}. Load an earlier checkpoint", reason="damaged"
        ) from None
