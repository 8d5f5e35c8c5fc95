"""Reconciles `TrainingArguments` with a `Loader`, which decides the size of a step and the length of the run."""

import copy
import itertools
import math
import os
from typing import Any

from .. import Loader
from ..adapters import Feed, StageShape
from ..errors import ArgumentError

# transformers' default, which cannot be told from a user's choice.
DEFAULT_EPOCHS = 3


def fitted(args: Any, loader: Loader | None) -> Any:
    """Returns a copy of the arguments under which one step of the trainer is one batch of the loader."""
    if "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1 and args.world_size == 1:
        raise ArgumentError(
            f"{os.environ['WORLD_SIZE']} processes were launched, but transformers has not joined them, so each would "
            "train alone on all of the data. Without a GPU, pass use_cpu=True to TrainingArguments"
        )
    args = copy.copy(args)
    # It makes the trainer undo DDP's averaging, since the loss is already divided by all ranks' targets.
    args.average_tokens_across_devices = True
    # transformers would look for it in the signature of `forward`, which a wrapper may not have.
    args.label_names = args.label_names or ["labels"]
    if args.n_gpu > 1:
        raise ArgumentError("DataParallel would cut up the batches' cu_seq_lens. Start one process for each GPU")
    if args.use_liger_kernel:
        # `hf.loss` sends only the targets through the head, and Liger's loss would take all tokens in its place.
        args.liger_kernel_config = {"fused_linear_cross_entropy": False, **(args.liger_kernel_config or {})}
    if loader is None:
        return args
    if args.auto_find_batch_size:
        raise ArgumentError("auto_find_batch_size would change the step. Set per_device_train_batch_size instead")

    feed = Feed(loader)
    size = args.per_device_train_batch_size
    rank_rows = loader.global_batch_size // loader.dp_world_size
    rows = f"each rank's {rank_rows} rows of the loader's global_batch_size {loader.global_batch_size}"
    if loader.run is None and rank_rows % size:
        raise ArgumentError(
            f"per_device_train_batch_size {size} must divide {rows}. "
            f"Set it in the training arguments, to {rank_rows} or a divisor of that"
        )
    counts = sorted({micro_batch_count(feed, stage, size) for stage in feed.stages})
    if args.gradient_accumulation_steps != 1 and [args.gradient_accumulation_steps] != counts:
        raise ArgumentError(
            f"gradient_accumulation_steps is {args.gradient_accumulation_steps}, but "
            f"{'the steps of the stages' if loader.run else rows} make {' or '.join(map(str, counts))} "
            "micro-batches. Leave it out, and set the step with global_batch_size"
        )
    args.gradient_accumulation_steps = counts[-1]
    if args.deepspeed:
        # Its "auto" values were filled in as the arguments were made, before the loader could have its say.
        config = args.hf_deepspeed_config.config
        config["gradient_accumulation_steps"] = counts[-1]
        config["train_batch_size"] = args.world_size * size * counts[-1]
    return args


def epochs_and_seed(args: Any) -> tuple[int | None, int]:
    """Returns the trainer's epochs and seed, for a loader that has none of its own."""
    # As in transformers, `max_steps` goes through the data as often as it takes.
    epochs = None if args.max_steps > 0 else max(math.ceil(args.num_train_epochs), 1)
    return epochs, args.seed if args.data_seed is None else args.data_seed


def stage_steps(feed: Feed) -> list[range]:
    """Returns the steps of each stage. Raises `TypeError` if the run has no end."""
    firsts = [stage.first_step for stage in feed.stages]
    return [range(first, end) for first, end in itertools.pairwise([*firsts, len(feed.loader)])]


def micro_batch_rows(feed: Feed, stage: StageShape, asked: int) -> int:
    """Returns the rows of a micro-batch in a stage: the most that divide a rank's, up to those `asked` for.

    Rows that are longer than the first stage's come in smaller micro-batches, which then have no more tokens.
    """
    most = min(asked, max(asked * feed.stages[0].seq_len // stage.seq_len, 1))
    rank_rows = stage.batch_size // feed.dp_world_size
    return next(rows for rows in range(most, 0, -1) if rank_rows % rows == 0)


def micro_batch_count(feed: Feed, stage: StageShape, asked: int) -> int:
    """Returns the micro-batches of one rank's step."""
    return max(stage.batch_size // feed.dp_world_size // micro_batch_rows(feed, stage, asked), 1)


def check_ranks(loader: Loader, dp_rank: int, dp_world_size: int) -> None:
    if (loader.dp_rank, loader.dp_world_size) != (dp_rank, dp_world_size):
        raise ArgumentError(
            f"the loader is for rank {loader.dp_rank} of {loader.dp_world_size}, but this is data-parallel rank "
            f"{dp_rank} of {dp_world_size}. Make it with dp_rank=args.process_index, dp_world_size=args.world_size, "
            "each divided by the size of any tensor parallelism"
        )


def last_step(args: Any, feed: Feed, trained_steps: int) -> int:
    """Returns the step at which training ends. Raises `ValueError` if the loader cannot give what is asked for."""
    loader = feed.loader
    if feed.steps is None:
        return int(args.max_steps)
    available = trained_steps + len(loader) - loader.step
    if args.max_steps > available:
        cure = "Give its run more tokens" if loader.run else "Give it more epochs, or epochs=None"
        raise ArgumentError(f"max_steps is {args.max_steps:,}, but the loader ends at step {available:,}. {cure}")
    if args.max_steps > 0:
        return int(args.max_steps)

    if loader.run is not None:
        if args.num_train_epochs not in (1, DEFAULT_EPOCHS):
            raise ArgumentError("a Run's stages decide its length, so leave num_train_epochs out")
        return available
    epochs = feed.epochs
    if not feed.has_own_epochs and args.num_train_epochs != epochs:
        # A part of an epoch was asked for.
        return min(available, math.ceil(args.num_train_epochs * feed.epoch_rows / loader.global_batch_size))
    if args.num_train_epochs not in (epochs, DEFAULT_EPOCHS):
        raise ArgumentError(
            f"the run has the loader's epochs={epochs}, and not num_train_epochs={args.num_train_epochs:g}. "
            "Leave one of them out, or set max_steps"
        )
    return available


def totals(args: Any, feed: Feed, trained_steps: int) -> tuple[int, ...]:
    """Returns the run's sizes, in the order in which transformers takes them. Each stage of a `Run` is an epoch."""
    steps = last_step(args, feed, trained_steps)
    size = feed.loader.global_batch_size
    if feed.loader.run is None:
        epoch_rows = feed.epoch_rows
        epoch_steps = math.ceil(epoch_rows / size)
        rows = steps * size
        epochs = math.ceil((feed.row + (steps - trained_steps) * size) / epoch_rows)
        epochs = min(epochs, feed.epochs or epochs)
    else:
        trained = (range(each.start, min(each.stop, steps)) for each in stage_steps(feed))
        epoch_rows = rows = sum(len(each) * feed.stage_at(each.start).batch_size for each in trained)
        epochs, epoch_steps = len(feed.stages), max(steps, 1)
    epoch_micro_batches = epoch_steps * args.gradient_accumulation_steps
    return epochs, epoch_steps, epoch_rows, rows, size, epoch_micro_batches, steps


def open_epoch(feed: Feed, state: Any) -> int:
    """Returns the trainer's epoch that has the loader's next step. A step is part of the epoch in which it ends."""
    loader = feed.loader
    if state.global_step >= state.max_steps:
        return int(state.num_train_epochs)
    if loader.run is not None:
        return loader.run.stage_at(loader.step)
    return min((feed.row + loader.global_batch_size - 1) // feed.epoch_rows, int(state.num_train_epochs) - 1)


def steps_of_epoch(feed: Feed, epoch: int, state: Any) -> range:
    """Returns the loader's steps in one of the trainer's epochs, going by where the loader stands now."""
    loader = feed.loader
    if loader.run is not None:
        return stage_steps(feed)[epoch]

    def first_step(epoch: int) -> int:
        return loader.step + (epoch * feed.epoch_rows - feed.row) // loader.global_batch_size

    end = first_step(epoch + 1)
    if epoch == state.num_train_epochs - 1:
        # It also has a short last step, and those that skips have pushed past its rows.
        end = max(end, loader.step + state.max_steps - state.global_step)
    return range(first_step(epoch), end)
