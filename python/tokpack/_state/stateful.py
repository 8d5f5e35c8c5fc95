"""Saves a state through `torch.distributed.checkpoint`."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import MismatchError


class Stateful:
    """Shows a loader's or a stream's state as one JSON string.

    `torch.distributed.checkpoint` loads only the keys that a fresh object has, and this one key is the same in every
    release. It keeps one rank's value for each key, so ranks with different states need different keys.
    """

    def __init__(self, save: Callable[[], Any], load: Callable[[Any], None], key: str = "state") -> None:
        self._save = save
        self._load = load
        self._key = key

    def __repr__(self) -> str:
        return f"<Stateful for torch.distributed.checkpoint, with the key {self._key!r}>"

    def state_dict(self) -> dict[str, str]:
        """Returns the state as it is now."""
        return {self._key: json.dumps(self._save())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads what `state_dict` returned. Raises `MismatchError` as the loader or the stream would."""
        try:
            own = json.loads(state[self._key])
        except (KeyError, TypeError, ValueError):
            raise MismatchError(
                f"this state has no JSON under {self._key!r}. Pass what stateful().state_dict() returned on this rank",
                reason="unsupported",
            ) from None
        self._load(own)
