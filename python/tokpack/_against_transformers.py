"""Compares a store's tokenizer with what `AutoTokenizer` makes of the same files."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ._arguments import require
from ._tokenizer import Tokenizer
from ._tokenizer_files import Files
from .errors import FileError, InputError, MismatchError, TokenizerError

if TYPE_CHECKING:
    from ._store import TokenStore

SAMPLE_RECORDS = 2000
MAX_CHARACTERS = 20_000
SHOWN_TOKENS = 4


class Sample(NamedTuple):
    location: str
    text: str


def compare(store: "TokenStore") -> dict[str, Any]:
    """Encodes a sample both ways, and returns what was compared. Raises `MismatchError` if any ids differ."""
    recipe = (json.loads(store._native.summary) or {}).get("recipe", {})
    ours, theirs = _tokenizer_that_ran(store), _auto_tokenizer(store._tokenizer.files, store.tokenizer_name)
    samples = _source_records(store)
    # A decoded document already has its BOS, and its control tokens are real ones.
    is_source = bool(samples)
    samples = samples or list(_decoded_documents(store))
    as_text = is_source and recipe.get("special_tokens") == "text"

    texts = [sample.text[:MAX_CHARACTERS] for sample in samples]
    before, after = (ours.native.prefix, ours.native.suffix) if is_source else ([], [])
    our_ids = [[*before, *ids, *after] for ids in ours.native.encode(texts, as_text)]
    # Left alone, transformers does as the config says.
    options = {"split_special_tokens": True} if as_text else {}
    their_ids = theirs(texts, add_special_tokens=is_source, verbose=False, **options)["input_ids"] if texts else []
    kind = "source records" if is_source else "decoded documents"
    if differing := [at for at, ids in enumerate(our_ids) if ids != their_ids[at]]:
        first, name = differing[0], store.tokenizer_name or "NAME"
        raise MismatchError(
            f"transformers' {type(theirs).__name__} gives other ids for {len(differing):,} of {len(samples):,} {kind}. "
            f"In {samples[first].location}, {_difference(our_ids[first], their_ids[first], theirs)}. "
            f"To train on the ids that transformers gives, tokenize again with "
            f"tokenizer=AutoTokenizer.from_pretrained({name!r}), or pass --tokenizer a folder that its "
            "save_pretrained() has written"
        )
    return {"compared": len(samples), "sample": kind, "class": type(theirs).__name__}


def _tokenizer_that_ran(store: "TokenStore") -> Tokenizer:
    """The first release did not read a config's added tokens."""
    tokenizer = store._tokenizer
    if tokenizer.fingerprint == store._vocabulary["tokenizer"]:
        return tokenizer
    return Tokenizer(tokenizer.name, {tokenizer.main_file: tokenizer.files[tokenizer.main_file]})


def _auto_tokenizer(files: Files, name: str | None) -> Any:
    transformers = require("transformers", "hf")
    with tempfile.TemporaryDirectory() as folder:
        for path, content in files.items():
            Path(folder, path).parent.mkdir(exist_ok=True)
            Path(folder, path).write_bytes(content)
        try:
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # Its classes raise whatever their own libraries do.
            cause = str(error).strip().partition("\n")[0]
            raise TokenizerError(
                f"transformers cannot load the tokenizer {name or 'of the store'}, so there is nothing to compare: "
                f"{cause}"
            ) from error


def _source_records(store: "TokenStore") -> list[Sample]:
    """Empty for chats, and where the inputs are gone or were a stream."""
    try:
        found = store._native.source_texts(SAMPLE_RECORDS)
    except (InputError, FileError, MismatchError):
        return []
    return [Sample(f"{path}, line {line}", text) for path, line, text in found]


def _decoded_documents(store: "TokenStore") -> Iterator[Sample]:
    for index in range(0, len(store), len(store) // SAMPLE_RECORDS + 1):
        origin = store.origin(index)
        yield Sample("{}, line {}".format(*origin) if origin else f"document {index}", store.decode(index))


def _difference(our_ids: list[int], their_ids: list[int], theirs: Any) -> str:
    pairs = enumerate(zip(our_ids, their_ids, strict=False))
    start = next((at for at, (our, their) in pairs if our != their), min(len(our_ids), len(their_ids)))
    shown = (theirs.convert_ids_to_tokens(ids[start : start + SHOWN_TOKENS]) for ids in (our_ids, their_ids))
    return "the store has {} where transformers has {}".format(*shown)
