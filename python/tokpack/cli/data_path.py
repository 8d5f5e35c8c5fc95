"""Megatron's `--data-path` for a store, and what Megatron would get wrong with it."""

import shlex
from typing import TYPE_CHECKING

from ..errors import ArgumentError

if TYPE_CHECKING:
    from .._store.store import TokenStore

# Megatron splits each prefix by its documents, and its usual `--split 969,30,1` has a part of one in a thousand.
FEWEST_DOCUMENTS = 1000
# It numbers the prefixes of a blend in 16 bits.
TOO_MANY_PREFIXES = 32_767


def data_path(store: "TokenStore", weight: float | None) -> list[str] | None:
    """Returns the prefixes, each after its share of `weight` if that is given."""
    # Megatron would train on prompts, and on the bad answers of preference data.
    shards = None if store.has_loss_masks or store._native.preference_shape else store._native.megatron_prefixes
    if not shards or weight is None:
        return None if shards is None else [prefix for prefix, _, _ in shards]
    if not 0 < weight < float("inf"):
        raise ArgumentError(f"--weight must be above 0, not {weight}")
    all_tokens = sum(tokens for _, _, tokens in shards)
    words = []
    for prefix, _, own in shards:
        words += [f"{weight * own / all_tokens:.9g}", prefix]
    return words


def warnings(store: "TokenStore", path: str, weight: float | None) -> list[str]:
    """Returns what would go wrong if Megatron read the store's own prefixes, each with its cure."""
    if store._native.preference_shape and weight is not None:
        return ["Megatron would train on the bad answers of preference data, so there is no --data-path"]
    if store.has_loss_masks and weight is not None:
        return [
            "Megatron ignores the loss masks and would train on the prompts too, so there is no --data-path. Use "
            f"Loader.as_dataset(), or tokpack export {shlex.quote(path)} --format bridge --seq-len N --output FILE"
        ]
    if not data_path(store, None):
        return []
    documents = [own for _, own, _ in store._native.megatron_prefixes or []]
    export = f"export it as one prefix: tokpack export {shlex.quote(path)} --format megatron --output PREFIX"
    found = []
    if min(documents) < FEWEST_DOCUMENTS:
        cure = export if sum(documents) >= FEWEST_DOCUMENTS else "give it --split 100,0,0"
        found.append(
            f"a shard is tiny, with only {min(documents):,} of the documents. Megatron applies --split to each shard, "
            f"and hangs or fails if a part is left empty, so {cure}"
        )
    if len(documents) >= TOO_MANY_PREFIXES:
        found.append(f"{len(documents):,} shards are too many: Megatron takes under {TOO_MANY_PREFIXES:,}, so {export}")
    if len(documents) > 1 and weight is None:
        found.append(f"Megatron reads a list without weights for only one epoch. Pass --weight 1 here, or {export}")
    return found
