"""Compares a store's tokenizer with what `AutoTokenizer` makes of the same files."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .._tokenize.tokenizer import Tokenizer
from .._tokenize.tokenizer_files import Files
from .._util.arguments import require
from .._util.text import record_place
from ..errors import FileError, InputError, MismatchError, TokenizerError
from ..results import TransformersCheck

if TYPE_CHECKING:
    from .store import TokenStore

SAMPLE_RECORDS = 2000
# A trainer compares fewer, since it does so each time that it is made.
TRAINER_SAMPLE_RECORDS = 200
MAX_CHARACTERS = 20_000
SHOWN_TOKENS = 4
# A decoded document already has its BOS, and its control tokens are real ones.
FOR_DECODED_TEXT = {"add_special_tokens": False, "split_special_tokens": False}


class Sample(NamedTuple):
    """A document's text, or the head of it, and the store's ids for that text."""

    document: int
    text: str
    ids: list[int]


def compare_with_transformers(store: "TokenStore") -> TransformersCheck:
    """Encodes a sample with transformers, and returns what was compared. Raises `MismatchError` if any ids differ."""
    recipe = store._native.summary.get("recipe", {})
    ours = store._tokenizer
    theirs = _auto_tokenizer(store._tokenizer.files, store.tokenizer_name)
    if samples := _source_records(store, ours, recipe):
        kind = "source records"
        options = {}
        # Left alone, transformers does as the config says.
        if recipe["special_tokens"] == "text":
            options = {"split_special_tokens": True}
    else:
        samples = list(_decoded_documents(store, ours, SAMPLE_RECORDS))
        kind = "decoded documents"
        options = FOR_DECODED_TEXT

    cure = (
        "To train on the ids that transformers gives, tokenize again with "
        f"tokenizer=AutoTokenizer.from_pretrained({store.tokenizer_name or 'NAME'!r}), or pass --tokenizer a folder "
        "that its save_pretrained() has written"
    )
    _compare(store, theirs, samples, options, kind, cure)
    return {"compared": len(samples), "sample": kind, "class": type(theirs).__name__}


def refuse_other_tokenizer(store: "TokenStore", theirs: Any) -> None:
    """Raises `MismatchError` if one of transformers' tokenizers reads a sample of the documents unlike the store's."""
    if not store._has_tokenizer:
        return
    ours = store._tokenizer
    texts = list(_decoded_documents(store, ours, TRAINER_SAMPLE_RECORDS))
    # The stored ids may differ from either's, as where a prompt and its completion were tokenized apart.
    encoded = ours.native.encode([sample.text for sample in texts])
    samples = [sample._replace(ids=ids) for sample, ids in zip(texts, encoded, strict=True)]
    cure = (
        "The model would be saved with a tokenizer that gives it other ids than it was trained on. "
        "Tokenize again, and pass the trainer's processing_class itself as `tokenizer`"
    )
    _compare(store, theirs, samples, FOR_DECODED_TEXT, "sampled documents", cure)


def _compare(store: "TokenStore", theirs: Any, samples: list[Sample], options: Any, kind: str, cure: str) -> None:
    """Raises `MismatchError` if transformers' tokenizer gives other ids for any of the samples."""
    their_ids = [theirs(sample.text, verbose=False, **options)["input_ids"] for sample in samples]
    if differing := [(sample, ids) for sample, ids in zip(samples, their_ids, strict=True) if sample.ids != ids]:
        first, ids = differing[0]
        origin = store.origin(first.document)
        location = record_place(*origin) if origin else f"document {first.document}"
        raise MismatchError(
            f"transformers' {type(theirs).__name__} gives other ids for {len(differing):,} of {len(samples):,} {kind}. "
            f"In {location}, {_difference(first.ids, ids, theirs)}. {cure}",
            path=origin[0] if origin else None,
            line=origin[1] if origin else None,
            reason="other_tokenizer",
        )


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
                f"{cause}",
                reason="unsupported",
            ) from error


def _source_records(store: "TokenStore", ours: Tokenizer, recipe: dict[str, Any]) -> list[Sample]:
    """Returns samples of the inputs. It has none for chats, and where the inputs were a stream, are gone or changed."""
    try:
        found = store._native.source_texts(SAMPLE_RECORDS)
    except (InputError, FileError, MismatchError):
        return []
    texts = [text.replace("\n", " ") if recipe["strip_newlines"] else text for _, text in found]

    def encode(texts: list[str]) -> list[list[int]]:
        bare = ours.native.encode(texts, recipe.get("special_tokens") == "text")
        return [[*ours.native.prefix, *ids, *ours.native.suffix] for ids in bare]

    documents = [document for document, _ in found]
    for document, ids in zip(documents, encode(texts), strict=True):
        if store[document].tolist() not in (ids, [*ids, store.eos_id]):
            return []
    heads = [text[:MAX_CHARACTERS] for text in texts]
    return list(map(Sample, documents, heads, encode(heads)))


def _decoded_documents(store: "TokenStore", ours: Tokenizer, count: int) -> Iterator[Sample]:
    """Yields samples of decoded text. Decoding can lose something, so the stored ids count only if it did not."""
    added = {token["id"] for token in ours.native.added_tokens}
    documents = range(0, len(store), len(store) // count + 1)
    heads = [store.decode(document)[:MAX_CHARACTERS] for document in documents]
    for document, head, ids in zip(documents, heads, ours.native.encode(heads), strict=True):
        stored = store[document].tolist()
        has_same_text = ours.native.decode(ids) == ours.native.decode(stored)
        has_same_controls = [id for id in ids if id in added] == [id for id in stored if id in added]
        yield Sample(document, head, stored if has_same_text and has_same_controls else ids)


def _difference(our_ids: list[int], their_ids: list[int], theirs: Any) -> str:
    pairs = enumerate(zip(our_ids, their_ids, strict=False))
    start = next((at for at, (our, their) in pairs if our != their), min(len(our_ids), len(their_ids)))
    shown = (theirs.convert_ids_to_tokens(ids[start : start + SHOWN_TOKENS]) for ids in (our_ids, their_ids))
    return "the store has {} where transformers has {}".format(*shown)
