"""A stream's saved state. `docs/format.md` specifies it."""

import copy
from collections.abc import Mapping
from typing import Any, Final, cast

from .._pack.identity import arguments_to_resume, differences
from ..errors import MismatchError
from ..results import Counts, StreamProgress, StreamState

FORMAT: Final = "tokpack-stream"
VERSION = 2
# Version 1 differs only in having phrases for these keys.
VERSION_1_KEYS = {
    "the files' names, sizes and ETags": "files",
    "the worker": "worker",
    "the number of workers": "workers",
}
# A state's counts are flat, so these groups of them have their name and a dot as a prefix.
COUNT_GROUPS = ("dropped", "unread_keys")


def flat_counts(counts: Mapping[str, Any]) -> dict[str, int]:
    flat = {name: count for name, count in counts.items() if name not in COUNT_GROUPS}
    for group in COUNT_GROUPS:
        flat |= {f"{group}.{name}": count for name, count in counts.get(group, {}).items()}
    return flat


def nested_counts(flat: Mapping[str, int]) -> Counts:
    counts: dict[str, Any] = {"records": 0, "documents": 0, "tokens": 0, "dropped": {}}
    for name, count in flat.items():
        group, dot, member = name.partition(".")
        if dot:
            counts.setdefault(group, {})[member] = count
        else:
            counts[name] = count
    return cast(Counts, counts)


def start_of(epoch: int) -> StreamProgress:
    return StreamProgress(epoch=epoch, rows=0, round=0, window=0, position=None, row=0, counts={})


def saved_state(progress: StreamProgress, date: int, guards: dict[str, Any]) -> StreamState:
    state: StreamState = {"format": FORMAT, "version": VERSION, "date": date, "guards": guards, **progress}
    return copy.deepcopy(state)


def read_state(state: Mapping[str, Any]) -> tuple[StreamProgress, int, dict[str, Any]]:
    """Returns the progress, the date and the guards of a state of any version."""
    keys = StreamProgress.__required_keys__
    if not isinstance(state, Mapping) or state.get("format") != FORMAT or not {"guards", "date", *keys} <= set(state):
        raise MismatchError(
            "this is not the state of a tokpack StreamingDataset. Pass what its state_dict() returned",
            reason="unsupported",
        )
    if state.get("version") not in (1, VERSION):
        raise MismatchError(
            f"the state has format version {state.get('version')}, not {VERSION}. Upgrade tokpack",
            reason="newer_format",
        )
    progress = cast(StreamProgress, {name: copy.deepcopy(state[name]) for name in start_of(0)})
    guards = {VERSION_1_KEYS.get(key, key): value for key, value in state["guards"].items()}
    return progress, state["date"], guards


def check_guards(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Raises `MismatchError` unless a state's guards are those of this reader."""
    if found := differences(saved, now):
        found += arguments_to_resume(saved, now)
        raise MismatchError(
            f"the state is from another run: {'; '.join(found)}. "
            "A stream resumes only with the same ranks, workers, files and options; a Loader resumes on any ranks. "
            "Each rank must save its own state: with torch.distributed.checkpoint, that is stream.stateful()",
            reason="other_options" if saved.get("files") == now["files"] else "other_data",
        )
