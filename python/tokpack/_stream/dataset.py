"""Reads, tokenizes and packs on the fly."""

import functools
import importlib.util
import json
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

from .. import _native
from .._pack.dataset import PackedDataset
from .._pack.formats import Item
from .._pack.identity import arguments_to_resume, differences, packing_identity, shared_within_records
from .._pack.overflow import BY_TURNS, CHOICES, FOR_CHATS, SPLITTING
from .._pack.packing import check_pad_id, check_rows_of_groups, checked_settings, packing_for_rows, quiet_pack
from .._state.envelope import STREAM
from .._state.stateful import Stateful
from .._store.pairs import REJECTED_ANSWERS
from .._store.store import TokenStore
from .._tokenize.files import find_data_files
from .._tokenize.losses import Notice, notices
from .._tokenize.records import encoding_of, tokenizer_for, wall_clock_seconds
from .._util.arguments import integer, optional_integer, random_seed
from .._util.arrays import permutation
from .._util.definitions import resolve_options, select_options
from .._util.frameworks import (
    Rows,
    WorkerMark,
    guard_trainer,
    refuse_second_split,
    torch_worker,
    warn_if_accelerate_repeats_rows,
)
from .._util.keywords import checked_kwargs
from .._util.notices import warn
from .._util.ranks import data_parallel, require_lone_process
from .._util.restarting import RestartingGenerator
from .._util.text import counted
from ..errors import ArgumentError, InputError, MismatchError, PlanError, TokenLossWarning
from ..options import RecordOptions, RowOptions, StreamOptions, StrPath
from ..results import Counts, StreamState
from .progress import Progress, flat_counts, nested_counts
from .shares import Share, even_shares, lanes_of, shares_by_files

if TYPE_CHECKING:
    from typing_extensions import Unpack

MAX_SKIPPED_KEPT = 1000
# The documents that are packed at a time, where neither `shuffle_buffer` nor `window` says.
WINDOW_DOCUMENTS = 1000
RULES_KEYS = ("chat_rules", "text_rules")
UNDER_ACCELERATE = (
    "Make the stream with dp_rank=0, dp_world_size=1 and set dispatch_batches=False, which Trainer takes as "
    "accelerator_config={'dispatch_batches': False}. Or keep the ranks, and do not pass its DataLoader to prepare()"
)


class StreamingDataset:
    """An iterable of the rows that `PackedDataset` gives, made as the files are read.

    Ranks, and the workers of a PyTorch `DataLoader`, read even, disjoint parts that cover everything. Each takes
    `shuffle_buffer` documents at a time from several files or ranges, shuffles them and packs them.

    >>> _ = open("notes.jsonl", "w").write('{"text": "Hello world"}\\n{"text": "Bye"}\\n')
    >>> stream = tokpack.StreamingDataset("notes.jsonl", tokenizer="openai-community/gpt2", seq_len=6)
    >>> [row["position_ids"].tolist() for row in stream]
    [[0, 1, 2, 0, 1, 2]]
    """

    @checked_kwargs(StreamOptions)
    def __init__(
        self,
        inputs: StrPath | Iterable[StrPath],
        *,
        tokenizer: object = None,
        tokenizer_revision: str | None = None,
        seq_len: int,
        num_samples: int | None = None,
        shuffle_buffer: int = 1000,
        seed: int = 0,
        dp_rank: int | None = None,
        dp_world_size: int | None = None,
        **options: "Unpack[StreamOptions]",
    ) -> None:
        """Finds the files and checks the options. Records are read once it is iterated.

        Args:
            inputs: A file, folder, glob or URL, or a list of them.
            tokenizer: As for `tokenize`, and likewise `tokenizer_revision`.
            seq_len: The length of every row.
            num_samples: Every rank yields exactly this many rows, going round again if need be. Several ranks need it.
                Without it, the files are read once.
            shuffle_buffer: 0 reads the files and the documents in order. `best-fit` still reorders each thousand
                documents as it packs them; `strategy="next-fit"` and `"concat"` keep their order.
            seed: With the epoch, decides the order of the files and of the documents.
            dp_rank: With `dp_world_size`, as for `Loader`.

        Raises:
            InputError: An input is missing, or its first records need an option.
            ValueError: The records are chats or pairs, and `overflow` is left out.
            TokenizerError: The tokenizer or its chat template cannot be loaded, or does not suit the records.
        """
        self.paths = find_data_files(inputs, sample_by=options.get("sample_by"))
        self.dp_rank, self.dp_world_size = data_parallel(dp_rank, dp_world_size)
        self._has_ranks = dp_rank is not None
        self.num_samples = optional_integer("num_samples", num_samples, minimum=1)
        self.epoch = 0
        self.skipped: list[tuple[str, int, str]] = []
        """The file, line and reason of the first thousand bad records that this process has skipped."""
        self._buffer = integer("shuffle_buffer", shuffle_buffer)
        self._seed = random_seed(seed)
        self._row_options = resolve_options(RowOptions, options)
        self._record_options = select_options(RecordOptions, options)
        self._tokenizer = tokenizer_for(tokenizer, tokenizer_revision, options)
        self._date = wall_clock_seconds(options.get("date"))

        encoder = self._encoder({})
        if encoder.preference_shape == "unpaired":
            raise ArgumentError("a stream's rows have no labels. For unpaired data, use a store or a JsonlDataset")
        has_pairs = encoder.preference_shape == "preference"
        self._bad_answers = REJECTED_ANSWERS if has_pairs else None
        check_rows_of_groups(has_pairs, options.get("share_prefix", False), self._row_options)
        check_pad_id(self._row_options["pad_id"], self._tokenizer.native.vocab_size if self._tokenizer else None)
        self._packing = _stream_settings(seq_len, encoder.has_masks, options, self._bos_id)
        encoder.check_packing(self._packing)
        self._recipe: dict[str, Any] = encoder.recipe
        self._guards = {
            "dp_rank": self.dp_rank,
            "dp_world_size": self.dp_world_size,
            "files": _fingerprint_of_files(self.paths, encoder),
            **self._recipe,
            **packing_identity(self._packing),
            "seed": self._seed,
            "shuffle_buffer": self._buffer,
        }

        self._progress: Progress | None = None
        # Those of a state that has been loaded, and not yet iterated from.
        self._resumed_guards: dict[str, Any] | None = None
        self._chosen_epoch: int | None = None
        self._last_worker_epoch: int | None = None
        self._counts: Counter[str] = Counter()
        # The first warning of each kind in this epoch.
        self._reported: dict[tuple[str, ...], str] = {}
        self._is_read_by_workers = WorkerMark()
        if importlib.util.find_spec("torch"):
            from torch.utils.data import IterableDataset

            IterableDataset.register(StreamingDataset)

    def _describe_rows(self) -> Rows:
        has_boundaries = self._row_options["separate_documents"] and self._packing["max_documents"] != 1
        return Rows(self._row_options["format"], self._packing["seq_len"], has_boundaries, self._bad_answers)

    def __len__(self) -> int:
        guard_trainer(self, self._describe_rows)
        if self.num_samples is None:
            raise TypeError("a stream has a length only with num_samples")
        return self.num_samples

    def __repr__(self) -> str:
        rows = "rows" if self.num_samples is None else counted(self.num_samples, "row")
        files = repr(str(self.paths[0])) if len(self.paths) == 1 else counted(len(self.paths), "file")
        rank = f", rank {self.dp_rank} of {self.dp_world_size}" if self.dp_world_size > 1 else ""
        return f"<StreamingDataset {rows} of {self._packing['seq_len']:,} from {files}, epoch {self.epoch:,}{rank}>"

    @property
    def counts(self) -> Counts:
        """The accounts of what this process has read in this epoch. `tokens_dropped` counts any in no row."""
        return nested_counts(self._counts)

    def set_epoch(self, epoch: int) -> None:
        """Chooses another order. Persistent workers, which this cannot reach, count the epochs themselves."""
        # Accelerate calls this on every rank, and in no worker.
        refuse_second_split(self.dp_world_size, UNDER_ACCELERATE)
        self._chosen_epoch = integer("epoch", epoch, maximum=2**32 - 1)
        if epoch != self.epoch:
            self.epoch = epoch
            self._progress = None
            self._resumed_guards = None

    def state_dict(self) -> StreamState:
        """Returns where this rank and worker stand, as small JSON.

        Raises `ValueError` if a `DataLoader`'s workers read the stream. Only torchdata's `StatefulDataLoader` collects
        their states.
        """
        if self._is_read_by_workers and not torch_worker():
            raise ArgumentError(
                "this stream is read by a DataLoader's workers, so its state is in those processes. "
                "Pass num_workers=0, or save the state of torchdata's StatefulDataLoader"
            )
        progress = self._progress or Progress(self.epoch)
        return cast(StreamState, STREAM.encode(**vars(progress), date=self._date, guards=self._reader_guards()))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration go on from there. It tokenizes again only the window that was open.

        Raises `MismatchError` if the state is from other ranks, workers, files or options.
        """
        fields = STREAM.decode(state)
        date = fields.pop("date")
        guards = fields.pop("guards")
        progress = Progress(**fields)
        # The records are tokenized as they were then, where an option that was left out has since got a new default.
        recipe = self._encoder(guards).recipe
        own_guards = {key: value for key, value in self._guards.items() if key not in self._recipe} | recipe
        if shared_within_records(guards, own_guards):
            del own_guards["across_records"]
        rules = {key: recipe[key] for key in RULES_KEYS if key in recipe}
        _check_guards(guards | rules, self._reader_guards(own_guards))
        if any(guards.get(key) != value for key, value in rules.items()):
            warn(
                "the rules for tokenizing have changed since this state was saved. The stream goes on from the saved "
                "row, and exactly as it would have unless a record of its open window now gives other tokens"
            )
        self._recipe = recipe
        self._guards = own_guards
        self._packing["across_records"] = "across_records" in own_guards
        self.epoch = progress.epoch
        self._progress = progress
        self._date = date
        self._resumed_guards = guards | rules

    def _bos_id(self) -> int | None:
        if self._tokenizer is None:
            return None
        prefix = self._tokenizer.chosen_prefix(self._record_options.get("bos"))
        return prefix[0] if prefix else self._tokenizer.bos_id

    def stateful(self) -> Stateful:
        """Returns the object to give to `torch.distributed.checkpoint`, which keeps each rank's state whole.

        Saving it raises `ValueError` if a `DataLoader`'s workers read the stream, since they have the state.
        """
        return Stateful(self.state_dict, self.load_state_dict, key=f"rank_{self.dp_rank}")

    def __iter__(self) -> Iterator[Item]:
        """Yields this reader's rows: from a state that has just been loaded, or else from the start of an epoch.

        Raises `InputError` if a file is damaged, a record is bad, or the input gives no rows, and `ValueError` if
        there are several ranks and no `num_samples`.
        """
        refuse_second_split(self.dp_world_size, UNDER_ACCELERATE)
        if not self._has_ranks:
            require_lone_process()
        guard_trainer(self, self._describe_rows)
        self._is_read_by_workers.note_reader()
        if self._resumed_guards is not None and self._progress is not None:
            # A plain DataLoader would hand one state to all its workers.
            _check_guards(self._resumed_guards, self._reader_guards())
            if not self._progress.deals_files:
                self._require_an_end_for_all_ranks()
        else:
            self._require_an_end_for_all_ranks()
            self.epoch = self._next_epoch()
            self._progress = Progress(self.epoch)
            self._reported = {}
        self._resumed_guards = None
        self._last_worker_epoch = self.epoch if torch_worker() else None
        return RestartingGenerator(functools.partial(self._rows, self._progress))

    def _require_an_end_for_all_ranks(self) -> None:
        if self.dp_world_size > 1 and self.num_samples is None:
            raise ArgumentError(
                f"a stream on {self.dp_world_size} ranks needs num_samples, the rows that each rank gives. Without it "
                "they would end at different steps, and wait for each other for ever. For one epoch, pass all tokens "
                f"divided by {self.dp_world_size * self._packing['seq_len']:,}. "
                "To train on every token exactly once, tokenize the files and use a Loader"
            )

    def _next_epoch(self) -> int:
        # torchdata loads a state only after `set_epoch` has been called, and that state has its own epoch.
        epoch = self.epoch if self._chosen_epoch is None else self._chosen_epoch
        # A persistent worker never sees `set_epoch`, so it counts on from its last epoch.
        if torch_worker() and self._last_worker_epoch is not None:
            return max(epoch, self._last_worker_epoch + 1)
        return epoch

    def _rows(self, progress: Progress) -> Generator[Item, None, None]:
        """Yields rows, and keeps `progress` just past the last one that it has handed over."""
        worker, workers = torch_worker() or (0, 1)
        reader = self.dp_rank * workers + worker
        readers = self.dp_world_size * workers
        # A DataLoader takes a row from each worker in turn.
        quota = None if self.num_samples is None else len(range(worker, self.num_samples, workers))
        encoder = self._unchanged_encoder()
        self._counts = Counter(progress.counts)

        rounds_without_a_row = 0
        while quota is None or progress.step < quota:
            rounds_without_a_row += 1
            for window in self._windows(encoder, progress, reader, readers):
                for index in range(progress.row, len(window)):
                    rounds_without_a_row = 0
                    progress.row = index + 1
                    progress.step += 1
                    yield window[index]
                    if quota is not None and progress.step >= quota:
                        self._warn_at_the_end(progress.step)
                        return

            # The parts rotate, so by now this reader has seen all of the input.
            if rounds_without_a_row > readers + 1 or (readers == 1 and not progress.step):
                raise InputError(
                    f"the input gives no rows: {self.counts}. Check `field`, the length limits and seq_len",
                    reason="no_documents",
                )
            if quota is None:
                self._warn_at_the_end(progress.step)
                return
            progress.round += 1
            self._open_window(progress, number=0, position=None)

    def _windows(
        self, encoder: _native.Encoder, progress: Progress, reader: int, readers: int
    ) -> Iterator[PackedDataset]:
        """Yields the packed windows of one round through this reader's part, from the one that is open."""
        cursor = self._cursor(encoder, progress, reader, readers)
        while True:
            documents, accounts, skipped = cursor.next_window()
            self._counts.update(flat_counts(accounts))
            self.skipped += skipped[: MAX_SKIPPED_KEPT - len(self.skipped)]
            if not len(documents):
                return
            window = self._packed(TokenStore(documents, None), self._window_seed(progress, reader))
            self._warn_of_first_losses()
            if window is not None:
                yield window
            self._open_window(progress, progress.window + 1, cursor.position())

    def _cursor(self, encoder: _native.Encoder, progress: Progress, reader: int, readers: int) -> _native.Cursor:
        window = {
            "documents": max(self._buffer, self._packing["window"] or 0) or WINDOW_DOCUMENTS,
            "whole_rows": self._packing["strategy"] == "concat",
            **{name: self._packing[name] for name in ("seq_len", "align", "overflow", "share_prefix")},
        }
        return _native.Cursor(encoder, self._lanes(encoder, progress, reader, readers), window, progress.position)

    def _lanes(self, encoder: _native.Encoder, progress: Progress, reader: int, readers: int) -> list[list[Share]]:
        # The parts rotate, so that in tiny data every reader comes to some record.
        part = (reader + progress.round) % readers
        order: Iterable[int] = range(len(self.paths))
        if self._buffer:
            order = permutation(len(self.paths), self._seed, progress.epoch, progress.round * progress.deals_files)
        paths = [self.paths[file] for file in order]
        if progress.deals_files:
            return [shares_by_files(paths, part, readers)]
        sizes = [size for size, _ in encoder.versions]
        own = even_shares(paths, [sizes[file] for file in order], part, readers)
        if not self._buffer:
            return [own]
        return lanes_of(own, self._seed, progress.epoch, progress.round, may_end_early=self.num_samples is not None)

    def _window_seed(self, progress: Progress, reader: int) -> int | None:
        if not self._buffer:
            return None
        name = json.dumps([self._seed, progress.epoch, progress.round, reader, progress.window])
        return int(_native.fingerprint(name.encode())[:16], 16)

    def _packed(self, store: TokenStore, seed: int | None) -> PackedDataset | None:
        """Packs one window, and counts its losses. Returns None if nothing in it has a target."""
        seq_len = self._packing["seq_len"]
        # The cursor has already dealt with the documents that are too long, unless they are pairs or go by turns.
        is_cut_here = store.has_pairs or self._packing["overflow"] in BY_TURNS
        overflow = self._packing["overflow"] if is_cut_here or store.groups is not None else "split"
        options = self._packing | {"overflow": overflow, "seed": seed}
        try:
            plan = quiet_pack(store, seq_len, options, {"across_records": self._packing["across_records"]})
        except PlanError:
            self._counts += {
                "tokens_dropped": store.counts["tokens"],
                "documents_dropped": store.has_pairs * len(store),
            }
            return None
        of_the_cut = ("documents_dropped", "documents_truncated") if is_cut_here else ()
        self._counts += {name: plan.stats[name] for name in ("tokens_dropped", "tokens_saved", *of_the_cut)}
        return PackedDataset(store, seq_len, plan=plan, **self._row_options)

    def _open_window(self, progress: Progress, number: int, position: dict[str, Any] | None) -> None:
        progress.window = number
        progress.position = position
        progress.row = 0
        progress.counts = dict(self._counts)

    def _encoder(self, resumed: Mapping[str, Any]) -> _native.Encoder:
        """Returns an encoder that has the defaults of the recipe `resumed`."""
        encoding = encoding_of(self._tokenizer, self._record_options)
        return _native.Encoder(encoding, self.paths, self._date, resumed)

    def _unchanged_encoder(self) -> _native.Encoder:
        """Returns a new encoder. A template's file is read again for it, and must still be the same."""
        encoder = self._encoder(self._recipe)
        if found := differences(self._recipe, encoder.recipe):
            raise MismatchError(f"since this dataset was made, {'; '.join(found)}. Make it again", reason="changed")
        return encoder

    def _reader_guards(self, guards: dict[str, Any] | None = None) -> dict[str, Any]:
        worker, workers = torch_worker() or (0, 1)
        return (guards or self._guards) | {"worker": worker, "workers": workers}

    def _notices(self) -> Iterator[Notice]:
        yield from notices(self.counts)
        if lost := self._counts["tokens_dropped"]:
            message = f"{lost:,} of {self._counts['tokens']:,} tokens are in no row: {self.counts}"
            yield Notice(("tokens_dropped",), message, TokenLossWarning)

    def _warn_of_first_losses(self) -> None:
        """Warns of each kind of loss as soon as it shows, since most streams are stopped before their end."""
        for names, message, category in self._notices():
            if names not in self._reported:
                self._reported[names] = message
                warn(message, category)

    def _warn_at_the_end(self, row_count: int) -> None:
        warn_if_accelerate_repeats_rows(row_count, is_stream=True)
        for names, message, category in self._notices():
            if self._reported.get(names) != message:
                warn(message, category)


def _check_guards(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Raises `MismatchError` unless a state's guards are those of this reader."""
    if found := differences(saved, now):
        found += arguments_to_resume(saved, now)
        raise MismatchError(
            f"the state is from another run: {'; '.join(found)}. "
            "A stream resumes only with the same ranks, workers, files and options; a Loader resumes on any ranks. "
            "Each rank must save its own state: with torch.distributed.checkpoint, that is stream.stateful()",
            reason="other_options" if saved.get("files") == now["files"] else "other_data",
        )


def _stream_settings(
    seq_len: int, has_masks: bool, options: Mapping[str, Any], bos_id: Callable[[], int | None]
) -> dict[str, Any]:
    """Returns the options of `pack`. A stream cannot know beforehand whether all of its chats will fit."""
    settings = checked_settings(seq_len, packing_for_rows(options, has_masks), bos_id)
    if settings["overflow"] != "auto":
        return settings
    if has_masks:
        raise ArgumentError(
            "a stream cannot know whether every chat fits in a row, so it needs `overflow` for one that does not: "
            f'{CHOICES}{FOR_CHATS}{SPLITTING}; "error" stops the stream there'
        )
    return settings | {"overflow": "split"}


def _fingerprint_of_files(paths: list[str], encoder: _native.Encoder) -> str:
    """Returns a hash of the files' sizes and ETags, and of their names below the folder that they share."""
    common = os.path.commonpath([os.path.abspath(os.path.dirname(path)) for path in paths])
    names = [os.path.relpath(path, common) for path in paths]
    return _native.fingerprint(json.dumps(list(zip(names, encoder.versions, strict=True))).encode())
