"""Tokenized documents, and views of them."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from . import _against_transformers, _native, _urls
from ._arguments import MOST_LENGTH, StrPath, integer, optional_integer, position
from ._arrays import Int64Array, flatten, int64, integers
from ._files import absolute, local
from ._joining import joined
from ._tokenize import UNIT_BYTES
from ._tokenizer import Tokenizer
from ._tokenizer_files import read_folder
from ._views import Remake, Selectable
from .errors import MismatchError, StoreError


class Vocabulary(TypedDict):
    """What a store knows of its ids. `tokenizer` is a fingerprint."""

    size: int | None
    eos_id: int | None
    bos_id: int | None
    pad_id: int | None
    tokenizer: str | None
    tokenizer_config: str | None
    tokenizer_name: str | None
    tokenizer_revision: str | None


class TokenStore(Selectable["TokenStore"]):
    """A sequence of documents, each an array of token ids. Get one from `tokenize`, `open` or `from_tokens`."""

    def __init__(
        self,
        native: _native.Documents,
        remake: Remake | None,
        path: str | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self._loaded_tokenizer = tokenizer
        self._native = native
        self._remake = remake
        self.path: Path | str | None = path if path is None or _urls.is_url(path) else Path(path)
        """The folder or URL, if this is a whole tokpack store."""

    @classmethod
    def from_tokens(
        cls, sequences: Any, *, offsets: Any = None, loss_masks: Any = None, eos_id: int | None = None
    ) -> "TokenStore":
        """Documents from ids in memory, which are copied and get no EOS added.

        `sequences` has one sequence for each document or, with `offsets` from 0 to its length, is flat.
        `loss_masks` has the same form, and is true where a token is trained.
        """
        return TokenStore(in_memory(sequences, offsets, loss_masks, eos_id), None)

    @classmethod
    def concat(cls, stores: Iterable["TokenStore"]) -> "TokenStore":
        """A view of the stores' documents, one store after another.

        Raises `MismatchError` unless each id stands for the same token in all their tokenizers.
        """
        parts = list(stores)
        if not parts or not all(isinstance(part, TokenStore) for part in parts):
            raise TypeError("concat takes a list of one or more stores")
        loaded = next((part._loaded_tokenizer for part in parts if part._loaded_tokenizer), None)
        return TokenStore(joined(parts), (TokenStore.concat, (parts,)), tokenizer=loaded)

    def __len__(self) -> int:
        return len(self._native)

    def __getitem__(self, index: int) -> Int64Array:
        return self._native.ids(position(index, len(self), "document"))

    def __iter__(self) -> Iterator[Int64Array]:
        return map(self._native.ids, range(len(self)))

    def __repr__(self) -> str:
        place = f"{str(self.path)!r}, " if self.path else ""
        masks = ", with loss masks" if self.has_loss_masks else ""
        return f"<TokenStore {place}{len(self):,} documents, {self.counts['tokens']:,} tokens{masks}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._remake is None:
            masks = list(map(self.loss_mask, range(len(self)))) if self.has_loss_masks else None
            return _from_pickled_tokens, (list(self), masks, self.eos_id)
        return _reopen, (*self._remake, len(self), self._native.known_fingerprint)

    @functools.cached_property
    def lengths(self) -> Int64Array:
        """Every document's number of tokens."""
        lengths = self._native.lengths()
        lengths.flags.writeable = False
        return lengths

    @property
    def counts(self) -> dict[str, Any]:
        """The accounts: `records`, `documents`, `tokens`, and `dropped` by reason. A view counts only what it holds."""
        if summary := json.loads(self._native.summary):
            return dict(summary["counts"])
        return {"records": len(self), "documents": len(self), "tokens": int(self.lengths.sum()), "dropped": {}}

    @property
    def fingerprint(self) -> str:
        """Stands for the ids, lengths and masks, whatever the paths and the sharding."""
        return self._native.fingerprint()

    @property
    def prefixes(self) -> list[str]:
        """The Megatron prefixes that hold these documents, in order."""
        if (prefixes := self._native.prefixes) is None:
            raise StoreError("no Megatron files hold exactly these documents. Write some with save(path)")
        return prefixes

    @property
    def has_loss_masks(self) -> bool:
        return self._native.has_masks

    @property
    def eos_id(self) -> int | None:
        return self._vocabulary["eos_id"]

    @property
    def pad_id(self) -> int | None:
        return self._vocabulary["pad_id"]

    @property
    def vocab_size(self) -> int | None:
        return self._vocabulary["size"]

    @property
    def tokenizer_name(self) -> str | None:
        """The tokenizer's Hub name or path, as it was given. Stores of the first release do not record it."""
        return self._vocabulary["tokenizer_name"]

    @property
    def tokenizer_revision(self) -> str | None:
        """The commit, for a tokenizer that came from the Hub by name."""
        return self._vocabulary["tokenizer_revision"]

    @property
    def tokenizer_path(self) -> Path | str | None:
        """The folder with the store's copy of the tokenizer's files."""
        place = self._native.tokenizer_path
        return place if place is None or _urls.is_url(place) else Path(place)

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        vocabulary: Vocabulary = json.loads(self._native.vocabulary)
        return vocabulary

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        if self._loaded_tokenizer:
            return self._loaded_tokenizer
        if self.tokenizer_path is None:
            raise StoreError("these documents came without a tokenizer. Decode their ids with your own")
        return Tokenizer(self.tokenizer_path, self._tokenizer_files())

    def _tokenizer_files(self) -> dict[str, bytes]:
        if self._loaded_tokenizer:
            return self._loaded_tokenizer.files
        if isinstance(self.tokenizer_path, str):
            return _urls.read_folder(self.tokenizer_path)
        return read_folder(self.tokenizer_path) if self.tokenizer_path else {}

    def _decode_runs(self, ids: Int64Array, mask: NDArray[np.bool_]) -> list[tuple[bool, str]]:
        """Each run of trained or untrained tokens as text or, with no tokenizer, as numbers."""
        cuts = np.flatnonzero(mask[1:] != mask[:-1]) + 1
        runs = zip(mask[np.append(0, cuts)].tolist() if len(ids) else [], np.split(ids, cuts), strict=False)
        if self.tokenizer_path is None and self._loaded_tokenizer is None:
            return [(trained, " ".join(map(str, run.tolist())) + " ") for trained, run in runs]
        return [(trained, self._tokenizer.native.decode(run.tolist())) for trained, run in runs]

    def loss_mask(self, index: int) -> NDArray[np.bool_]:
        """True where a token is trained. It is not shifted."""
        return self._native.loss_mask(position(index, len(self), "document"))

    def decode(self, index: int) -> str:
        """A document's text, special tokens included."""
        return self._tokenizer.native.decode(self[index].tolist())

    def origin(self, index: int) -> tuple[str, int] | None:
        """The file and the line, from 1, that a document came from. None for ids that came from memory."""
        return self._native.origin(position(index, len(self), "document"))

    def skipped(self, limit: int | None = None) -> list[tuple[str, int, str]]:
        """The file, line and reason of each bad record that `on_error="skip"` left out."""
        return self._native.skipped(2**63 if limit is None else integer("limit", limit))

    def _view(self, indices: Int64Array, remake: Remake) -> "TokenStore":
        return TokenStore(self._native.select(indices), remake, tokenizer=self._loaded_tokenizer)

    def save(self, path: StrPath, *, overwrite: bool = False, unit_bytes: int = UNIT_BYTES) -> "TokenStore":
        """Writes these documents as a store, with shards of about `unit_bytes` of tokens, and opens it."""
        from ._opening import open

        files = list(self._tokenizer_files().items())
        self._native.save(absolute(path), files, integer("unit_bytes", unit_bytes, least=1), bool(overwrite))
        return open(path)

    def export(self, path: StrPath, format: str, *, overwrite: bool = False, **options: Any) -> list[str]:
        """Writes these documents in another tool's format, whole or not at all, and returns the files.

        Args:
            path: A prefix for `"megatron"`, a folder for `"olmo"` and `"datatrove"`, a file for the other two.
            format: Those three, `"parquet"`, or `"bridge"` for Megatron-Bridge's packed Parquet.
            overwrite: Replace an earlier export.
            **options: `dtype` for the first three, and `part_bytes` for the folders. `seq_len` and the options of
                `pack` make packed Parquet, which `"bridge"` always is. For datatrove, `tokenizer_name` is what
                nanotron will load.
        """
        from ._export import export

        return export(self, Path(local("an export", path)), format, bool(overwrite), **options)

    def report(self, path: StrPath, seq_lens: Sequence[int] | None = None) -> list[str]:
        """Writes one self-contained HTML page about these documents, and returns its warnings."""
        from ._report import write_report

        return write_report(self, Path(local("a report", path)), seq_lens)

    def verify(
        self, *, seq_len: int | None = None, vocab_size: int | None = None, against_transformers: bool = False
    ) -> dict[str, Any]:
        """Reads every file that these documents are in, and raises `StoreError` if one is damaged.

        The report's `scan` says what a trainer that searches for EOS would get wrong; with `seq_len`, also what
        it would lose by truncating. `vocab_size` is for files that do not record it.

        `against_transformers` also encodes a sample of the source records with `AutoTokenizer`, and raises
        `MismatchError` if that gives other ids.
        """
        size = optional_integer("vocab_size", vocab_size, 1, MOST_LENGTH) or self.vocab_size
        native = self._native.with_vocabulary(json.dumps(self._vocabulary | {"size": size}))
        report = dict(json.loads(native.verify(optional_integer("seq_len", seq_len, least=1))))
        if against_transformers:
            report["transformers"] = _against_transformers.compare(self)
        return report


def in_memory(sequences: Any, offsets: Any, loss_masks: Any, eos_id: int | None) -> _native.Documents:
    ids, bounds = flatten("sequences", sequences) if offsets is None else (sequences, int64("offsets", offsets))
    ids, masks = integers("sequences", ids), loss_masks
    if ids.dtype.kind == "i" and ids.size and ids.min() < 0:
        raise ValueError(f"sequences hold the negative id {ids.min()}. For untrained tokens, pass loss_masks")
    if masks is not None:
        masks, mask_bounds = flatten("loss_masks", masks) if offsets is None else (np.asarray(masks), bounds)
        if not np.array_equal(mask_bounds, bounds) or masks.ndim != 1:
            raise ValueError("loss_masks must have one entry for each token of each sequence")
        if masks.dtype != np.bool_ and not np.isin(masks, (0, 1)).all():
            raise ValueError("loss_masks must be booleans, or 0 and 1. From labels, pass labels != -100")
        masks = np.ascontiguousarray(masks, np.bool_).view(np.uint8)
    vocabulary = json.dumps({"eos_id": optional_integer("eos_id", eos_id, most=MOST_LENGTH)})
    return _native.Documents.in_memory(ids.view(np.uint8), ids.dtype.name, bounds, masks, vocabulary)


def _from_pickled_tokens(sequences: Any, loss_masks: Any, eos_id: int | None) -> TokenStore:
    return TokenStore.from_tokens(sequences, loss_masks=loss_masks, eos_id=eos_id)


def _reopen(
    make: Callable[..., TokenStore], arguments: tuple[Any, ...], count: int, fingerprint: str | None
) -> TokenStore:
    store = make(*arguments)
    if len(store) != count or fingerprint not in (None, store._native.known_fingerprint):
        raise MismatchError(f"{store!r} has changed since it was first opened. Open it again")
    return store
