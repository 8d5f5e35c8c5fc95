"""A plan's accounts, and the warning about what it loses."""

from collections.abc import Iterator, Mapping
from typing import Any

from .._util.notices import warn
from ..errors import TokenLossWarning


class PackStats(Mapping[str, Any]):
    """A plan's accounts, by attribute or by key.

    `tokens_in + tokens_repeated = tokens_packed + tokens_dropped + tokens_saved`, and `tokens_packed + padding`
    fills the packs.
    """

    documents: int
    packs: int
    tokens_in: int
    tokens_packed: int
    tokens_dropped: int
    tokens_untrained: int
    """Those of the dropped that are in pieces with nothing to learn."""
    tokens_repeated: int
    """Those that packs made elsewhere hold twice, each BOS that `repeat_bos` adds, and the context of windows."""
    tokens_saved: int
    """Those that `share_prefix` stores once for several documents, and so need no room of their own."""
    padding: int
    documents_split: int
    documents_truncated: int
    documents_dropped: int
    """Those of which nothing is packed: empty, too long, or with nothing to learn."""
    documents_untrained: int
    """Those of the dropped that had nothing to learn."""
    lower_bound: int
    """These pieces fit in no fewer packs."""
    efficiency: float
    """The share of the packs' room that holds tokens."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        vars(self).update(values)
        vars(self).setdefault("tokens_saved", 0)

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __repr__(self) -> str:
        return f"PackStats({vars(self)})"


def warn_of_loss(stats: PackStats, overflow: str, cure: str = "To keep those that are too long, raise seq_len") -> None:
    # What is left out between a chat's windows, or after the last, had nothing to learn.
    if not stats.tokens_dropped or (
        stats.tokens_dropped == stats.tokens_untrained and overflow == "window" and not stats.documents_dropped
    ):
        return
    message = (
        f"{stats.tokens_dropped:,} of {stats.tokens_in:,} tokens are in no pack: "
        f"{stats.documents_truncated:,} documents are truncated and {stats.documents_dropped:,} dropped"
    )
    if stats.tokens_untrained:
        message += f"; {stats.tokens_untrained:,} of the tokens are in pieces with nothing to learn"
    if stats.tokens_dropped > stats.tokens_untrained:
        message += f". {cure}"
    warn(message, TokenLossWarning)
