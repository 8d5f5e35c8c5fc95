"""Reads, tokenizes and packs on the fly."""

import copy
import importlib.util
import json
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from . import _native
from ._arguments import integer, optional_integer, random_seed
from ._dataset import PackedDataset
from ._files import find_data_files
from ._formats import Item
from ._identity import differences, packing_identity
from ._plan import pack_options, quiet_pack
from ._ranks import data_parallel
from ._records import encoding_of, wall_clock_seconds, warn_of_losses
from ._store import TokenStore
from ._tokenizer import Tokenizer
from ._views import permutation
from .errors import InputError, MismatchError, PlanError, TokenLossWarning

FORMAT, VERSION = "tokpack-stream", 2
# Version 1 differs only in having phrases for these keys.
VERSION_1_KEYS = {
    "the files' names, sizes and ETags": "files",
    "the worker": "worker",
    "the number of workers": "workers",
}
PACK_OPTIONS = ("strategy", "overflow", "max_documents", "align", "window")
ROW_OPTIONS = ("format", "separate_documents", "pad_id")
MOST_SKIPPED_KEPT = 1000


class StreamingDataset:
    """An iterable of the rows that `PackedDataset` gives, made as the files are read.

    Ranks, and the workers of a PyTorch `DataLoader`, read disjoint parts that cover everything. Each reads
    `shuffle_buffer` documents at a time, shuffles them and packs them.

    Args:
        inputs: A file, folder or glob, or a list of them.
        tokenizer: As for `tokenize`, and likewise `tokenizer_revision`.
        seq_len: The length of every row.
        num_samples: Every rank yields exactly this many rows, going round again if need be. Without it, each reads
            its part once, and ranks end at different times.
        shuffle_buffer: 0 keeps the files and the documents in order.
        seed: With the epoch, decides the order of the files and of the documents.
        dp_rank: With `dp_world_size`, as for `Loader`.
        **options: The record options of `tokenize`, and the options of `PackedDataset`.
    """

    def __init__(
        self,
        inputs: Any,
        *,
        tokenizer: Any,
        tokenizer_revision: str | None = None,
        seq_len: int,
        num_samples: int | None = None,
        shuffle_buffer: int = 1000,
        seed: int = 0,
        dp_rank: int | None = None,
        dp_world_size: int | None = None,
        **options: Any,
    ) -> None:
        self.paths = find_data_files([inputs] if isinstance(inputs, str | os.PathLike) else inputs)
        self.dp_rank, self.dp_world_size = data_parallel(dp_rank, dp_world_size)
        self.num_samples = optional_integer("num_samples", num_samples, least=1)
        self.epoch = 0
        self.skipped: list[tuple[str, int, str]] = []
        """The file, line and reason of the first thousand bad records that this process has skipped."""
        self._row_options = {name: options.pop(name) for name in ROW_OPTIONS if name in options}
        packing = {"strategy": "best-fit" if self._row_options.get("separate_documents", True) else "concat"}
        packing |= {name: options.pop(name) for name in PACK_OPTIONS if name in options}
        self._tokenizer, self._record_options = Tokenizer.of(tokenizer, tokenizer_revision), options
        self._date = wall_clock_seconds(options.get("date"))
        encoder = self._encoder()
        self._packing = pack_options(seq_len, encoder.has_masks, **packing)  # type: ignore[arg-type]
        if (
            self._packing["overflow"] == "terminate"
            and self._tokenizer.vocabulary(options.get("eos", True))["eos_id"] is None
        ):
            raise ValueError('overflow="terminate" needs an EOS token. Name one with eos')
        PackedDataset(TokenStore.from_tokens([]), seq_len, **self._row_options)
        self._buffer = integer("shuffle_buffer", shuffle_buffer)
        self._seed = random_seed(seed)
        common = os.path.commonpath([os.path.abspath(os.path.dirname(path)) for path in self.paths])
        files = list(zip((os.path.relpath(path, common) for path in self.paths), encoder.versions, strict=True))
        self._guards = {
            "dp_rank": self.dp_rank,
            "dp_world_size": self.dp_world_size,
            # Their names, sizes and ETags.
            "files": _native.fingerprint(json.dumps(files).encode()),
            **json.loads(encoder.recipe),
            **packing_identity(self._packing),
            "seed": self._seed,
            "shuffle_buffer": self._buffer,
        }
        self._state: dict[str, Any] | None = None
        self._resumed_guards: dict[str, Any] | None = None
        self._chosen_epoch: int | None = None
        self._last_worker_epoch: int | None = None
        self._counts: Counter[str] = Counter()
        if importlib.util.find_spec("torch"):
            from torch.utils.data import IterableDataset

            IterableDataset.register(StreamingDataset)

    def _encoder(self) -> _native.Encoder:
        return _native.Encoder(encoding_of(self._tokenizer, **self._record_options), self.paths, self._date)

    def _unchanged_encoder(self) -> _native.Encoder:
        """A template's file is read again in each process and epoch, and must still be the same."""
        encoder = self._encoder()
        recipe = json.loads(encoder.recipe)
        if found := differences({key: self._guards.get(key) for key in recipe}, recipe):
            raise MismatchError(f"since this dataset was made, {'; '.join(found)}. Make it again")
        return encoder

    def __len__(self) -> int:
        if self.num_samples is None:
            raise TypeError("a stream has a length only with num_samples")
        return self.num_samples

    @property
    def counts(self) -> dict[str, Any]:
        """The accounts of what this process has read in this epoch. `tokens_dropped` counts those in no row."""
        dropped = {
            name.removeprefix("dropped."): count for name, count in self._counts.items() if name.startswith("dropped.")
        }
        others = {name: count for name, count in self._counts.items() if not name.startswith("dropped.")}
        return {"records": 0, "documents": 0, "tokens": 0, **others, "dropped": dropped}

    def set_epoch(self, epoch: int) -> None:
        """Chooses another order. Persistent workers, which this cannot reach, count the epochs themselves."""
        self._chosen_epoch = integer("epoch", epoch, most=2**32 - 1)
        if epoch != self.epoch:
            self.epoch, self._state, self._resumed_guards = epoch, None, None

    def state_dict(self) -> dict[str, Any]:
        """Small JSON, for this rank and worker. Only torchdata's `StatefulDataLoader` collects it from workers."""
        head = {"format": FORMAT, "version": VERSION, "date": self._date, "guards": self._all_guards()}
        return copy.deepcopy(head | (self._state or self._first_state()))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next iteration goes on from there. It tokenizes again only the window that was open."""
        if (
            not isinstance(state, Mapping)
            or state.get("format") != FORMAT
            or not {"guards", "date", *self._first_state()} <= set(state)
        ):
            raise MismatchError(
                "this is not the state of a tokpack StreamingDataset. Pass what its state_dict() returned"
            )
        if state["version"] not in (1, VERSION):
            raise MismatchError(f"the state has format version {state['version']}, not {VERSION}. Upgrade tokpack")
        guards = {VERSION_1_KEYS.get(key, key): value for key, value in state["guards"].items()}
        self._check(guards)
        self._state = {name: copy.deepcopy(state[name]) for name in self._first_state()}
        self.epoch, self._date, self._resumed_guards = state["epoch"], state["date"], guards

    def _check(self, saved: Mapping[str, Any]) -> None:
        if found := differences(saved, self._all_guards()):
            cure = (
                "A stream resumes only with the same ranks, workers, files and options; a Loader resumes on any ranks"
            )
            raise MismatchError(f"the state is from another run: {'; '.join(found)}. {cure}")

    def _all_guards(self) -> dict[str, Any]:
        worker, workers = _worker() or (0, 1)
        return self._guards | {"worker": worker, "workers": workers}

    def _first_state(self) -> dict[str, Any]:
        """`position` and `counts` are those at the start of the open window, of which `row` rows have been given."""
        return {"epoch": self.epoch, "rows": 0, "round": 0, "window": 0, "position": None, "row": 0, "counts": {}}

    def __iter__(self) -> Iterator[Item]:
        if self._resumed_guards is not None and self._state is not None:
            # A plain DataLoader would hand one state to all its workers.
            self._check(self._resumed_guards)
        else:
            # torchdata loads a state only after set_epoch has been called.
            self.epoch = self.epoch if self._chosen_epoch is None else self._chosen_epoch
            if _worker() and self._last_worker_epoch is not None:
                self.epoch = max(self.epoch, self._last_worker_epoch + 1)
            self._state = self._first_state()
        self._resumed_guards, self._last_worker_epoch = None, self.epoch if _worker() else None
        return self._rows(self._state)

    def _rows(self, state: dict[str, Any]) -> Iterator[Item]:
        worker, workers = _worker() or (0, 1)
        consumer, consumers = self.dp_rank * workers + worker, self.dp_world_size * workers
        most = None if self.num_samples is None else len(range(worker, self.num_samples, workers))
        encoder, barren_rounds = self._unchanged_encoder(), 0
        self._counts = Counter(state["counts"])
        while most is None or state["rows"] < most:
            barren_rounds += 1
            for dataset in self._windows(encoder, state, consumer, consumers):
                for index in range(state["row"], len(dataset)):
                    state["row"], state["rows"], barren_rounds = index + 1, state["rows"] + 1, 0
                    yield dataset[index]
                    if most is not None and state["rows"] >= most:
                        return self._warn()
            if barren_rounds > consumers + 1 or (consumers == 1 and not state["rows"]):
                raise InputError(
                    f"the input gives no rows: {self.counts}. Check `field`, the length limits and seq_len"
                )
            if most is None:
                return self._warn()
            state.update(round=state["round"] + 1, window=0, position=None, row=0, counts=dict(self._counts))

    def _windows(
        self, encoder: _native.Encoder, state: dict[str, Any], consumer: int, consumers: int
    ) -> Iterator[PackedDataset]:
        packing, seq_len = self._packing, self._packing["seq_len"]
        window = {
            "documents": max(self._buffer, packing["window"] or 0) or 1000,
            "whole_rows": packing["strategy"] == "concat",
            **{name: packing[name] for name in ("seq_len", "align", "overflow")},
        }
        # The parts rotate, so that in tiny data every consumer comes to some record.
        shares = self._shares(state, (consumer + state["round"]) % consumers, consumers)
        cursor = _native.Cursor(encoder, shares, json.dumps(window), json.dumps(state["position"]))
        while True:
            native, accounts, skipped = cursor.next_window()
            counts = json.loads(accounts)
            self._counts.update(
                {f"dropped.{reason}": count for reason, count in counts.pop("dropped").items()} | counts
            )
            self.skipped += skipped[: MOST_SKIPPED_KEPT - len(self.skipped)]
            if not len(native):
                return
            name = json.dumps([self._seed, state["epoch"], state["round"], consumer, state["window"]])
            seed = int(_native.fingerprint(name.encode())[:16], 16) if self._buffer else None
            store = TokenStore(native, None)
            options: dict[str, Any] = packing | {"overflow": "split", "seed": seed}
            try:
                plan = quiet_pack(store, **options)
            except PlanError:
                # Nothing in this window has a target.
                self._counts["tokens_dropped"] += store.counts["tokens"]
            else:
                self._counts += {"tokens_dropped": plan.stats.tokens_dropped}
                yield PackedDataset(store, seq_len, plan=plan, **self._row_options)
            state.update(
                window=state["window"] + 1, position=json.loads(cursor.position()), row=0, counts=dict(self._counts)
            )

    def _shares(self, state: dict[str, Any], consumer: int, consumers: int) -> list[tuple[str, int, int]]:
        """Files are dealt out whole as far as they go round, and each of the rest is shared by all."""
        order = (
            permutation(len(self.paths), self._seed, state["epoch"], state["round"])
            if self._buffer
            else range(len(self.paths))
        )
        dealt = len(self.paths) // consumers * consumers
        whole = [(self.paths[file], 0, 1) for file in order[consumer:dealt:consumers]]
        return whole + [
            (self.paths[file], (consumer + at) % consumers, consumers) for at, file in enumerate(order[dealt:])
        ]

    def _warn(self) -> None:
        warn_of_losses(self.counts, stacklevel=4)
        if lost := self._counts["tokens_dropped"]:
            warnings.warn(
                f"{lost:,} of {self._counts['tokens']:,} tokens are in no row: {self.counts}",
                TokenLossWarning,
                stacklevel=3,
            )


def _worker() -> tuple[int, int] | None:
    """This process's number among a DataLoader's workers, and how many they are."""
    data = sys.modules.get("torch.utils.data")
    info = data and data.get_worker_info()
    return (info.id, info.num_workers) if info else None
