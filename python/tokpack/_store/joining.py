"""Joins stores, if their ids mean the same."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from .. import _native
from ..errors import MismatchError
from .provenance import warn_of_several_templates

if TYPE_CHECKING:
    from .store import TokenStore


def joined(stores: Sequence["TokenStore"], names: Sequence[str] = ()) -> _native.Documents:
    """Returns the stores' documents, one store after another. `names` are the user's own for them.

    Their tokenizers' files may differ, as long as each id stands for the same token. Otherwise it raises
    `MismatchError`.
    """
    first_of_each: dict[tuple[str, str | None], int] = {}
    for index, store in enumerate(stores):
        vocabulary = store._native.vocabulary
        if fingerprint := vocabulary["tokenizer"]:
            first_of_each.setdefault((fingerprint, vocabulary["tokenizer_config"]), index)
    if len(first_of_each) < 2:
        return _native.Documents.concat([store._native for store in stores])

    first, *others = first_of_each.values()
    tokens = stores[first]._tokenizer.native.spellings()
    for other in others:
        if difference := _first_difference(tokens, stores[other]._tokenizer.native.spellings()):
            both = (_described(stores[at], repr(names[at]) if names else f"store {at}") for at in (first, other))
            raise MismatchError(
                "the stores differ in their tokenizer: {} and {}. ".format(*both)
                + f"{difference}. Tokenize them with one tokenizer",
                reason="other_tokenizer",
            )
    shared = {
        "tokenizer": stores[first]._native.vocabulary["tokenizer"],
        "tokenizer_config": stores[first]._native.vocabulary["tokenizer_config"],
        "size": max(store.vocab_size or 0 for store in stores),
    }
    parts = [store._native.with_vocabulary({**store._native.vocabulary, **shared}) for store in stores]
    return _native.Documents.concat(parts)


def check_blendable(stores: Mapping[str, "TokenStore"]) -> None:
    """Raises `MismatchError` for named stores of different tokenizers, and for preference data beside other data."""
    joined([store.select([]) for store in stores.values()], list(stores))
    warn_of_several_templates(stores.values())


def _first_difference(tokens: list[str | None], others: list[str | None]) -> str | None:
    for id, pair in enumerate(itertools.zip_longest(tokens, others)):
        if pair[0] != pair[1]:
            first, second = ("unused" if token is None else repr(token) for token in pair)
            return f"The id {id} is {first} in the first and {second} in the second"
    return None


def _described(store: "TokenStore", name: str) -> str:
    """Names a store and its tokenizer. A view has no path, but its tokenizer's folder lies within its store's."""
    folder = store.tokenizer_path
    where = f" ({os.path.dirname(os.path.dirname(folder))})" if folder else ""
    return f"{name}{where} was made with {store.tokenizer_name or folder}"
