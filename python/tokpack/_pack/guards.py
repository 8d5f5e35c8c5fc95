"""Says how a source differs from the one that a state was saved with."""

from collections.abc import Mapping
from typing import Any

from .._store.splitting import STATES_OF_OTHER_SPLITS
from .._store.store import TokenStore
from .._util.notices import warn
from .identity import arguments_to_resume, differences

# What a state must agree in, and the word for each.
GUARDS = {
    "seq_len": "seq_len",
    "documents": "the number of documents",
    "tokens": "the number of tokens",
    "content": "the content fingerprint",
    "selection": "the fingerprint of the view",
    "merged_selection": "the fingerprint of the view",
    "lengths": "the fingerprint of the lengths",
    "sample": "the fingerprint of a sample of the documents",
    "groups": "the fingerprint of the groups",
    "packing": "the packing",
    "plan": "the plan's fingerprint",
}


def first_difference(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Describes the first of the guards that differs, as the later ones follow from it."""
    for name, words in GUARDS.items():
        if None not in (saved.get(name), now.get(name)) and _value(saved, name) != _value(now, name):
            if name == "packing":
                return differences(saved[name], now[name], repr) + arguments_to_resume(saved[name], now[name])
            return [f"{words} was {saved[name]} and is now {now[name]}"]
    return []


def _value(identity: Mapping[str, Any], name: str) -> Any:
    return identity[name].partition("/")[0] if name == "sample" else identity[name]


def _is_a_view(identity: Mapping[str, Any]) -> bool:
    return bool(identity["selection"] or identity.get("merged_selection"))


def is_tokenized_anew(saved: Mapping[str, Any], now: Mapping[str, Any], store: TokenStore) -> bool:
    """Whether a source is a `JsonlDataset` whose documents seem to differ only because the rules have changed."""
    saved_rules, rules = (identity["sample"].partition("/")[2] for identity in (saved, now))
    has_same_setup = all(saved.get(name) == now.get(name) for name in ("seq_len", "documents", "packing"))
    # A split by content would have put other documents on each side.
    has_same_choice = _is_a_view(saved) == _is_a_view(now) and not store._splits
    return bool(rules and rules != saved_rules and has_same_setup and has_same_choice and first_difference(saved, now))


def source_differences(name: str, saved: Mapping[str, Any], now: Mapping[str, Any], store: TokenStore) -> list[str]:
    """Describes the first difference that keeps a state from loading, and its likely cause, if there is any."""
    if is_tokenized_anew(saved, now, store):
        warn(
            f"the records of {repr(name) if name else 'this JsonlDataset'} now give other tokens than when this state "
            "was saved, as the rules have changed since. It goes on from the saved row, but some rows are other ones"
        )
        return []
    found = first_difference(saved, now)
    if found and store._splits:
        found.append(STATES_OF_OTHER_SPLITS)
    if found and store._native.has_appends:
        found.append(_advice_after_an_append(saved, store))
    return [f"in {name!r}, {each}" if name else each for each in found]


def _advice_after_an_append(saved: Mapping[str, Any], store: TokenStore) -> str:
    for number, documents in enumerate(store._native.revision_sizes[:-1]):
        if documents == saved["documents"] and store.revisions[number]._native.known_fingerprint == saved["content"]:
            return (
                f"the store has been appended to since, and the state loads on store.revisions[{number}], "
                f"which in a run's file is `revision: {number}`"
            )
    return "the store has been appended to, and a state from before that loads on data made of store.revisions[k]"
