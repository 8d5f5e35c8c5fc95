"""Feeds a trainer: order, blend, ranks and resume."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from .._pack.batch_rows import BatchStyle
from .._pack.dataset import PackedDataset
from .._pack.formats import FLAT_FORMATS
from .._run.run import Run
from .._state.stateful import Stateful
from .._util.arguments import boolean, choice, integer, optional_integer, random_seed, require
from .._util.keywords import checked_kwargs
from .._util.notices import log
from .._util.ranks import data_parallel
from .._util.text import counted, listed
from ..errors import ArgumentError, ArgumentIndexError, ArgumentTypeError
from ..options import MAX_BALANCE, Auto, ReturnTensors, TreeMask
from ..results import LoaderState, TracedPiece
from .batch import Batch
from .blend_order import BlendOrder, named_datasets
from .exclusions import checked_documents
from .feed import Feed
from .in_order import RowsInOrder
from .order import Order
from .run_order import RunOrder
from .timeline import MAX_STEP, Timeline
from .tracing import traced_pieces

MAX_SKIP = 2**30


class Loader:
    """Gives one rank its batches. A batch depends only on the data, the seed and its position in the run.

    >>> store = tokpack.TokenStore.from_tokens([[5, 6, 7, 8]] * 8)
    >>> loader = tokpack.Loader(tokpack.PackedDataset(store, 4), global_batch_size=4, dp_rank=0, dp_world_size=2)
    >>> [(batch.step, batch["input_ids"].shape, batch.global_targets) for batch in loader]
    [(0, (2, 4), 12), (1, (2, 4), 12)]

    Args:
        data: A `PackedDataset`, a dict of named ones, or a `Run`. A run has its own batch sizes, weights, seed and end.
        global_batch_size: The rows of one step, on all ranks together.
        weights: Each source's share of the rows. By default, its share of the data.
        dp_rank: With `dp_world_size`, this rank's part of each step. Both are required where several processes run.
        seed: Decides the order of the rows in each epoch. By default it is a loaded state's, or the trainer's, or 0.
        shuffle: False keeps each source in its own order.
        epochs: An epoch has as many rows as the sources together, and they run on without a break. None never ends.
            By default there are as many as `hf.Trainer` or Lightning is set to, and otherwise one.
        drop_last: True leaves out the run's last step if it is short. By default, rows with nothing to train fill it.
        balance: 1 deals each step's rows so that the ranks have like work, and 0 gives each rank a slice. With more,
            the rows of that many steps are regrouped into steps of like cost. By default it is a loaded state's, or 1.
        padding_free: Join the rows into one of `[1, tokens]`, without their padding.
        seq_idx: Add `seq_idx`, from which models with convolutions or recurrent layers take the boundaries.
            By default, batches in the `hf` format have it if a row may hold several documents.
        mask: Under `share_prefix`: `"dense"` for additive floats, which are built only if a model that is not
            prepared reads them, or `"flex"` for a `BlockMask`.
        return_tensors: `"np"` for NumPy's arrays, or `"pt"` for PyTorch's tensors.
        prefetch: How many batches threads build ahead. From a bucket, any but 0 reads about a million tokens ahead.

    Raises:
        ValueError: The ranks do not divide the batch, the datasets differ in their form, or there are too few rows.
        MismatchError: The datasets differ in their tokenizer.
    """

    @checked_kwargs()
    def __init__(
        self,
        data: PackedDataset | Mapping[str, PackedDataset] | Run,
        *,
        global_batch_size: int | None = None,
        weights: Mapping[str, float] | None = None,
        dp_rank: int | None = None,
        dp_world_size: int | None = None,
        seed: int | Auto = "auto",
        shuffle: bool = True,
        epochs: int | Auto | None = "auto",
        drop_last: bool = False,
        balance: int | Auto = "auto",
        padding_free: bool = False,
        seq_idx: bool | None = None,
        mask: TreeMask = "dense",
        return_tensors: ReturnTensors = "np",
        prefetch: int = 2,
    ) -> None:
        datasets = {} if isinstance(data, Run) else named_datasets(data)
        self.dp_rank, self.dp_world_size = data_parallel(dp_rank, dp_world_size)
        self._has_ranks = dp_rank is not None
        self._prefetch = integer("prefetch", prefetch)
        self._is_for_evaluation = False
        own_balance = None if balance == "auto" else integer("balance", balance, maximum=MAX_BALANCE)

        order: Order
        if isinstance(data, Run):
            is_given = {
                "global_batch_size": global_batch_size is not None,
                "weights": weights is not None,
                "seed": seed not in (0, "auto"),
                "shuffle": not shuffle,
                "epochs": epochs not in (1, "auto"),
                "drop_last": drop_last,
            }
            if unused := ", ".join(name for name in is_given if is_given[name]):
                raise ArgumentError(f"a Run and its stages decide {unused}, so a Loader of one takes none")
            order = RunOrder(data, self._prefetch, own_balance)
        elif global_batch_size is None:
            raise ArgumentTypeError("a Loader of datasets needs global_batch_size")
        else:
            seed = seed if seed == "auto" else random_seed(seed)
            order = BlendOrder(
                datasets,
                weights,
                integer("global_batch_size", global_batch_size, minimum=1),
                seed if boolean("shuffle", shuffle) else None,
                epochs if epochs == "auto" else optional_integer("epochs", epochs, minimum=1),
                boolean("drop_last", drop_last),
            )
            repeated = [f"{name!r} {times:.2f} times" for name, times in order.repeats.items() if times > 1.005]
            if repeated and self.dp_rank == 0:
                log("each epoch of the blend goes through " + ", ".join(repeated))
        self._timeline = Timeline(order, own_balance, skips={})
        self._style = _batch_style(order, padding_free, seq_idx, mask, return_tensors)
        # It checks that the ranks suit the batch, which should not wait for the first one.
        Feed(self)

    @classmethod
    @checked_kwargs()
    def for_evaluation(
        cls,
        data: PackedDataset | Mapping[str, PackedDataset],
        *,
        global_batch_size: int,
        dp_rank: int | None = None,
        dp_world_size: int | None = None,
        padding_free: bool = False,
        seq_idx: bool | None = None,
        mask: TreeMask = "dense",
        return_tensors: ReturnTensors = "np",
        prefetch: int = 2,
    ) -> "Loader":
        """Returns a loader that gives every row once, in order, and starts again each time it is iterated.

        All ranks get the same number of batches, so the last is filled with rows that have nothing to train.
        The arguments and errors are those of `Loader`.
        """
        if isinstance(data, Run):
            raise ArgumentTypeError("a Run has no fixed rows to evaluate on. Pass PackedDataset(store, seq_len)")
        loader = cls(
            data,
            global_batch_size=global_batch_size,
            dp_rank=dp_rank,
            dp_world_size=dp_world_size,
            shuffle=False,
            epochs=1,
            balance=0,
            padding_free=padding_free,
            seq_idx=seq_idx,
            mask=mask,
            return_tensors=return_tensors,
            prefetch=prefetch,
        )
        loader._is_for_evaluation = True
        return loader

    @property
    def run(self) -> Run | None:
        """Its `Run`, in the order that a loaded state has, or None."""
        order = self._timeline.order
        return order.run if isinstance(order, RunOrder) else None

    @property
    def datasets(self) -> dict[str, PackedDataset]:
        """The datasets by name, or none if it has a `Run`."""
        order = self._timeline.order
        return order.datasets if isinstance(order, BlendOrder) else {}

    @property
    def repeats(self) -> dict[str, float]:
        """How many times each source is gone through, for one epoch or for all stages of a `Run`, by token totals."""
        return self._timeline.order.repeats

    @property
    def step(self) -> int:
        """The number of the next batch, which is how many have been consumed."""
        return self._timeline.step

    @property
    def global_batch_size(self) -> int:
        """The rows of the next step, on all ranks together."""
        return self._timeline.stage_at(self.step).batch_size

    def __len__(self) -> int:
        """Returns the steps of the whole run, those already taken included. It is the same on every rank."""
        if (steps := self._timeline.steps) is None:
            raise TypeError("a loader with epochs=None has no length")
        return steps

    def __iter__(self) -> Iterator[Batch]:
        """Yields batches, from the first that has not been consumed. After an error, it tries that batch again.

        Raises `ValueError` if the loader has already been iterated to its end.
        """
        return Feed(self).batches()

    def __getitem__(self, index: int) -> NoReturn:
        """Raises `TypeError`, with advice for those who take a loader for a dataset."""
        raise ArgumentTypeError(
            "a Loader gives whole batches for one rank, so iterate it with no DataLoader around it. With transformers, "
            "pass it to tokpack.hf.Trainer. For single rows by their index, use loader.as_dataset()"
        )

    def __repr__(self) -> str:
        steps = self._timeline.steps
        stage = self._timeline.stage_at(self.step)
        facts = [
            f"at step {self.step:,}" + (" with no end" if steps is None else f" of {steps:,}"),
            f"batches of {counted(stage.batch_size, 'row')} of {stage.seq_len:,}",
        ]
        if self.dp_world_size > 1:
            facts.append(f"rank {self.dp_rank} of {self.dp_world_size}")
        if names := [name for name in self._timeline.order.stores if name]:
            facts.append(f"from {listed(names)}")
        return f"<Loader {'for evaluation ' if self._is_for_evaluation else ''}{', '.join(facts)}>"

    def state_dict(self) -> LoaderState:
        """Returns where the run stands, as a small, flat dict that is the same on every rank.

        It counts the batches consumed, not those built ahead.
        """
        return self._timeline.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues that run, on any number of ranks.

        Datasets may have another batch size, weights and epochs, and added sources. A `Run` may differ in anything but
        the rows that have been delivered. Raises `MismatchError` if the state is damaged, or is from another run.
        """
        self._timeline = self._timeline.restored(state)

    def stateful(self) -> Stateful:
        """Returns the object to give to `torch.distributed.checkpoint`, whose one key is the same in every release."""
        return Stateful(self.state_dict, self.load_state_dict)

    @checked_kwargs()
    def as_dataset(self, stages: int | Sequence[int] | None = None) -> RowsInOrder:
        """Returns a map-style dataset whose item `i` is row `i` of the run, on all ranks together.

        It is for trainers that keep their own count of the rows consumed, such as Megatron. It has the run's rows,
        without skipped ones and with none to fill a last step, or 2^62 with `epochs=None`. It does not follow a later
        `load_state_dict`, `skip` or `exclude`. A step's rows come rank by rank, as this loader deals them.

        Of a `Run` it may have only some `stages`, which follow each other. Raises `ValueError` if their lengths differ.
        """
        return RowsInOrder(self._timeline.copy(), stages, self.dp_world_size)

    def seek(self, step: int) -> None:
        """Makes `step` the next batch, and keeps the skips. Raises `ValueError` if it is beyond the run's end.

        From there on, steps have this loader's `balance`, and datasets its weights and batch size. So a step from
        before a change of those may give other rows than it did, and `trace` then names the new ones. With a `balance`
        above 1, so may a step from before a branch.
        """
        steps = self._timeline.steps
        self._timeline.seek(integer("step", step, maximum=MAX_STEP if steps is None else steps))

    def skip(self, steps: int) -> None:
        """Passes over the data of that many batches, as after a loss spike. Call it on every rank, even inside a loop.

        The next batch keeps its step's number, and the state remembers the skip. A `Run` keeps all its steps, and
        datasets with a number of `epochs` end that much sooner. Raises `ValueError` if there are too few batches left.
        """
        if self._is_for_evaluation:
            raise ArgumentError("a loader for evaluation gives every row, so it cannot skip")
        if integer("steps", steps, maximum=MAX_SKIP):
            self._timeline.skip(int(steps))

    def exclude(self, source: str | None, documents: Any) -> None:
        """Leaves out some documents from the next step on. Call it on every rank, even inside a loop.

        The other documents of their records go too, and so do their copies in any source. All others keep their one
        turn in the pass. The state remembers it, and a state that is loaded before the next batch does not undo it.

        Args:
            source: Its name, or None if there is only one.
            documents: Their indices in that source, as `trace` gives them, or a mask.

        Raises:
            ValueError: There is no such source, or it would have no document left.
            IndexError: There is no such document.
            PlanError: A `Run` would then exceed its `max_repeats`.
        """
        if self._is_for_evaluation:
            raise ArgumentError("a loader for evaluation gives every row. Make it of a view without those documents")
        stores = self._timeline.order.stores
        name = next(iter(stores)) if source is None and len(stores) == 1 else source
        if not isinstance(name, str) or name not in stores:
            known = ", ".join(repr(each or None) for each in stores)
            raise ArgumentError(f"there is no source {source!r} in this loader. It has {known}")
        self._timeline.exclude(name, checked_documents(documents, len(stores[name])))

    @checked_kwargs()
    def trace(self, step: int, dp_rank: int | None = None, dp_world_size: int | None = None) -> list[TracedPiece]:
        """Returns the pieces in a rank's batch of any step, past or to come. The ranks default to this loader's.

        Each has its `row` in the batch, its `source` and `pack`, its `document`, `start` and `end`, its `origin` and
        any `columns`. Raises `IndexError` if the run has no such step.
        """
        rank, world = data_parallel(self.dp_rank if dp_rank is None else dp_rank, dp_world_size or self.dp_world_size)
        step = integer("step", step)
        if self._timeline.steps is not None and step >= len(self):
            raise ArgumentIndexError(f"there is no step {step} among {len(self)}")
        positions, dealt_to, own, _ = self._timeline.slice_at(step, rank, world)
        if not own:
            return []
        return traced_pieces(self._timeline.order.stores, self._timeline.resolve(positions, dealt_to), own)


def _batch_style(
    order: Order, padding_free: bool, seq_idx: bool | None, mask: TreeMask, return_tensors: ReturnTensors
) -> BatchStyle:
    """Returns the form of the batches. Raises `ValueError` if the rows cannot take it."""
    has_boundaries = order.max_documents != 1
    if seq_idx is None:
        # A hybrid model that is given it either keeps the documents apart or raises, where otherwise it would leak.
        seq_idx = order.format == "hf" and has_boundaries and not order.share_prefix
    if boolean("padding_free", padding_free) and order.format not in FLAT_FORMATS:
        raise ArgumentError(f"the format {order.format!r} has rows of one length, so it cannot be padding_free")
    if boolean("seq_idx", seq_idx) and order.format not in FLAT_FORMATS:
        raise ArgumentError(f"seq_idx is for the formats hf and shifted, not {order.format!r}")
    if choice("mask", mask, TreeMask) == "flex" and not order.share_prefix:
        raise ArgumentError('mask="flex" is for rows that are packed with share_prefix=True. Others need no mask')
    if order.share_prefix and (padding_free or seq_idx):
        raise ArgumentError("share_prefix takes no padding_free or seq_idx. A prepared model leaves the padding out")
    if choice("return_tensors", return_tensors, ReturnTensors) == "pt" or mask == "flex":
        require("torch", "torch")
    tree_mask = mask if order.share_prefix else None
    return BatchStyle(order.format, padding_free, seq_idx, return_tensors, tree_mask, has_boundaries)
