"""Reconciles `TrainingArguments` with a `Loader`, which decides the size of a step and the length of the run."""

import copy
import logging
from typing import Any

from .._load.loader import Loader
from ..errors import ArgumentError

# transformers' default, which cannot be told from a user's choice.
DEFAULT_EPOCHS = 3


def fitted(args: Any, loader: Loader | None) -> Any:
    """Returns a copy of the arguments under which one step of the trainer is one batch of the loader."""
    args = copy.copy(args)
    # It makes the trainer undo DDP's averaging, since the loss is already divided by all ranks' targets.
    args.average_tokens_across_devices = True
    # transformers would look for it in the signature of `forward`, which a wrapper may not have.
    args.label_names = args.label_names or ["labels"]
    if args.n_gpu > 1:
        raise ArgumentError("DataParallel would cut up the batches' cu_seq_lens. Start one process for each GPU")
    if loader is None:
        return args
    if args.auto_find_batch_size:
        raise ArgumentError("auto_find_batch_size would change the step. Set per_device_train_batch_size instead")

    size = args.per_device_train_batch_size
    rows = f"each rank's {loader._rank_rows} rows of the loader's global_batch_size {loader.global_batch_size}"
    micro_batches, rest = divmod(loader._rank_rows, size)
    if rest:
        raise ArgumentError(f"per_device_train_batch_size {size} must divide {rows}")
    if args.gradient_accumulation_steps not in (1, micro_batches):
        raise ArgumentError(
            f"gradient_accumulation_steps is {args.gradient_accumulation_steps}, but {rows} make {micro_batches} "
            "micro-batches. Leave it out, and set the step with global_batch_size"
        )
    args.gradient_accumulation_steps = micro_batches
    return args


def check_ranks(loader: Loader, dp_rank: int, dp_world_size: int) -> None:
    if (loader.dp_rank, loader.dp_world_size) != (dp_rank, dp_world_size):
        raise ArgumentError(
            f"the loader is for rank {loader.dp_rank} of {loader.dp_world_size}, but this is data-parallel rank "
            f"{dp_rank} of {dp_world_size}. Make it with dp_rank=args.process_index, dp_world_size=args.world_size, "
            "each divided by the size of any tensor parallelism"
        )


def last_step(args: Any, loader: Loader, trained_steps: int) -> int:
    """Returns the step at which training ends. Raises `ValueError` if the loader cannot give what is asked for."""
    if loader._is_endless:
        return int(args.max_steps)
    available = trained_steps + len(loader) - loader.step
    if args.max_steps > available:
        raise ArgumentError(
            f"max_steps is {args.max_steps:,}, but the loader ends at step {available:,}. "
            "Give it more epochs, or epochs=None"
        )
    if args.max_steps > 0:
        return int(args.max_steps)

    epochs = loader._end_row // loader._epoch_rows
    conflict = f"the run has the loader's epochs={epochs}, and not num_train_epochs={args.num_train_epochs:g}"
    if args.num_train_epochs not in (epochs, DEFAULT_EPOCHS):
        raise ArgumentError(f"{conflict}. Make them equal, or set max_steps")
    if args.num_train_epochs != epochs and loader.dp_rank == 0:
        logging.getLogger("tokpack").warning(conflict)
    return available
