"""What the training framework around a dataset is doing with it.

transformers, Accelerate and Lightning tell a dataset nothing when they wrap it. Where that would lose, repeat or
leak data, the call stack is the only evidence.
"""

import mmap
import operator
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from types import FrameType
from typing import Any, Literal, NamedTuple

from ..errors import ArgumentError
from ..options import RowFormat
from .notices import warn

ACCELERATE_LOADERS = "accelerate.data_loader"
LIGHTNING_FETCHERS = ("lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers")


def base_class(module: str, name: str, extra: str) -> Any:
    """Returns a framework's class for an adapter to extend.

    Without the framework it returns one that says what to install when it is called, so that `help()` still works.
    """
    try:
        return operator.attrgetter(name)(import_module(module))
    except ImportError as error:
        cause = error

    class Missing:
        def __new__(cls, *arguments: Any, **keywords: Any) -> "Missing":
            raise ModuleNotFoundError(f"{cause}. Run: pip install 'tokpack[{extra}]'", name=cause.name) from cause

    return Missing


def torch_worker() -> tuple[int, int] | None:
    """Returns this process's number among a DataLoader's workers and how many they are, if it is one."""
    data = sys.modules.get("torch.utils.data")
    info = data.get_worker_info() if data else None
    return (info.id, info.num_workers) if info else None


def _calls_on(module: str, class_name: str) -> Iterator[FrameType]:
    """Yields the running calls of methods in `module` on that class or a subclass, the innermost first."""
    owner = getattr(sys.modules.get(module), class_name, None)
    frame: FrameType | None = sys._getframe()
    while owner and frame:
        if frame.f_globals.get("__name__") == module and isinstance(frame.f_locals.get("self"), owner):
            yield frame
        frame = frame.f_back


def _caller(module: str, class_name: str) -> Any:
    """Returns the instance of that class whose method has led to this call, or None."""
    return next((frame.f_locals["self"] for frame in _calls_on(module, class_name)), None)


def is_read_ahead_by_lightning() -> bool:
    """Whether the caller is a fetcher of Lightning's that knows no length, and so takes each batch a step early."""
    fetchers = (_caller(module, "_PrefetchDataFetcher") for module in LIGHTNING_FETCHERS)
    return any(fetcher is not None and fetcher.length is None for fetcher in fetchers)


class Rows(NamedTuple):
    """What a trainer must know of a dataset's rows."""

    format: RowFormat | Literal["trl"]
    """`"trl"` is that of `to_hf()`, which has `seq_lengths` in place of `position_ids`."""
    seq_len: int
    has_boundaries: bool
    """Whether a row may hold documents that must not see each other."""
    bad_answers: str | None
    """Names any answers among them that a plain loss must not train on."""


def guard_trainer(dataset: Any, describe: Callable[[], Rows]) -> None:
    """If transformers' `Trainer` or a subclass is reading the dataset, makes it take the rows right or raises."""
    if "transformers.trainer" not in sys.modules:
        return
    frame = next(_calls_on("transformers.trainer", "Trainer"), None)
    if frame is None:
        return
    trainer = frame.f_locals["self"]
    # A callback may read any other dataset.
    in_hand = [frame.f_locals.get(name) for name in ("dataset", "eval_dataset", "dataloader")]
    if any(_holds(each, dataset) for each in [getattr(trainer, "train_dataset", None), *in_hand]):
        from ..hf.other_trainers import guard

        guard(trainer, describe())


def _holds(value: Any, dataset: Any) -> bool:
    """Returns whether a value is that dataset, or has it inside as PyTorch's loaders, subsets and joins do."""
    if value is dataset or value is None:
        return value is dataset
    inner = [getattr(value, "dataset", None), *getattr(value, "datasets", [])]
    return any(_holds(each, dataset) for each in inner)


def accelerate_deals_out_to() -> int | None:
    """Returns the number of processes, if Accelerate is reading on one of them and cutting up the batches for all."""
    dispatcher = _caller(ACCELERATE_LOADERS, "DataLoaderDispatcher")
    return None if dispatcher is None else int(dispatcher.state.num_processes)


def refuse_second_split(dp_world_size: int, cure: str) -> None:
    """Raises `ValueError` if Accelerate is dividing among its processes what is already one rank's part."""
    shard = _caller(ACCELERATE_LOADERS, "IterableDatasetShard")
    processes = (accelerate_deals_out_to() or 1) if shard is None else shard.num_processes
    if dp_world_size > 1 and processes > 1:
        raise ArgumentError(
            f"Accelerate is dividing this data among {processes} processes, but with dp_world_size={dp_world_size} "
            f"it is already one rank's part, so the rest would never be seen. {cure}"
        )


def refuse_wrapped_loader(dp_world_size: int) -> None:
    """Raises `ValueError` if Accelerate or a DataLoader's workers would spoil, drop or duplicate a loader's batches."""
    cure = "Iterate the Loader itself, with no DataLoader around it, or use tokpack.hf.Trainer"
    refuse_second_split(dp_world_size, cure)
    if accelerate_deals_out_to():
        raise ArgumentError(
            f"Accelerate cuts every tensor of these batches to the batch size, which breaks cu_seq_lens. {cure}"
        )
    _, workers = torch_worker() or (0, 1)
    if workers > 1:
        raise ArgumentError(
            f"each of this DataLoader's {workers} workers has its own copy of the Loader, so every batch would "
            f"come {workers} times. A Loader needs no workers: pass num_workers=0"
        )


def warn_if_accelerate_repeats_rows(row_count: int, is_stream: bool) -> None:
    """Warns if Accelerate fills an epoch's last step with rows from its first."""
    if repeated := -row_count % _accelerate_row_multiple(is_stream):
        warn(
            f"Accelerate fills each epoch's last step by repeating {repeated} of these {row_count:,} rows. "
            "To see each once, use a tokpack.Loader"
        )


def _accelerate_row_multiple(is_stream: bool) -> int:
    """Returns the number of which Accelerate makes an epoch's rows a multiple, or 1 if it adds none."""
    shard = _caller(ACCELERATE_LOADERS, "IterableDatasetShard" if is_stream else "BatchSamplerShard")
    if shard is not None:
        is_filled = getattr(shard, "even_batches", True) and not shard.drop_last and shard.batch_size
        return int(shard.batch_size * (1 if shard.split_batches else shard.num_processes)) if is_filled else 1
    dispatcher = _caller(ACCELERATE_LOADERS, "DataLoaderDispatcher") if is_stream else None
    return 1 if dispatcher is None or dispatcher.drop_last else int(dispatcher.state.num_processes)


class WorkerMark:
    """Tells a dataset in the main process whether a DataLoader's worker has read a copy of it."""

    def __init__(self) -> None:
        # A forked worker shares this byte.
        self._byte = mmap.mmap(-1, 1)

    def __bool__(self) -> bool:
        return bool(self._byte[0])

    def note_reader(self) -> None:
        """Records whether this process, which is about to read, is a worker."""
        self._byte[0] = torch_worker() is not None

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker shares nothing, but is sent its copy as it starts.
        if _caller("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter") is not None:
            self._byte[0] = True
        return WorkerMark, ()
