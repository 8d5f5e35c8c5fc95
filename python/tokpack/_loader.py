"""Feeds a trainer: order, blend, ranks and resume."""

import functools
import itertools
import logging
import os
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from . import _native
from ._arguments import MOST_LENGTH, choice, integer, optional_integer, random_seed, require
from ._batch import FLAT_FORMATS, Batch, Rows, Style
from ._dataset import PackedDataset
from ._joining import joined
from ._ranks import data_parallel
from ._schedule import UNNAMED, Schedule, whole_weights


class Loader:
    """Gives one rank its batches. A batch depends only on the data, the seed and its position in the run.

    Args:
        data: A `PackedDataset`, or a dict of named ones.
        global_batch_size: The rows of one step, on all ranks together.
        weights: Each source's share of the rows. By default, its share of the data.
        dp_rank: With `dp_world_size`, this rank's slice of each step. Both are required where several processes run.
        seed: Decides the order of the rows in each epoch.
        shuffle: False keeps each source in its own order.
        epochs: An epoch has as many rows as the sources together, and they run on without a break. None never ends.
        drop_last: False keeps the run's last, short step, and fills it with rows that have nothing to train.
        padding_free: Join the rows into one of `[1, tokens]`, without their padding.
        return_tensors: `"np"` or `"pt"`.
        prefetch: How many batches threads build ahead.
    """

    def __init__(
        self,
        data: PackedDataset | Mapping[str, PackedDataset],
        *,
        global_batch_size: int,
        weights: Mapping[str, float] | None = None,
        dp_rank: int | None = None,
        dp_world_size: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        epochs: int | None = 1,
        drop_last: bool = True,
        padding_free: bool = False,
        return_tensors: str = "np",
        prefetch: int = 2,
    ) -> None:
        self.datasets = _sources(data)
        self.dp_rank, self.dp_world_size = data_parallel(dp_rank, dp_world_size)
        self.global_batch_size = integer("global_batch_size", global_batch_size, least=1)
        first = next(iter(self.datasets.values()))
        self._shape = 3, _slice_size(self.global_batch_size, self.dp_world_size), first.seq_len
        if self._shape[1] * first.seq_len > MOST_LENGTH:
            raise ValueError("one rank's batch must have fewer than 2^31 tokens. Lower global_batch_size")
        if padding_free and first.format not in FLAT_FORMATS:
            raise ValueError(f"the format {first.format!r} has rows of one length, so it cannot be padding_free")
        if choice("return_tensors", return_tensors, ("np", "pt")) == "pt":
            require("torch", "torch")
        self._style = Style(first.format, bool(padding_free), return_tensors)
        self._prefetch = integer("prefetch", prefetch)
        self._drop_last = bool(drop_last)

        sizes = {name: len(dataset) for name, dataset in self.datasets.items()}
        if weights is not None and (not isinstance(weights, Mapping) or set(weights) != set(sizes)):
            raise ValueError(f"weights must be a dict with a weight for each of the named datasets, not {weights!r}")
        shares = whole_weights(sizes if weights is None else {name: weights[name] for name in sizes})
        self._schedule = Schedule(self.datasets, shares, self.global_batch_size, random_seed(seed) if shuffle else None)
        passes = optional_integer("epochs", epochs, least=1)
        self._end = None if passes is None else passes * sum(sizes.values())
        if self._end is not None and self._drop_last and self._end < self.global_batch_size:
            raise ValueError(
                f"the run has {self._end} rows, too few for one batch. Lower global_batch_size, or pass drop_last=False"
            )
        self.repeats = {
            name: shares[name] * sum(sizes.values()) / (sum(shares.values()) * size) for name, size in sizes.items()
        }
        """How many times an epoch goes through each source."""
        if self.dp_rank == 0 and (
            repeated := [f"{name!r} {times:.2f} times" for name, times in self.repeats.items() if times > 1.005]
        ):
            logging.getLogger("tokpack").warning("each epoch of the blend goes through %s", ", ".join(repeated))
        self._generation = 0

    @property
    def step(self) -> int:
        """The number of the next batch, which is how many have been consumed."""
        return self._schedule.step

    def __len__(self) -> int:
        """The steps of the whole run, those already taken included. It is the same on every rank."""
        if self._end is None:
            raise TypeError("a loader with epochs=None has no length")
        steps, rest = divmod(max(self._end - self._schedule.row, 0), self.global_batch_size)
        return self.step + steps + (rest > 0 and not self._drop_last)

    def __iter__(self) -> Iterator[Batch]:
        """Goes on from the first batch that has not been consumed."""
        if self._end is not None and self.step == len(self):
            warnings.warn(
                "this loader has run its epochs and has no batch left. Raise `epochs`, or call seek(0)", stacklevel=2
            )
        self._generation += 1
        return self._batches(self._generation)

    def _batches(self, generation: int) -> Iterator[Batch]:
        schedule, size = self._schedule, self.global_batch_size
        blend, names, blend_start = schedule.blend_at(schedule.row)
        batches = _native.Batches(blend, [self.datasets[name]._native for name in names])
        own = self._shape[1]
        prefetcher, skipped = _native.Prefetcher(batches, own), self.dp_rank * own
        end = 2**63 if self._end is None else self._end
        firsts = iter(range(schedule.row, end - (size - 1 if self._drop_last else 0), size))
        ahead: deque[tuple[int, int]] = deque()
        process = os.getpid()
        while os.getpid() == process:
            if generation != self._generation:
                raise RuntimeError("the loader was moved, or iterated anew, while this iterator was in use")
            for row in itertools.islice(firsts, self._prefetch + 1 - len(ahead)):
                first, count = row - blend_start, min(size, end - row)
                prefetcher.ask(first + skipped, min(own, max(count - skipped, 0)))
                ahead.append((first, count))
            if not ahead:
                return
            (first, count), (flat, bounds, ends) = ahead.popleft(), prefetcher.take()
            rows, targets = (
                Rows(flat.reshape(self._shape), bounds, ends),
                functools.partial(batches.targets, first, count),
            )
            batch = Batch._of(rows, self._style, schedule.step, targets)
            schedule.step, schedule.row = batch.step + 1, schedule.row + count
            yield batch
        # The threads did not survive a fork.
        yield from self._batches(generation)

    def state_dict(self) -> dict[str, Any]:
        """Small JSON, the same on every rank. It counts the batches consumed, not those built ahead."""
        return self._schedule.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues that run, under any world size, batch size, weights, epochs and added sources.

        A state from other data, packing or order raises `MismatchError`.
        """
        self._schedule = self._schedule.restored(state)
        self._generation += 1

    def seek(self, step: int) -> None:
        """Makes `step` the next batch, at once."""
        step = integer("step", step, most=2**48 if self._end is None else len(self))
        if step != self.step:
            self._schedule.seek(step, min(self._schedule.rows_of(step)[0], self._end or 2**63))
        self._generation += 1

    def trace(self, step: int, dp_rank: int | None = None, dp_world_size: int | None = None) -> list[dict[str, Any]]:
        """The pieces in a rank's batch of any step, past or to come. The ranks default to this loader's.

        Each has its `row` in the batch, its `source` and `pack`, its `document`, `start` and `end`, and its `origin`.
        """
        rank, world = data_parallel(self.dp_rank if dp_rank is None else dp_rank, dp_world_size or self.dp_world_size)
        if integer("step", step) >= (2**63 if self._end is None else len(self)):
            raise IndexError(f"there is no step {step} among {len(self)}")
        first, size = self._schedule.rows_of(step)
        blend, names, blend_start = self._schedule.blend_at(first)
        # A short last step ends where the next begins, or else with the run.
        end = self._schedule.rows_of(step + 1)[0]
        end = min(end, self._schedule.row if step < self.step else self._end or end)
        own = _slice_size(size, world)
        first += rank * own
        pieces = []
        for row, (source, pack) in enumerate(blend.rows(first - blend_start, max(min(own, end - first), 0))):
            dataset = self.datasets[names[source]]
            for document, start, stop in dataset.plan[pack]:
                place = {"row": row, "source": names[source] or None, "pack": pack, "document": document}
                pieces.append({**place, "start": start, "end": stop, "origin": dataset.documents.origin(document)})
        return pieces


def _slice_size(batch_size: int, world_size: int) -> int:
    if batch_size % world_size:
        raise ValueError(f"dp_world_size {world_size} must divide global_batch_size {batch_size}")
    return batch_size // world_size


def _sources(data: PackedDataset | Mapping[str, PackedDataset]) -> dict[str, PackedDataset]:
    datasets = dict(data) if isinstance(data, Mapping) else {UNNAMED: data}
    if not datasets or not all(
        isinstance(name, str) and isinstance(each, PackedDataset) for name, each in datasets.items()
    ):
        raise TypeError("data must be a PackedDataset, or a dict of them by name")
    if len(forms := {(dataset.seq_len, dataset.format) for dataset in datasets.values()}) > 1:
        raise ValueError(f"the datasets of a blend must have one seq_len and format, not {sorted(forms)}")
    # Refuses stores of different tokenizers.
    joined([dataset.documents.select([]) for dataset in datasets.values()], list(datasets))
    if empty := [name for name, dataset in datasets.items() if not len(dataset)]:
        raise ValueError(f"the dataset {empty[0]!r} has no rows")
    return dict(sorted(datasets.items()))
