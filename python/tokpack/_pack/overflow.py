"""Decides what `overflow="auto"` stands for, from the documents that do not fit in a row."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import _native
from .._store.store import TokenStore
from .._util.text import record_place
from ..errors import PlanError

CHOICES = (
    'overflow="drop" leaves them out; "truncate" cuts off the end of a reply, with its stop token; "terminate" ends '
    "the cut in EOS, which can train a stop in mid-sentence or inside a call"
)
FOR_CHATS = (
    '; "turns" ends a chat after its last whole reply; "window" gives it several rows, each with its start and its '
    "latest turns, and trains every reply"
)
SPLITTING = '; "split" trains the later replies without their prompt'
BY_TURNS = ("turns", "window")


class Overlong(NamedTuple):
    """The documents, or the pairs, that are longer than a row."""

    splittable: int
    """How many are trained whole."""
    unsplittable: int
    examples: list[int]
    """The first few that cannot be split."""
    longest: int
    """The room that holds each that cannot be split."""


def may_have_prompts(store: TokenStore, share_prefix: bool) -> bool:
    """Whether some of its documents may have to stay in one row."""
    return store.has_loss_masks or store.has_pairs or share_prefix


def overlong(store: TokenStore, settings: Mapping[str, Any]) -> Overlong:
    return Overlong(*_native.overlong(store._native, {**settings, "overflow": "drop"}))


def count_prompts(store: TokenStore) -> int:
    """Returns how many of its documents have a token after their first that is not trained."""
    if not store.has_loss_masks:
        return 0
    one_token_rows = {"seq_len": 1, "strategy": "next-fit", "align": 1}
    return overlong(store, one_token_rows).unsplittable


def decided_overflow(store: TokenStore, settings: Mapping[str, Any], room: int | None = None) -> str:
    """Returns the policy under which nothing is lost or parted from its prompt. Raises `PlanError` if there is none.

    `room` is the most tokens that a row holds, where that is not `seq_len`.
    """
    if not may_have_prompts(store, settings["share_prefix"]):
        return "split"
    _native.check_for_groups({**settings, "overflow": "drop"}, store.has_pairs, store._native.may_share)
    if settings["strategy"] == "concat" and count_prompts(store):
        raise PlanError(
            'strategy="concat" cuts documents where a row ends, and would train replies without their prompt. '
            'Choose another strategy or, to cut them all the same, pass overflow="split"',
            reason="needs_option",
        )
    found = overlong(store, {**settings, "seq_len": room or settings["seq_len"]})
    if found.unsplittable:
        raise PlanError(_refusal(store, found, settings), path=store.path, reason="too_long")
    # Where everything fits, all policies give the same rows, and saved plans and states name this one.
    return "split" if found.splittable else "drop"


def _refusal(store: TokenStore, found: Overlong, settings: Mapping[str, Any]) -> str:
    what = f"{len(store) // 2:,} pairs" if store.has_pairs else f"{len(store):,} documents"
    origins = ((store.origin(index), index) for index in found.examples)
    examples = "; ".join(record_place(*origin) if origin else f"document {index}" for origin, index in origins)
    fitting = -(-found.longest // settings["align"]) * settings["align"]
    can_split = not store.has_pairs and not settings["share_prefix"]
    texts = '. Under "turns" and "window" long texts are split, and each other choice holds for them too'
    return (
        f"{found.unsplittable:,} of {what} have a prompt and do not fit in seq_len {settings['seq_len']} ({examples}). "
        f"seq_len={fitting} holds them all. Or choose: {CHOICES}"
        + ("" if store.has_pairs else FOR_CHATS)
        + (SPLITTING if can_split else "")
        + (texts if found.splittable else "")
    )
