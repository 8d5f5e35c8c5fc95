"""What saved states are compared by.

States outlive releases, so these keys never change. An option that is added later is written only where it differs
from the default that it first had, and whatever cannot change a row is never written.
"""

from collections.abc import Callable, Mapping
from typing import Any

PACKING_KEYS = ("seq_len", "strategy", "overflow", "seed", "max_documents", "align", "window")


def packing_identity(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options of `pack` that decide a plan."""
    identity = {key: options[key] for key in PACKING_KEYS}
    if options.get("share_prefix"):
        identity["share_prefix"] = True
    return identity


def differences(saved: Mapping[str, Any], now: Mapping[str, Any], show: Callable[[Any], str] = str) -> list[str]:
    """Describes each key in which two identities differ. A key that one of them lacks counts as None there."""
    changed = (key for key in {**now, **saved} if saved.get(key) != now.get(key))
    return [f"{key} was {show(saved.get(key))} and is now {show(now.get(key))}" for key in changed]
