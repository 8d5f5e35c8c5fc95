"""The options that say how a record becomes a document."""

from typing import Any

from ._arguments import choice, integer, optional_integer
from ._tokenizer import Tokenizer
from .errors import TokenizerError

MAX_RECORD_BYTES = 500_000_000
MAX_DEPTH = 1000


def record_options(
    tokenizer: Tokenizer,
    *,
    field: str | None = None,
    eos: bool | str | int = True,
    drop_shorter_than: int = 1,
    drop_longer_than: int | None = None,
    on_error: str = "raise",
    special_tokens: str = "match",
    strip_newlines: bool = False,
    max_record_bytes: int = MAX_RECORD_BYTES,
    max_depth: int = MAX_DEPTH,
) -> dict[str, Any]:
    """Checks the options, and returns them with the vocabulary as the core takes them."""
    if field is not None and not isinstance(field, str):
        raise TypeError(f"field must be one name, not {field!r}")
    vocabulary = tokenizer.vocabulary(eos)
    if eos is True and vocabulary["eos_id"] is None:
        raise TokenizerError(
            f'{tokenizer.name} names no EOS token that it has. Name one with eos="TOKEN" (--eos TOKEN), '
            "or pass eos=False (--no-eos)"
        )
    shortest = integer("drop_shorter_than", drop_shorter_than)
    records = {
        "field": field,
        "eos": None if eos is False else vocabulary["eos_id"],
        "drop_shorter_than": shortest,
        "drop_longer_than": optional_integer("drop_longer_than", drop_longer_than, least=shortest),
        "on_error": choice("on_error", on_error, ("raise", "skip")),
        "special_tokens": choice("special_tokens", special_tokens, ("match", "text")),
        "strip_newlines": bool(strip_newlines),
        "max_record_bytes": integer("max_record_bytes", max_record_bytes, least=1, most=2**62),
        "max_depth": integer("max_depth", max_depth, least=1),
    }
    return {"records": records, "vocabulary": vocabulary}
