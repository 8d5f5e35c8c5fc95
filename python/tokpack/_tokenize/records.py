"""The options that say how a record becomes a document."""

import collections
import datetime
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from .. import _native
from .._util.arguments import integer, optional_integer, unicode_text
from .._util.definitions import default, resolve_options
from .._util.notices import warn
from ..errors import ArgumentError, ArgumentTypeError
from ..options import MAX_LENGTH, ChatOptions, FileOptions, ReadOptions
from .naming import field_names, file_options, role_names
from .tokenizer import Tokenizer

MAX_PATH_PARTS = 100


def tokenizer_for(source: object, revision: str | None, options: Mapping[str, Any]) -> Tokenizer | None:
    """Loads the tokenizer. Only records that are already tokenized may go without one."""
    if source is not None:
        tokenizer = Tokenizer.of(source, revision)
        _warn_of_a_plain_eos(tokenizer, options.get("eos"))
        return tokenizer
    if options.get("shape") != "tokens":
        raise ArgumentTypeError('a tokenizer (--tokenizer) is required, unless the records are ids and shape="tokens"')
    if revision is not None:
        raise ArgumentError("tokenizer_revision would have no effect without a tokenizer")
    return None


def _warn_of_a_plain_eos(tokenizer: Tokenizer, eos: object) -> None:
    """`--eos 198` and `eos="false"` name ordinary words, which is seldom what is meant."""
    if (
        isinstance(eos, str)
        and eos.isalnum()
        and tokenizer.native.token_id(eos)
        and eos not in tokenizer.added_tokens()
    ):
        warn(
            f"eos names the ordinary word {eos!r}, which will end every text. "
            "For no EOS pass eos=False (--no-eos), and for an id pass an integer in Python"
        )


def encoding_of(
    tokenizer: Tokenizer | None, options: Mapping[str, Any], drop_in: Mapping[str, Any] | None = None
) -> _native.Encoding:
    """Returns the tokenizer together with the `DocumentOptions`, checked, as the core takes them."""
    records = resolve_options(ReadOptions, options)
    chat = resolve_options(ChatOptions, options)
    _check_together(records | chat)

    # The core refuses options that do not suit the records, once it has seen their shape.
    records["chat_options_given"] = _chat_options_given(chat)

    records["keep"] = kept_fields(options.get("keep"))
    fields = field_names(records.pop("fields"))
    own_names = [*filter(None, [records["field"]]), *itertools.chain.from_iterable(fields.values())]
    if records["field"] is not None and (fields.get("text") or fields.get("messages")):
        raise ArgumentError("field and fields both say where the text or the chat is. Leave field out")
    records["naming"] = {"fields": fields, "roles": role_names(chat.pop("roles"))}
    records["files"] = file_options(resolve_options(FileOptions, options), own_names)
    if any(path.count(".") >= MAX_PATH_PARTS for path in [*own_names, *records["keep"]]):
        raise ArgumentError(f"field, fields and keep reach at most {MAX_PATH_PARTS} objects deep. Flatten the records")

    eos, bos = records["eos"], records["bos"]
    date = chat.pop("date")
    records["as_chat"] = chat.pop("as_chat")
    records["system"] = chat.pop("system")
    records["eos"] = eos is not False
    if tokenizer is None:
        chat |= {"chat_template": {}, "template_vars": {}}
        records["bos"] = None if bos is None else []
        records |= {"library_special_tokens": "match", "splits_special_tokens": False, "boundary_ids": []}
    else:
        chat["chat_template"] = tokenizer.chat_templates(chat["chat_template"])
        records["bos"] = tokenizer.chosen_prefix(bos)
        chat["template_vars"] = _template_variables(tokenizer, eos, records["bos"], chat["template_vars"])
        records["library_special_tokens"] = tokenizer.library_special_tokens
        records["splits_special_tokens"] = tokenizer.splits_special_tokens
        records["boundary_ids"] = tokenizer.boundary_ids()
    settings = {
        "records": records | {"chat": chat, "sequences": drop_in},
        "vocabulary": _bare_vocabulary(eos) if tokenizer is None else tokenizer.vocabulary(eos),
        "now": wall_clock_seconds(None),
        "date": None if date is None else wall_clock_seconds(date),
    }
    if tokenizer is None:
        return _native.Encoding(None, [], settings)
    return _native.Encoding(tokenizer.native, list(tokenizer.files.items()), settings)


def kept_fields(keep: Any) -> list[str]:
    if keep is None:
        return []
    names = [keep] if isinstance(keep, str) else keep
    if not isinstance(names, Sequence) or not all(isinstance(name, str) and name for name in names):
        raise ArgumentTypeError(f'keep must be a list of field names, such as ["url", "meta.score"], not {keep!r}')
    counts = collections.Counter(names)
    for other in names:
        outer_paths = itertools.accumulate(other.split(".")[:MAX_PATH_PARTS], "{}.{}".format)
        for name in outer_paths:
            if counts[name] > (1 if name == other else 0):
                raise ArgumentError(f"keep names {name!r} and also {other!r}. Leave one out")
    return [unicode_text("keep", name) for name in names]


def _bare_vocabulary(eos: bool | str | int) -> dict[str, int]:
    """Returns what is known of ids that come without a tokenizer."""
    if isinstance(eos, str) and not eos.isdecimal():
        raise ArgumentError(f"without a tokenizer, eos must be an id, not {eos!r}")
    if isinstance(eos, bool):
        return {}
    return {"eos_id": integer("eos", int(eos) if isinstance(eos, str) else eos, maximum=MAX_LENGTH)}


def _check_together(options: Mapping[str, Any]) -> None:
    for name in ("field", "system", "reply_header", "reply_terminator"):
        text = options[name]
        if text is not None and not (isinstance(text, str) and text):
            raise ArgumentTypeError(f"{name} must be a string that is not empty, not {text!r}")
    if options["field"] is not None and options["shape"] in ("prompt-completion", "alpaca", "segments"):
        raise ArgumentError(
            f"the shape {options['shape']} has fixed fields, so it takes no field. Name them with `fields`"
        )
    if options["split_turns"] and options["train_on"] == "all":
        raise ArgumentError('split_turns trains one reply in each document, so it cannot go with train_on="all"')
    optional_integer("drop_longer_than", options["drop_longer_than"], minimum=options["drop_shorter_than"])


def _chat_options_given(chat: Mapping[str, Any]) -> list[str]:
    """Returns the options that ask for something which text cannot have."""
    changed = {name: value for name, value in chat.items() if value and value != default(ChatOptions, name)}
    # Text is trained whole, and is the same on any date.
    changed.pop("date", None)
    if chat["train_on"] == "all":
        del changed["train_on"]
    # Text has nothing to discard, so none needs allowing.
    if chat["on_discard"] == "warn":
        del changed["on_discard"]
    return list(changed)


def _template_variables(
    tokenizer: Tokenizer, eos: bool | str | int, prefix: list[int] | None, given: Mapping[str, Any] | None
) -> Any:
    bos = {} if prefix is None else {"bos_token": tokenizer.native.decode(prefix)}
    variables = {**tokenizer.template_tokens(eos), **bos, **(given or {})}
    try:
        return json.loads(json.dumps(variables, allow_nan=False))
    except ValueError as error:
        raise ArgumentError(f"template_vars must have a form in JSON: {error}") from None


def wall_clock_seconds(date: str | datetime.date | None) -> int:
    """Returns a date, or the present, in seconds. Templates see the clock on the wall, as in transformers."""
    try:
        moment = datetime.datetime.now() if date is None else datetime.datetime.fromisoformat(str(date))
    except ValueError:
        raise ArgumentError(f"date must be written as in 2026-01-31, not {date!r}") from None
    return int(moment.replace(tzinfo=datetime.timezone.utc).timestamp())
