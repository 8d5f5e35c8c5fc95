"""What each strategy and `seq_len` would make of some documents."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, get_args

from .._store.store import TokenStore
from .._util.text import counted
from ..errors import PlanError
from ..options import Strategy
from .overflow import BY_TURNS
from .packing import quiet_pack
from .plan import PackPlan

HEADER = ["seq_len", "strategy", "rows", "padding", "tokens lost", "documents split"]


def compare(store: TokenStore, seq_lens: Iterable[int], options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Packs with every strategy that suits `options`, at each of `seq_lens`, and returns the accounts."""
    strategies = list(get_args(Strategy))
    if (
        options.get("max_documents") is not None
        or options.get("share_prefix")
        or options.get("repeat_bos")
        or options.get("overflow") in BY_TURNS
        or store.has_pairs
    ):
        strategies.remove("concat")
    return [
        {"seq_len": seq_len, "strategy": strategy, **_outcome(store, seq_len, {**options, "strategy": strategy})}
        for seq_len in seq_lens
        for strategy in strategies
    ]


def savings(store: TokenStore, seq_lens: Iterable[int], options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns what `share_prefix=True` would save at each of `seq_lens` at which it can be used."""
    if not store.has_loss_masks or options.get("share_prefix"):
        return []
    kept = {name: options[name] for name in ("overflow", "seed", "window") if name in options}
    results = []
    for seq_len in seq_lens:
        with contextlib.suppress(PlanError):
            stats = pack_or_drop(store, seq_len, {**kept, "share_prefix": True}).stats
            share = stats.tokens_saved / (stats.tokens_saved + stats.tokens_packed)
            results.append(
                {"seq_len": seq_len, "packs": stats.packs, "tokens_saved": stats.tokens_saved, "saved_share": share}
            )
    return results


def describe_drops(results: Iterable[Mapping[str, Any]], options: Mapping[str, Any]) -> list[str]:
    """Says what the losses among the results of `compare` stand for, if no `overflow` was chosen."""
    has_losses = any(result.get("tokens_dropped", 1) > result.get("tokens_untrained", 0) for result in results)
    if options.get("overflow", "auto") != "auto" or not has_losses:
        return []
    return [
        "The losses are those of --overflow drop. With no --overflow, chats and pairs that are too long are refused."
    ]


def describe_saving(result: Mapping[str, Any]) -> str:
    """Returns one result of `savings` as a sentence."""
    return (
        f"At {result['seq_len']:,}, share_prefix would save {result['saved_share']:.1%} of the tokens, "
        f"and take {counted(result['packs'], 'row')}."
    )


def pack_or_drop(store: TokenStore, seq_len: int, options: Mapping[str, Any]) -> PackPlan:
    """Packs for a preview. Where `overflow="auto"` would refuse, it shows what `"drop"` would lose."""
    try:
        return quiet_pack(store, seq_len, options)
    except PlanError:
        if options.get("overflow", "auto") != "auto":
            raise
        return quiet_pack(store, seq_len, {**options, "overflow": "drop"})


def _outcome(store: TokenStore, seq_len: int, options: Mapping[str, Any]) -> dict[str, Any]:
    try:
        stats = pack_or_drop(store, seq_len, options).stats
    except PlanError:
        if options.get("overflow") == "error":
            raise
        return {"packs": 0, "padding_share": 0.0, "lost_share": 1.0, "documents_split": 0}
    return {
        **stats,
        "padding_share": 1 - stats.efficiency,
        "lost_share": stats.tokens_dropped / max(stats.tokens_in, 1),
    }


def cells(result: dict[str, Any]) -> list[str]:
    """Returns one result of `compare` as a row under `HEADER`."""
    return [
        f"{result['seq_len']:,}",
        result["strategy"],
        f"{result['packs']:,}",
        f"{result['padding_share']:.2%}",
        f"{result['lost_share']:.2%}",
        f"{result['documents_split']:,}",
    ]
