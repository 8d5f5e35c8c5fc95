"""Makes flags of the groups in `tokpack.options`. A flag that is not passed leaves its default to the library."""

import json
from argparse import (
    SUPPRESS,
    Action,
    ArgumentParser,
    ArgumentTypeError,
    BooleanOptionalAction,
    Namespace,
    _ActionsContainer,
)
from collections.abc import Container
from typing import TYPE_CHECKING, Any

from .._util.counts import row_length, token_count
from .._util.definitions import Definition, definitions, select_options
from .._util.progress import progress_bar
from ..options import TokenFileOptions

if TYPE_CHECKING:
    from .._store.store import TokenStore


def json_object(text: str) -> dict[str, object]:
    return {**json.loads(text)}


class NamePairs(Action):
    """Gathers `NAME=VALUE` into a dict. Nothing after the sign gives None, and a name that comes again gives a list."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, values: Any, *_: object) -> None:
        pairs = getattr(namespace, self.dest, {})
        for text in values:
            name, sign, value = text.partition("=")
            if not sign:
                parser.error(f"--{self.dest} takes {self.metavar}, not {text!r}")
            earlier = pairs.get(name) or []
            joined = [*([earlier] if isinstance(earlier, str) else earlier), value]
            pairs[name] = joined if len(joined) > 1 else value or None
        setattr(namespace, self.dest, pairs)


def escaped_text(text: str) -> str:
    return text.replace("\\n", "\n")


def integer_or_none(text: str) -> int | None:
    return None if text.lower() == "none" else int(text)


def count(text: str) -> int:
    """Reads an integer, or a count such as `1M` or `1e9`. The library checks its range."""
    try:
        return int(text)
    except ValueError:
        pass
    try:
        return token_count("it", text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def share(text: str) -> tuple[int, int]:
    index, tasks = text.split("/")
    return int(index), int(tasks)


def row_tokens(text: str) -> int:
    """Reads `--seq-len`, with the library's advice for what is no integer."""
    try:
        return int(text) if text.removeprefix("-").isdecimal() else row_length(text)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(str(error)) from None


# Where a flag needs more than its option's type tells. A `help` here is added to the option's meaning.
FLAG_OVERRIDES: dict[str, dict[str, Any]] = {
    "bos": {"nargs": "?", "const": True, "metavar": "TOKEN"},
    "eos": {"nargs": "?", "const": True, "metavar": "TOKEN"},
    "chat_template": {"metavar": "TEMPLATE"},
    "template_vars": {"type": json_object, "metavar": "JSON", "help": """as in '{"enable_thinking": false}'"""},
    "as_chat": {"action": BooleanOptionalAction},
    "fields": {
        "nargs": "+",
        "action": NamePairs,
        "metavar": "NAME=FIELD",
        "help": "as in prompt=context prompt=question label=",
    },
    "roles": {"nargs": "+", "action": NamePairs, "metavar": "NAME=ROLE", "help": "as in customer=user"},
    "system": {"metavar": "TEXT"},
    "encoding": {"metavar": "NAME"},
    "delimiter": {"metavar": "CHARACTER", "help": r"where \t is a tab"},
    "sheet": {"metavar": "NAME"},
    "share_prefix": {"action": "store_true"},
    "repeat_bos": {"action": "store_true"},
    "reply_header": {"type": escaped_text, "metavar": "TEXT", "help": r"where \n is a newline"},
    "reply_terminator": {"type": escaped_text, "metavar": "TEXT"},
    "date": {"metavar": "YYYY-MM-DD"},
    "keep": {"nargs": "+", "action": "extend", "metavar": "FIELD"},
    "eos_id": {"metavar": "ID"},
    "bos_id": {"metavar": "ID"},
    "max_documents": {"type": count},
    "window": {"type": count},
    "seq_len": {"type": row_tokens},
    "seed": {"type": integer_or_none},
    "tokenizer_name": {"metavar": "NAME"},
}


def add_options(parser: _ActionsContainer, group: Any, without: Container[str] = ()) -> None:
    """Adds a flag for each option of `group`."""
    for name, definition in definitions(group).items():
        if name not in without:
            parser.add_argument("--" + name.replace("_", "-"), **flag_settings(definition))


def flag_settings(definition: Definition) -> dict[str, Any]:
    """Returns the keywords of `add_argument` for an option."""
    settings: dict[str, Any] = {"default": SUPPRESS}
    if definition.choices:
        settings["choices"] = definition.choices
    elif definition.kind is bool:
        settings["action"] = "store_true"
    elif definition.option.unit:
        # The library reads the unit.
        settings["metavar"] = definition.option.unit.upper()
    elif definition.kind is int:
        settings |= {"type": int, "metavar": "N"}
    settings |= FLAG_OVERRIDES.get(definition.name, {})

    meaning = ", ".join(filter(None, [definition.option.meaning, settings.get("help")]))
    default = definition.option.default
    if default is not None and not isinstance(default, bool):
        meaning += f" (default: {default:,})" if isinstance(default, int) else f" (default: {default})"
    return settings | {"help": meaning.replace("`", "").replace("%", "%%")}


def given_options(arguments: Namespace, group: Any) -> dict[str, Any]:
    """Returns the options of `group` whose flags were passed."""
    return select_options(group, vars(arguments))


def add_store(parser: ArgumentParser, several: bool = False) -> None:
    meaning = "a store, or another tool's token files: a prefix, file, folder or glob"
    parser.add_argument("store", metavar="STORE", nargs="+" if several else None, help=meaning)
    add_options(parser.add_argument_group("other tools' token files"), TokenFileOptions)


def add_saving(parser: ArgumentParser) -> None:
    """Adds the flags of `TokenStore.save`."""
    parser.add_argument("--overwrite", action="store_true", help="replace a store that is there")
    parser.add_argument(
        "--no-copy", dest="copy", action="store_false", help="write no tokens, but a view that points into the stores"
    )


def open_store(arguments: Namespace, path: str | None = None) -> "TokenStore":
    """Opens the command's store or the join of its stores, or else the one at `path`."""
    from .._store.opening import open

    with progress_bar("opening", not arguments.quiet):
        return open(arguments.store if path is None else path, **given_options(arguments, TokenFileOptions))
