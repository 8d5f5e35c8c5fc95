"""Saves a state through `torch.distributed.checkpoint`."""

import json
from collections.abc import Mapping
from typing import Any, Protocol

from ..errors import MismatchError


class HasState(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Stateful:
    """Shows a loader's or a stream's state as one JSON string.

    `torch.distributed.checkpoint` flattens dicts and lists, and loads only the keys that a fresh object has. It also
    keeps one rank's value for each key, so a state that differs among the ranks needs a `key` that does too.
    """

    def __init__(self, owner: HasState, key: str) -> None:
        self._owner = owner
        self._key = key

    def state_dict(self) -> dict[str, str]:
        """Returns the state as it is now."""
        return {self._key: json.dumps(self._owner.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads what `state_dict` returned. Raises `MismatchError` as the loader or the stream would."""
        try:
            own = json.loads(state[self._key])
        except (KeyError, TypeError, ValueError):
            raise MismatchError(
                f"this state has no JSON under {self._key!r}. Pass what stateful().state_dict() returned on this rank",
                reason="unsupported",
            ) from None
        self._owner.load_state_dict(own)
