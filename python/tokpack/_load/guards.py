"""Says how a source differs from the one that a state was saved with."""

from collections.abc import Mapping
from typing import Any

from .._pack.identity import differences
from .._store.store import TokenStore

# What a state must agree in, and the word for each.
GUARDS = {
    "seq_len": "seq_len",
    "documents": "the number of documents",
    "tokens": "the number of tokens",
    "content": "the content fingerprint",
    "selection": "the fingerprint of the view",
    "lengths": "the fingerprint of the lengths",
    "sample": "the fingerprint of a sample of the documents",
    "packing": "the packing",
    "plan": "the plan's fingerprint",
}
OLDER_RULES = (
    "if an earlier release saved it, the cause is that the rules for chats have changed, "
    "and a JsonlDataset follows the new ones"
)


def first_difference(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Describes the first of the guards that differs, as the later ones follow from it."""
    for name, words in GUARDS.items():
        if name in now and saved[name] != now[name] and None not in (saved[name], now[name]):
            if name == "packing":
                return differences(saved[name], now[name], repr)
            return [f"{words} was {saved[name]} and is now {now[name]}"]
    return []


def source_differences(name: str, saved: Mapping[str, Any], now: Mapping[str, Any], store: TokenStore) -> list[str]:
    """Describes the first difference and its likely cause, if there is any."""
    found = first_difference(saved, now)
    has_other_documents = any(saved[guard] != now[guard] for guard in ("documents", "tokens", "content", "sample"))
    if found and has_other_documents and store._native.has_chats_made_on_demand:
        found.append(OLDER_RULES)
    if found and store._native.has_appended_shards:
        found.append(_advice_after_an_append(saved, store))
    return [f"in {name!r}, {each}" if name else each for each in found]


def _advice_after_an_append(saved: Mapping[str, Any], store: TokenStore) -> str:
    for number, revision in enumerate(store.revisions[:-1]):
        if revision._native.known_fingerprint == saved["content"]:
            return f"the store has been appended to since, and the state loads on store.revisions[{number}]"
    return "the store has been appended to, and a state from before that loads on data made of store.revisions[k]"
