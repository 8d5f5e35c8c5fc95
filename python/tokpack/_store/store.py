"""Tokenized documents, and views of them."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._tokenize.tokenizer import Tokenizer
from .._util.arguments import boolean, integer, normalize_index, optional_integer
from .._util.arrays import Int64Array
from .._util.counts import byte_count
from .._util.definitions import default
from .._util.keywords import checked_kwargs
from .._util.notices import warn
from .._util.progress import progress_bar
from .._util.storage import Location, destination, locate
from .._util.text import counted, listed
from ..errors import ArgumentError, ArgumentTypeError, MismatchError, StoreError
from ..options import MAX_LENGTH, ByteCount, Executor, ExportFormat, ExportOptions, JobOptions, StrPath
from ..results import Counts, Verification
from . import comparing, habits, overlaps, pairs, showing, splitting
from .against_transformers import compare_with_transformers
from .columns import Column, added_column, check_new_name, checked_values, read_column
from .in_memory import documents_in_memory
from .joining import joined
from .overlaps import Fields, Texts
from .provenance import warn_of_older_chats, warn_of_several_templates
from .revisions import Revisions
from .token_columns import added_token_column, flat_values, read_token_values, token_column_names
from .views import Remake, Selectable, checked_mask, compact, expanded, parents, pickled_flat

if TYPE_CHECKING:
    from typing_extensions import Unpack

# A fork waits for the threads that are reading documents, since the child would inherit their locks for ever.
os.register_at_fork(
    before=_native.before_fork,
    after_in_parent=_native.after_fork_in_parent,
    after_in_child=_native.after_fork_in_child,
)


SAMPLED_DOCUMENTS = 16
# A repr reads the lengths of at most this many documents.
MOST_COUNTED_FOR_REPR = 100_000
UNIT_BYTES: int = default(JobOptions, "unit_bytes")


class TokenStore(Selectable["TokenStore"]):
    """A sequence of documents, each an array of token ids. Get one from `tokenize`, `open` or `from_tokens`.

    `store[i]` is a document's ids. Slices, `filter`, `select`, `sample`, `split` and `concat` give views, which copy
    no tokens.

    >>> store = tokpack.TokenStore.from_tokens([[5, 6, 7], [8]])
    >>> len(store), store[0].tolist(), store.lengths.tolist()
    (2, [5, 6, 7], [3, 1])
    >>> store.filter(store.lengths > 1)
    <TokenStore 1 document, 3 tokens>
    """

    _ADVICE = habits.STORE_ATTRIBUTES
    _own_token_column: str | None = None
    """The one that this view has added. Only the core holds its values."""

    def __init__(
        self,
        native: _native.Documents,
        remake: Remake | None,
        path: Location | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self._loaded_tokenizer = tokenizer
        self._native = native
        self._remake = remake
        self.path: Path | str | None = path
        """The folder or URL, if this is a whole tokpack store or a saved view."""

    @classmethod
    @checked_kwargs()
    def from_tokens(
        cls,
        sequences: Any,
        *,
        offsets: Any = None,
        loss_masks: Any = None,
        eos_id: int | None = None,
        groups: Any = None,
        pairs: bool = False,
    ) -> "TokenStore":
        """Returns documents with the ids in `sequences`, which are copied and get no EOS added.

        `sequences` has one sequence for each document or, with `offsets` from 0 to its length, is flat.
        `loss_masks` has the same form, and is true where a token is trained. `pairs=True` takes the sequences two
        by two, as chosen and rejected. Else `groups` may have the offsets of those that can share a prefix.

        Raises `ValueError` for an id outside 0 to 2^31 - 1, or for masks or offsets that do not fit the ids.
        """
        return TokenStore(documents_in_memory(sequences, offsets, loss_masks, eos_id, groups, pairs), None)

    @classmethod
    def concat(cls, stores: Iterable["TokenStore"]) -> "TokenStore":
        """Returns a view of the stores' documents, one store after another.

        Raises `MismatchError` unless each id stands for the same token in all their tokenizers.
        """
        parts = list(stores)
        if not parts or not all(isinstance(part, TokenStore) for part in parts):
            raise ArgumentTypeError("concat takes a list of one or more stores")
        warn_of_several_templates(parts)
        return cls._join(parts)

    @staticmethod
    def _join(parts: list["TokenStore"]) -> "TokenStore":
        loaded = next((part._loaded_tokenizer for part in parts if part._loaded_tokenizer), None)
        return TokenStore(joined(parts), (TokenStore._join, (parts,)), tokenizer=loaded)

    def __len__(self) -> int:
        return len(self._native)

    @overload
    def __getitem__(self, index: int) -> Int64Array: ...

    @overload
    def __getitem__(self, index: slice) -> "TokenStore": ...

    def __getitem__(self, index: int | slice) -> "Int64Array | TokenStore":
        if isinstance(index, slice):
            return self._slice(index)
        return self._native.ids(normalize_index(index, len(self), "document", habits.for_index_of_store))

    def __iter__(self) -> Iterator[Int64Array]:
        return map(self._native.ids, range(len(self)))

    def __repr__(self) -> str:
        facts = [repr(str(self.path))] if self.path else []
        in_pairs = f" in {counted(len(self) // 2, 'pair')}" if self.has_pairs else ""
        facts.append(counted(len(self), "document") + in_pairs)
        # Whole stores know their tokens. Anything else has to add up its lengths.
        if self._native.known_fingerprint or (len(self) <= MOST_COUNTED_FOR_REPR and not self._native.is_remote):
            facts.append(counted(self.counts["tokens"], "token"))
        if self.has_loss_masks:
            facts.append("with loss masks")
        if columns := self.columns + self.token_columns:
            facts.append(f"columns {listed(columns)}")
        return f"<TokenStore {', '.join(facts)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._remake is None:
            masks = list(map(self.loss_mask, range(len(self)))) if self.has_loss_masks else None
            groups = None if self.has_pairs else self.groups
            remake = functools.partial(TokenStore.from_tokens, loss_masks=masks, eos_id=self.eos_id, groups=groups)
            return functools.partial(remake, pairs=self.has_pairs), (list(self),)
        if self._own_token_column is not None:
            whole = np.stack([np.arange(len(self)), np.zeros_like(self.lengths), self.lengths], axis=1)
            make, arguments = self._remake
            return pickled_flat(
                self, (make, (*arguments, read_token_values(self._native, self._own_token_column, whole)))
            )
        # A view relies on its parents to notice a change.
        is_derived = bool(list(parents(self)))
        return pickled_flat(self, self._remake if is_derived else (_reopen, (*self._remake, self._identity)))

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        """What it is known again by when it is unpickled. Only other tools' files need a sample for that."""
        return self._native.identity(0 if self._native.known_fingerprint else SAMPLED_DOCUMENTS, with_groups=False)

    @functools.cached_property
    def lengths(self) -> Int64Array:
        """Every document's number of tokens."""
        lengths = self._native.lengths()
        lengths.flags.writeable = False
        return lengths

    @property
    def counts(self) -> Counts:
        """The accounts: `records`, `documents`, `tokens`, and `dropped` by reason.

        A view or a join counts its own documents, and all that was dropped on the way to them.
        """
        return self._native.counts()

    @property
    def columns(self) -> list[str]:
        """The names of the fields that `keep` stored or `with_column` added, with one value for each document."""
        return self._native.column_names

    def column(self, name: str) -> Column:
        """Returns a kept field's value for each document, masked where it is null. It reads nothing else.

        The type is bool, int64, float64, or object for strings. Under the mask a float is NaN, and an integer the
        lowest there is. Raises `ValueError` if there is no such column.
        """
        return read_column(self._native, name)

    def with_column(self, name: str, values: Any) -> "TokenStore":
        """Returns a view that has `values`, one for each document, as that column. None and a masked value are null.

        >>> store = tokpack.TokenStore.from_tokens([[5, 6, 7], [8]]).with_column("reward", [0.5, 1])
        >>> store[::-1].column("reward").tolist()
        [1.0, 0.5]
        """
        check_new_name(name, self.token_columns)
        column = checked_values(values, len(self))
        return self._derived(added_column(self._native, name, column), (TokenStore.with_column, (self, name, column)))

    @property
    def token_columns(self) -> list[str]:
        """The names of the columns that have a value for each token."""
        return token_column_names(self._native)

    def token_column(self, name: str, index: int) -> NDArray[Any]:
        """Returns a document's values in a token column. Raises `ValueError` if there is no such column."""
        index = normalize_index(index, len(self), "document")
        return read_token_values(self._native, name, np.array([index, 0, len(self._native.ids(index))]))

    def with_token_column(self, name: str, arrays: Any) -> "TokenStore":
        """Returns a view that has a value for each token, from an array for each document. It copies them.

        A value may be a vector, as a teacher's top logits are. The values follow their tokens through views, `save`
        and packing, to `Batch.token_column`. Raises `ValueError` unless each array is as long as its document.
        """
        check_new_name(name, self.columns)
        return self._with_flat_values(name, flat_values(arrays, self.lengths))

    def _with_flat_values(self, name: str, values: NDArray[Any]) -> "TokenStore":
        view = self._derived(
            added_token_column(self._native, name, values), (TokenStore._with_flat_values, (self, name))
        )
        view._own_token_column = name
        return view

    @property
    def indices(self) -> Int64Array:
        """Each document's index in its store or, in a join of different stores, in those one after another."""
        indices = self._native.stored_indices()
        return np.arange(len(self)) if indices is None else indices

    @property
    def column_files(self) -> list[str]:
        """The Parquet files of the columns, in order. Raises `StoreError` for a view, or if there are none."""
        if not (files := self._native.column_files):
            raise StoreError(
                "no files hold exactly these documents' columns. Tokenize with keep=[...], and save a view as a copy",
                reason="unsupported",
            )
        return files

    @property
    def groups(self) -> Int64Array | None:
        """The offsets of the runs of documents that came from one record, as a pair or under `split_turns`, or None."""
        return self._native.group_offsets() if self._native.has_groups else None

    @property
    def has_pairs(self) -> bool:
        """Whether each document with an even index is a chosen one, and the next its rejected one."""
        return self._native.preference_shape == "preference"

    @property
    def revisions(self) -> Sequence["TokenStore"]:
        """The store as it was after its first job and after each append. The last is this one."""
        return Revisions(self)

    def _revision(self, appends: int) -> "TokenStore":
        return TokenStore(self._native.revision(appends), (TokenStore._revision, (self, appends)))

    @property
    def fingerprint(self) -> str:
        """A hash of the ids, lengths and masks, whatever the paths and the sharding."""
        with progress_bar("hashing"):
            return self._native.fingerprint()

    @property
    def prefixes(self) -> list[str]:
        """The Megatron prefixes that hold these documents, in order.

        Raises `StoreError` for a view, and for documents with loss masks, which those files lack.
        """
        if self.has_loss_masks:
            raise StoreError(
                "Megatron's files hold no loss masks, so the prompts would be trained too. Use Loader.as_dataset() or "
                'export to "bridge" or, to train every token, export to "megatron" with drop_masks=True',
                path=self.path,
                reason="unsupported",
            )
        if (prefixes := self._native.megatron_prefixes) is None:
            raise StoreError(
                "no Megatron files hold exactly these documents. Write some with save(path)", reason="unsupported"
            )
        return [prefix for prefix, _, _ in prefixes]

    @property
    def has_loss_masks(self) -> bool:
        """Whether the documents say which tokens are trained, as chats do."""
        return self._native.has_masks

    @property
    def eos_id(self) -> int | None:
        """The id that ends a document, if it is known."""
        return self._native.vocabulary["eos_id"]

    @property
    def pad_id(self) -> int | None:
        """The tokenizer's id for padding, if it has one."""
        return self._native.vocabulary["pad_id"]

    @property
    def vocab_size(self) -> int | None:
        """The number of ids in the tokenizer, if it is known."""
        return self._native.vocabulary["size"]

    @property
    def tokenizer_name(self) -> str | None:
        """The tokenizer's Hub name or path, as it was given, if the store records it."""
        return self._native.vocabulary["tokenizer_name"]

    @property
    def tokenizer_revision(self) -> str | None:
        """The commit, for a tokenizer that came from the Hub by name."""
        return self._native.vocabulary["tokenizer_revision"]

    @property
    def tokenizer_path(self) -> Path | str | None:
        """The folder with the store's copy of the tokenizer's files."""
        folder = self._native.tokenizer_path
        return None if folder is None else locate(folder)

    @property
    def _has_tokenizer(self) -> bool:
        return self.tokenizer_path is not None or self._loaded_tokenizer is not None

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        if self._loaded_tokenizer:
            return self._loaded_tokenizer
        if self.tokenizer_path is None:
            raise StoreError(
                "these documents came without a tokenizer. Decode their ids with your own",
                path=self.path,
                reason="not_found",
            )
        return Tokenizer(self.tokenizer_path, self._tokenizer_files())

    def _tokenizer_files(self) -> dict[str, bytes]:
        if self._loaded_tokenizer:
            return self._loaded_tokenizer.files
        return dict(self._native.tokenizer_files())

    def loss_mask(self, index: int) -> NDArray[np.bool_]:
        """Returns a document's mask, which is true where a token is trained. It is not shifted."""
        return self._native.loss_mask(normalize_index(index, len(self), "document"))

    def decode(self, index: int) -> str:
        """Returns a document's text, special tokens included. Raises `StoreError` if there is no tokenizer."""
        index = normalize_index(index, len(self), "document", lambda _: "It takes no ids. Call store.decode(0)")
        return self._tokenizer.native.decode(self[index].tolist())

    def show(self, index: int) -> str:
        """Returns a document's text with each trained part between ⟦ and ⟧, or its ids if there is no tokenizer.

        >>> tokpack.TokenStore.from_tokens([[5, 6, 7]], loss_masks=[[0, 1, 1]]).show(0)
        5 ⟦6 7 ⟧
        """
        return showing.show(self, index)

    def origin(self, index: int) -> tuple[str, int] | None:
        """Returns the file and the line, from 1, that a document came from, or None for ids from memory."""
        return self._native.origin(normalize_index(index, len(self), "document"))

    @checked_kwargs()
    def skipped(self, limit: int | None = None) -> list[tuple[str, int, str]]:
        """Returns the file, line and reason of each bad record that `on_error="skip"` left out."""
        return self._native.skipped(2**63 if limit is None else integer("limit", limit))

    def _view(self, indices: Int64Array, remake: Remake) -> "TokenStore":
        view = self._native.select(indices)
        if self.has_pairs:
            pairs.check_selection(indices, len(self))
        return self._derived(view, remake)

    def _derived(self, native: _native.Documents, remake: Remake) -> "TokenStore":
        """Wraps a view of these documents, which keeps their tokenizer and remembers their splits."""
        view = TokenStore(native, remake, tokenizer=self._loaded_tokenizer)
        view._splits = self._splits
        return view

    def _split_hashes(self, by: str, progress: bool | None) -> NDArray[np.uint64] | None:
        return comparing.split_hashes(self._native, by, progress)

    def _group_ids(self) -> Int64Array | None:
        return self._native.group_ids() if self._native.deals_whole_groups else None

    def _check_sides(self, hashes: NDArray[np.uint64]) -> None:
        if self._native.has_groups:
            splitting.check_groups(hashes, self._native.group_ids())

    def _sampled(self, ratio: Any, seed: int) -> Int64Array:
        return pairs.sampled(len(self), ratio, seed) if self.has_pairs else super()._sampled(ratio, seed)

    @checked_kwargs()
    def filter(self, mask: Any, reason: str | None = None) -> "TokenStore":
        """Returns a view of the documents where `mask` is true. A masked value, as from a null, counts as false.

        With a `reason`, the view's accounts have the other documents under that name in `dropped`, also when saved.
        Raises `ValueError` unless `mask` has a boolean for each document, and the same for both of a pair.
        """
        kept = checked_mask(mask, len(self))
        if self.has_pairs:
            pairs.check_mask(kept)
        if reason is None:
            return super().filter(kept)
        if not isinstance(reason, str) or not reason:
            raise ArgumentTypeError(f'reason must be a name such as "duplicate", not {reason!r}')
        return self._filtered(compact(np.flatnonzero(kept), len(self)), reason)

    def _filtered(self, kept: NDArray[Any], reason: str) -> "TokenStore":
        native = self._native.filter(overlaps.mask_of(len(self), expanded(kept)), reason)
        return self._derived(native, (TokenStore._filtered, (self, kept, reason)))

    @checked_kwargs()
    def duplicates(
        self, similarity: float | None = None, *, signatures: StrPath | None = None, progress: bool | None = None
    ) -> NDArray[np.bool_]:
        """Returns a mask of the documents whose ids and loss mask equal an earlier one's. Groups are judged whole.

        With a `similarity`, it marks near duplicates too: all but the first of each of the `clusters`.
        An unpaired answer is a duplicate only of one with the same label.

        >>> store = tokpack.TokenStore.from_tokens([[5, 6], [7], [5, 6]])
        >>> store.filter(~store.duplicates(), reason="duplicate").counts
        {'records': 3, 'documents': 2, 'tokens': 3, 'dropped': {'duplicate': 1}}
        """
        if similarity is not None:
            return comparing.clusters(self, similarity, signatures, progress)[1]
        if signatures is not None:
            raise ArgumentError("signatures are for near duplicates, so they need a similarity")
        return comparing.duplicates(self._native, progress)

    @checked_kwargs()
    def clusters(
        self, similarity: float = 0.8, *, signatures: StrPath | None = None, progress: bool | None = None
    ) -> Int64Array:
        """Returns, for each document, the index of the first one in its cluster of near duplicates.

        A cluster is all documents that are alike, directly or through others. MinHash finds the candidates, and each
        pair is then checked. Two chats need both their replies and their questions to be alike.

        >>> store = tokpack.TokenStore.from_tokens([range(100), range(500, 600), range(1, 100)])
        >>> store.clusters().tolist()
        [0, 1, 0]

        Args:
            similarity: The least Jaccard similarity of two documents' 5-grams of ids, from 0.5 to 1.
            signatures: A folder that keeps the MinHash signatures, and may have some from `save_signatures`.
            progress: Show a bar on standard error. By default only in a terminal or a notebook.
        """
        return comparing.clusters(self, similarity, signatures, progress)[0]

    @checked_kwargs()
    def save_signatures(
        self,
        path: StrPath,
        *,
        task: tuple[int, int] | None = None,
        executor: Executor = "threads",
        progress: bool | None = None,
    ) -> None:
        """Writes these documents' MinHash signatures to a folder, so that many machines can share that work.

        `task=(i, n)` writes share `i`, from 0, of `n`, and `executor="ray"` writes all on a Ray cluster. `clusters`
        and `duplicates` take the folder as `signatures`, for any similarity, and compute whatever it lacks.
        """
        comparing.save_signatures(self, path, task, executor, progress)

    @overload
    def overlaps(  # type: ignore[overload-overlap]
        self,
        texts: Mapping[str, Texts],
        words: int = 13,
        *,
        field: Fields | Mapping[str, Fields] | None = None,
        progress: bool | None = None,
    ) -> dict[str, NDArray[np.bool_]]: ...

    @overload
    def overlaps(
        self, texts: Texts, words: int = 13, *, field: Fields | None = None, progress: bool | None = None
    ) -> NDArray[np.bool_]: ...

    @checked_kwargs()
    def overlaps(
        self,
        texts: "Texts | Mapping[str, Texts]",
        words: int = 13,
        *,
        field: Fields | Mapping[str, Fields] | None = None,
        progress: bool | None = None,
    ) -> NDArray[np.bool_] | dict[str, NDArray[np.bool_]]:
        """Returns a mask of the documents that share that many consecutive words with one of `texts`.

        Case, punctuation and spacing are ignored, and in scripts without spaces each character is a word. A shorter
        text must match whole, and one of under five words is left out, with a warning. Groups are judged whole.

        Args:
            texts: Strings, a store of text, or data files. Each line of a text file counts, and each message of a chat.
                A dict of such, by the names of evaluations, gives a dict of masks in one pass.
            words: The length of a run that counts as an overlap.
            field: For data files, the fields to read. By default, all but a system prompt or a licence.
                A dict gives each evaluation its own.
            progress: Show a bar on standard error. By default only in a terminal or a notebook.

        Raises:
            ValueError: No text is long enough, they have over 50 million words, or they are a store of chats.
            InputError: A data file is missing or damaged, or a record has none of the fields.
            StoreError: A store has no tokenizer to give its text.
        """
        return overlaps.overlaps(self, texts, words, field, progress)

    @checked_kwargs()
    def save(
        self,
        path: StrPath,
        *,
        copy: bool = True,
        overwrite: bool = False,
        unit_bytes: ByteCount = UNIT_BYTES,
        progress: bool | None = None,
    ) -> "TokenStore":
        """Writes these documents as a store, with shards of about `unit_bytes` of tokens, and returns it opened.

        With `copy=False` it writes no tokens, but a small store that points into its sources and has the added
        columns. Appending to those sources does not change it, and the plans and states of these documents fit it.
        If that very store is there, it is read, and only its damaged shards are written again.

        Raises:
            MismatchError: `path` holds another store and `overwrite` is false. Or these documents are from the store
                at `path`, which has changed since they were opened.
            StoreError: `path` holds something else, or there are no documents, or they are damaged. Or `copy` is
                false, and some are in no store.
            FileError: `path` cannot be written.
        """
        from .opening import open

        if not boolean("copy", copy):
            with progress_bar("saving", progress):
                self._native.save_view(destination("a store", path), boolean("overwrite", overwrite))
            return open(path)
        if self._native.has_several_eos:
            warn(
                "these documents come from stores with different EOS ids, and a store has only one. In the saved "
                f'store, overflow="terminate" ends every cut document in {self.eos_id}. To avoid that, save them apart'
            )
        files = list(self._tokenizer_files().items())
        unit_bytes = byte_count("unit_bytes", unit_bytes, minimum=1)
        with progress_bar("saving", progress):
            self._native.save(destination("a store", path), files, unit_bytes, boolean("overwrite", overwrite))
        return open(path)

    @checked_kwargs(ExportOptions)
    def export(
        self,
        path: StrPath,
        format: ExportFormat,
        *,
        overwrite: bool = False,
        progress: bool | None = None,
        **options: "Unpack[ExportOptions]",
    ) -> list[str]:
        """Writes these documents in another tool's format, whole or not at all, and returns the files.

        Args:
            path: A path, or an `s3://` or `gs://` URL.
            format: `"megatron"` takes the path as a prefix. `"olmo"` and `"datatrove"` write a folder. `"parquet"`
                writes one file, and so does `"bridge"`, which is Megatron-Bridge's packed Parquet. `"llamafactory"`
                and `"axolotl"` write a folder on a disk, whose `settings.yaml` has the lines for that tool's YAML.
            overwrite: Replace an earlier export.
            **options: The format's own. With `seq_len`, the documents are cut to fit or packed, by the options of
                `pack`.

        Raises:
            StoreError: `path` is taken, or there is nothing to export.
            FileError: `path` cannot be written.
        """
        from .._export.writers import export

        with progress_bar("exporting", progress):
            return export(self, destination("an export", path), format, boolean("overwrite", overwrite), options)

    @checked_kwargs()
    def to_hf(self, path: StrPath | None = None) -> Any:
        """Returns the documents as a `datasets.Dataset`, with their columns.

        A pair is one row of `chosen_ids` and `rejected_ids`, as TRL's `RewardTrainer` takes them. Any other document
        has `input_ids` and, with a loss mask, `labels`.

        It is held in memory or, with `path`, written to that Arrow file and mapped.
        Raises `FileError` if `path` cannot be written.
        """
        from .._export.datasets import of_store

        with progress_bar("converting"):
            return of_store(self, path)

    @checked_kwargs()
    def report(
        self, path: StrPath, seq_lens: Sequence[int] | None = None, *, progress: bool | None = None
    ) -> list[str]:
        """Writes one self-contained HTML page about these documents, and returns its warnings.

        It compares the strategies at `seq_lens`, by default four that suit the lengths.
        Raises `StoreError` if there are no tokens, and `FileError` if `path` cannot be written.
        """
        from .._report.page import write_report

        with progress_bar("reporting", progress):
            return write_report(self, destination("a report", path), seq_lens)

    @checked_kwargs()
    def verify(
        self,
        *,
        seq_len: int | None = None,
        vocab_size: int | None = None,
        against_transformers: bool = False,
        progress: bool | None = None,
    ) -> Verification:
        """Reads every stored byte of the files that these documents are in, past any cache, and returns what it found.

        Args:
            seq_len: The result's `scan` says what a trainer that searches for EOS would get wrong. With `seq_len`,
                it also says what that trainer would lose by truncating.
            vocab_size: For files that do not record it.
            against_transformers: Also encodes a sample of the source records with `AutoTokenizer`.

        Raises:
            StoreError: Files are damaged or missing. It names each, and the call that makes them again.
            MismatchError: `AutoTokenizer` gives other ids.
        """
        warn_of_older_chats(self)
        size = optional_integer("vocab_size", vocab_size, 1, MAX_LENGTH) or self.vocab_size
        native = self._native.with_vocabulary({**self._native.vocabulary, "size": size})
        with progress_bar("verifying", progress):
            report = native.verify(optional_integer("seq_len", seq_len, minimum=1))
        if against_transformers:
            report["transformers"] = compare_with_transformers(self)
        return report


def _reopen(make: Callable[..., TokenStore], arguments: tuple[Any, ...], identity: dict[str, Any]) -> TokenStore:
    """Opens pickled documents again. Raises `MismatchError` if their files have changed since."""
    store = make(*arguments)
    if store._identity != identity:
        raise MismatchError(
            f"{store!r} has changed since it was first opened. Open it again", path=store.path, reason="changed"
        )
    return store
