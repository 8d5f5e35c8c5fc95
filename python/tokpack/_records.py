"""The options that say how a record becomes a document."""

import datetime
import json
import warnings
from collections.abc import Mapping
from typing import Any

from . import _native
from ._arguments import StrPath, choice, integer, optional_integer
from ._tokenizer import Tokenizer
from .errors import TokenLossWarning

MAX_RECORD_BYTES = 500_000_000
MAX_DEPTH = 1000
SHAPES = ("text", "messages", "sharegpt", "prompt-completion", "alpaca")
# Reasons that follow from the length limits; all others are faults in the data.
FILTERS = ("empty", "too_short", "too_long")
DISCARDS = {
    "discarded_reasoning": "stretches of reasoning",
    "discarded_tool_calls": "tool calls",
    "discarded_tools": "lists of tools",
    "discarded_messages": "messages",
}


def encoding_of(
    tokenizer: Tokenizer,
    *,
    field: str | None = None,
    shape: str | None = None,
    eos: bool | str | int = True,
    drop_shorter_than: int = 1,
    drop_longer_than: int | None = None,
    on_error: str = "raise",
    special_tokens: str | None = None,
    strip_newlines: bool = False,
    max_record_bytes: int = MAX_RECORD_BYTES,
    max_depth: int = MAX_DEPTH,
    chat_template: StrPath | None = None,
    template_vars: Mapping[str, Any] | None = None,
    train_on: str = "assistant",
    reasoning_content: str = "native",
    split_turns: bool = False,
    reply_header: str | None = None,
    reply_terminator: str | None = None,
    date: str | datetime.date | None = None,
    _sequences: Mapping[str, Any] | None = None,
) -> _native.Encoding:
    """The tokenizer with these options, checked, as the core takes them."""
    for name, text in {"field": field, "reply_header": reply_header, "reply_terminator": reply_terminator}.items():
        if text is not None and not (isinstance(text, str) and text):
            raise TypeError(f"{name} must be a string that is not empty, not {text!r}")
    if field is not None and shape in ("prompt-completion", "alpaca"):
        raise ValueError(f"the shape {shape} has fixed fields, so it takes no field")
    if split_turns and train_on == "all":
        raise ValueError('split_turns trains one reply in each document, so it cannot go with train_on="all"')
    chat = {
        "chat_template": tokenizer.chat_templates(chat_template),
        "template_vars": json.loads(
            json.dumps({**tokenizer.template_tokens(eos), **(template_vars or {})}, allow_nan=False)
        ),
        "train_on": choice("train_on", train_on, ("assistant", "last", "all")),
        "reasoning_content": choice("reasoning_content", reasoning_content, ("native", "inline", "strip")),
        "split_turns": bool(split_turns),
        "reply_header": reply_header,
        "reply_terminator": reply_terminator,
    }
    is_given = chat | {
        "chat_template": chat_template,
        "template_vars": template_vars,
        "train_on": train_on == "last",
        "reasoning_content": reasoning_content != "native",
    }
    has_text_options = bool(strip_newlines) or special_tokens == "text"
    if special_tokens is None:
        special_tokens = tokenizer.default_special_tokens
    shortest = integer("drop_shorter_than", drop_shorter_than)
    records = {
        "field": field,
        "shape": None if shape is None else choice("shape", shape, SHAPES),
        "eos": eos is not False,
        "drop_shorter_than": shortest,
        "drop_longer_than": optional_integer("drop_longer_than", drop_longer_than, least=shortest),
        "on_error": choice("on_error", on_error, ("raise", "skip")),
        "special_tokens": choice("special_tokens", special_tokens, ("match", "text")),
        "strip_newlines": bool(strip_newlines),
        "max_record_bytes": integer("max_record_bytes", max_record_bytes, least=1, most=2**62),
        "max_depth": integer("max_depth", max_depth, least=1),
        "sequences": _sequences,
        "chat": chat,
        "has_text_options": has_text_options,
        "chat_options_given": [name for name, value in is_given.items() if value],
    }
    settings = {
        "records": records,
        "vocabulary": tokenizer.vocabulary(eos),
        "now": wall_clock_seconds(None),
        "date": None if date is None else wall_clock_seconds(date),
    }
    return _native.Encoding(tokenizer.native, list(tokenizer.files.items()), json.dumps(settings))


def wall_clock_seconds(date: str | datetime.date | None) -> int:
    """Templates see what the clock on the wall shows, as in transformers."""
    moment = datetime.datetime.now() if date is None else datetime.datetime.fromisoformat(str(date))
    return int(moment.replace(tzinfo=datetime.timezone.utc).timestamp())


def warn_of_losses(counts: dict[str, Any], stacklevel: int) -> None:
    if faults := {reason: count for reason, count in counts["dropped"].items() if reason not in FILTERS}:
        message = f"records were left out: {faults}. `skipped` lists the bad ones"
        warnings.warn(message, TokenLossWarning, stacklevel=stacklevel)
    if discarded := [f"{counts[name]:,} {what}" for name, what in DISCARDS.items() if name in counts]:
        message = f"the chat template discarded {', '.join(discarded)}"
        if "discarded_reasoning" in counts:
            message += '. To keep reasoning, pass split_turns=True, or reasoning_content="inline" if it writes none'
        warnings.warn(message, TokenLossWarning, stacklevel=stacklevel)
