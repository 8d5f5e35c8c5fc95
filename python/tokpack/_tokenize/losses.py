"""The notices that a job's accounts call for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._util.notices import warn
from .._util.text import record_place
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
LOSSES = {
    "unapplied_weights": (
        "weights or flags are not applied. A reply is trained wholly or not at all, "
        'and other messages are trained only with train_on="all"'
    ),
    "unread_preferences": (
        "records also have chosen or rejected answers, which are not read. Their own chats are trained. "
        'For the pairs, pass shape="preference"'
    ),
    "encrypted_reasoning": "stretches of reasoning are encrypted or redacted. Their replies are trained without them",
    "bytes_without_tokens": "bytes have no token in this vocabulary, and are left out as its own library leaves them",
}
# Nothing is lost by these: they follow from the user's own template and options.
REMARKS = {
    "plain_control_strings": (
        "control strings within the records are encoded as plain text, since they seem to be quoted. "
        'To make tokens of them, pass special_tokens="match"'
    ),
    "unequal_prompts": (
        "pairs differ before their replies begin, in tokens that are not trained. They are kept, but DPO takes both "
        "replies to answer one prompt"
    ),
    "short_prompts": (
        "pairs have no prompt beside them, and only a few words in common. If their prompt is in another field, "
        'pass shape="preference" and name it with `field`'
    ),
    "kept_inline_reasoning": (
        "replies have reasoning in <think> tags within their text, which reasoning_content leaves as it is. "
        'Move it to the key "reasoning_content" first'
    ),
    "texts_among_chats": "records are plain text among chats, and are trained whole",
    "untagged_replies": "replies lie outside the template's generation tags, and are not trained",
    "unterminated_replies": "replies have no stop token in this template, so the model does not learn to end them",
}
MAX_KEYS_SHOWN = 30
MAX_RECORDS_SHOWN = 3

Examples = Mapping[str, Sequence[tuple[str, int]]]
"""The file and line of the first records behind each count."""


class Notice(NamedTuple):
    """A warning, with the names of the counts or reasons that it is about."""

    names: tuple[str, ...]
    message: str
    category: type[Warning]


def warn_of_dropped_data(counts: Mapping[str, Any], examples: Examples | None = None) -> None:
    """Warns of records that were left out, of what a chat template discarded, and of what was not read."""
    for names, message, category in notices(counts):
        warn(message + _first_records(names, examples or {}), category)


def notices(counts: Mapping[str, Any]) -> Iterator[Notice]:
    if faults := {reason: count for reason, count in counts["dropped"].items() if reason not in FILTERS}:
        message = f"records were left out: {faults}. " + ". ".join(_causes_of_drops(counts))
        yield Notice(tuple(faults), message, TokenLossWarning)
    if discarded := {name: counts[name] for name in DISCARDS if name in counts}:
        what = ", ".join(f"{count:,} {DISCARDS[name]}" for name, count in discarded.items())
        is_by_design = discarded == {"discarded_reasoning": counts.get("earlier_reasoning")}
        message = ". ".join([f"the chat template discarded {what}", *_advice_on_discards(counts, is_by_design)])
        yield Notice(tuple(discarded), message, UserWarning if is_by_design else TokenLossWarning)
    if unread := counts.get("unread_keys"):
        commonest = dict(sorted(unread.items(), key=lambda entry: -entry[1])[:MAX_KEYS_SHOWN])
        message = (
            f"neither tokpack nor a chat template reads these keys: {commonest}"
            f"{' and more' if len(unread) > MAX_KEYS_SHOWN else ''}. "
            "If one holds a part of the chat or says what to train, give it a name that the manual lists"
        )
        yield Notice(("unread_keys",), message, TokenLossWarning)
    for texts, category in (LOSSES, TokenLossWarning), (REMARKS, UserWarning):
        yield from (Notice((name,), f"{counts[name]:,} {texts[name]}", category) for name in texts if name in counts)


def _first_records(names: Iterable[str], examples: Examples) -> str:
    places = sorted({(path, line) for name in names for path, line in examples.get(name, ())})
    shown = "; ".join(record_place(path, line) for path, line in places[:MAX_RECORDS_SHOWN])
    return f". See {shown}" if shown else ""


def _causes_of_drops(counts: Mapping[str, Any]) -> Iterator[str]:
    if "labelled_bad" in counts:
        yield f"{counts['labelled_bad']:,} are labelled as bad answers by `kto_tag`"
        yield 'For KTO, shape="unpaired" keeps them'
    if "flagged_untrained" in counts and "nothing_to_learn" in counts["dropped"]:
        yield "A loss flag such as `weight: 0` leaves out a record or its replies"
    if "equal_pair" in counts["dropped"]:
        yield "In an equal pair, both answers give the same tokens"
    if "preference_data" in counts["dropped"]:
        yield 'To read preference data, pass shape="preference"'
    if "chats_without_a_reply" in counts:
        yield f"{counts['chats_without_a_reply']:,} chats have no reply"
    if "discarded" in counts["dropped"]:
        yield 'To see what the template discards, pass on_discard="error"'
    if counts["dropped"].keys() - {*FILTERS, "equal_pair", "nothing_to_learn"}:
        yield "The store's `skipped()` lists the bad ones"


def _advice_on_discards(counts: Mapping[str, Any], is_by_design: bool) -> Iterator[str]:
    if "emptied_replies" in counts:
        yield f"{counts['emptied_replies']:,} replies lost their calls or all else, and are not trained"
    if "earlier_reasoning" in counts:
        yield "It writes reasoning only in the last turn. To train that of every turn, pass split_turns=True"
    if not is_by_design:
        yield 'Without on_discard="warn", an error says how to keep the first loss. "drop" leaves out such chats'
