"""What each strategy and `seq_len` would make of some documents."""

from collections.abc import Iterable
from typing import Any

from ._plan import STRATEGIES, quiet_pack
from ._store import TokenStore
from .errors import PlanError

HEADER = ["seq_len", "strategy", "rows", "padding", "tokens lost", "documents split"]


def compare(store: TokenStore, seq_lens: Iterable[int], **options: Any) -> list[dict[str, Any]]:
    def result(seq_len: int, strategy: str) -> dict[str, Any]:
        try:
            stats = quiet_pack(store, seq_len, strategy=strategy, **options).stats
        except PlanError:
            if options.get("overflow") == "error":
                raise
            return {"packs": 0, "padding_share": 0.0, "lost_share": 1.0, "documents_split": 0}
        return {
            **stats,
            "padding_share": 1 - stats.efficiency,
            "lost_share": stats.tokens_dropped / max(stats.tokens_in, 1),
        }

    strategies = [each for each in STRATEGIES if each != "concat" or options.get("max_documents") is None]
    return [
        {"seq_len": seq_len, "strategy": each, **result(seq_len, each)} for seq_len in seq_lens for each in strategies
    ]


def cells(result: dict[str, Any]) -> list[str]:
    shares = (f"{result[name]:.2%}" for name in ("padding_share", "lost_share"))
    return [
        f"{result['seq_len']:,}",
        result["strategy"],
        f"{result['packs']:,}",
        *shares,
        f"{result['documents_split']:,}",
    ]
