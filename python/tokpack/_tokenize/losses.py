"""The warnings that a job's accounts call for."""

from collections.abc import Iterator, Mapping
from typing import Any

from .._util.notices import warn
from ..errors import TokenLossWarning

# Reasons that follow from the length limits; all others are faults in the data.
FILTERS = ("empty", "too_short", "too_long")
DISCARDS = {
    "discarded_reasoning": "stretches of reasoning",
    "discarded_tool_calls": "tool calls",
    "discarded_tools": "lists of tools",
    "discarded_messages": "messages",
}
# What each of these counts is followed by in its warning.
NOTICES = {
    "unapplied_weights": (
        "weights or flags are not applied. A reply is trained wholly or not at all, "
        'and other messages are trained only with train_on="all"'
    ),
    "unread_preferences": (
        "records also have chosen or rejected answers, which are not read. Their own chats are trained. "
        'For the pairs, pass shape="preference"'
    ),
}
# Nothing is lost by these: they follow from the user's own template and options.
REMARKS = {
    "unequal_prompts": (
        "pairs differ before their replies begin, in tokens that are not trained. They are kept, but DPO takes both "
        "replies to answer one prompt"
    ),
    "short_prompts": (
        "pairs have no prompt beside them, and only a few words in common. If their prompt is in another field, "
        'pass shape="preference" and name it with `field`'
    ),
    "untemplated": (
        "records are plain strings, which were joined without the chat template. "
        "For the template, they need a prompt of their own and as_chat=True (--as-chat)"
    ),
    "kept_inline_reasoning": (
        "replies have reasoning in <think> tags within their text, which reasoning_content leaves as it is. "
        'Move it to the key "reasoning_content" first'
    ),
    "untagged_replies": "replies lie outside the template's generation tags, and are not trained",
    "unterminated_replies": (
        "replies have no stop token inside the template's generation tags, so the model does not learn to end them. "
        "Move the end-of-turn marker inside, or use the template without the tags"
    ),
}
MAX_KEYS_SHOWN = 30


def warn_of_losses(counts: Mapping[str, Any]) -> None:
    """Warns of records that were left out, of what a chat template discarded, and of what was not read."""
    for message in _messages(counts):
        warn(message, TokenLossWarning)
    for name, remark in REMARKS.items():
        if name in counts:
            warn(f"{counts[name]:,} {remark}")


def _messages(counts: Mapping[str, Any]) -> Iterator[str]:
    if faults := {reason: count for reason, count in counts["dropped"].items() if reason not in FILTERS}:
        yield f"records were left out: {faults}. " + ". ".join(_causes_of_drops(counts))
    if discarded := [f"{counts[name]:,} {what}" for name, what in DISCARDS.items() if name in counts]:
        yield ". ".join([f"the chat template discarded {', '.join(discarded)}", *_advice_on_discards(counts)])
    if unread := counts.get("unread_keys"):
        commonest = dict(sorted(unread.items(), key=lambda entry: -entry[1])[:MAX_KEYS_SHOWN])
        yield (
            f"neither tokpack nor a chat template reads these keys: {commonest}"
            f"{' and more' if len(unread) > MAX_KEYS_SHOWN else ''}. "
            "If one holds a part of the chat or says what to train, give it a name that the manual lists"
        )
    for name, notice in NOTICES.items():
        if name in counts:
            yield f"{counts[name]:,} {notice}"


def _causes_of_drops(counts: Mapping[str, Any]) -> Iterator[str]:
    if "labelled_bad" in counts:
        yield f"{counts['labelled_bad']:,} are labelled as bad answers by `label` or `kto_tag`"
        yield 'For KTO, shape="unpaired" keeps them'
    if "equal_pair" in counts["dropped"]:
        yield "In an equal pair, both answers give the same tokens"
    if "preference_data" in counts["dropped"]:
        yield 'To read preference data, pass shape="preference"'
    if "chats_without_a_reply" in counts:
        yield f"{counts['chats_without_a_reply']:,} chats have no reply"
    if "discarded" in counts["dropped"]:
        yield 'To see what the template discards, pass on_discard="error"'
    if counts["dropped"].keys() - {*FILTERS, "equal_pair"}:
        yield "`skipped` lists the bad ones"


def _advice_on_discards(counts: Mapping[str, Any]) -> Iterator[str]:
    if "emptied_replies" in counts:
        yield f"{counts['emptied_replies']:,} replies lost their calls or all else, and are not trained"
    earlier = counts.get("earlier_reasoning", 0)
    unsupported = counts.get("unsupported_reasoning", 0)
    if earlier:
        yield "It writes reasoning only in the last turn. To train that of every turn, pass split_turns=True"
    if unsupported:
        yield 'It has no place for reasoning. To write it in <think> tags, pass reasoning_content="inline"'
    if counts.get("discarded_reasoning", 0) > earlier + unsupported:
        yield (
            "It writes reasoning in a form of its own, and not for these replies. "
            'See whether template_vars turns that on, or pass reasoning_content="strip"'
        )
    yield 'on_discard="drop" leaves out such chats'
