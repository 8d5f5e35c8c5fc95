"""What in the data deserves a warning, in plain words."""

from collections.abc import Mapping
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from .._store.store import TokenStore
from .._tokenize.losses import DISCARDS
from ..errors import RecordReason

# The other reasons are limits and filters that the user chose.
FAULTS = (*get_args(RecordReason), "nothing_to_learn")
MANY_DUPLICATES = 0.01
SIMILARITY = 0.8
MEANINGS = {
    "without_eos": "no EOS at the end. From those a model does not learn to stop, and a scan for EOS misses them",
    "double_bos": "BOS twice at the start. Most likely both the text and the tokenizer supplied one",
    "control_strings": 'a control token inside the text. To keep such strings as text, pass special_tokens="text"',
    "duplicates": "the same tokens as an earlier document",
    "near_duplicates": f"nearly the same tokens as another. See `tokpack filter --similarity {SIMILARITY}`",
}


def survey(store: TokenStore, is_duplicate: NDArray[np.bool_], is_near_duplicate: NDArray[np.bool_]) -> dict[str, Any]:
    """Reads every document, and returns how many have each of the `MEANINGS`."""
    bos = store._native.vocabulary["bos_id"]
    if store._tokenizer_files():
        bos = next(iter(store._tokenizer.native.prefix), store._tokenizer._special_id("bos"))
    found = store._native.survey({"bos": bos, "all": control_ids(store)})
    masks = {"duplicates": is_duplicate, "near_duplicates": is_near_duplicate}
    return found | {name: {"documents": int(mask.sum()), "first": int(mask.argmax())} for name, mask in masks.items()}


def control_ids(store: TokenStore) -> list[int]:
    """Returns the ids that stand for no text."""
    ids = set() if store.eos_id is None else {store.eos_id}
    if store._tokenizer_files():
        added = store._tokenizer.native.added_tokens
        # The unknown token stands for text, and controls nothing.
        ids |= {token["id"] for token in added if token["special"] and "unk" not in token["content"].lower()}
    return sorted(ids)


def warnings(store: TokenStore, found: dict[str, Any]) -> list[str]:
    applies = {
        # A chat's template writes control tokens, and may end its turns with another token than EOS.
        "without_eos": not store.has_loss_masks or found["without_eos"]["documents"] < len(store),
        "control_strings": not store.has_loss_masks,
        "duplicates": found["duplicates"]["documents"] >= MANY_DUPLICATES * len(store),
        "near_duplicates": found["near_duplicates"]["documents"] >= MANY_DUPLICATES * len(store),
    }
    said = [
        f"{count:,} of {len(store):,} documents {'has' if count == 1 else 'have'} {meaning}. "
        f"The first is document {found[name]['first']:,}."
        for name, meaning in MEANINGS.items()
        if (count := found[name]["documents"]) and applies.get(name, True)
    ]
    counts: Mapping[str, Any] = store.counts
    said += [
        f"The chat template discarded {counts[name]:,} {what}." for name, what in DISCARDS.items() if name in counts
    ]
    if faults := sum(count for reason, count in counts["dropped"].items() if reason in FAULTS):
        said.append(f"{faults:,} of {counts['records']:,} records were unusable. See `tokpack info --skipped`.")
    if store.eos_id is None:
        said.append("The EOS id is unknown, so the ends of the documents were not checked. Pass eos_id (--eos-id).")
    return said
