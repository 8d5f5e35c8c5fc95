"""transformers' `Trainer`, fed by a `Loader`."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import Batch, Loader, PackedDataset
from .._pack.formats import IGNORE_INDEX
from .._pack.trees import is_block_mask
from .._store.against_transformers import refuse_other_tokenizer
from .._util.arguments import boolean, require
from .._util.frameworks import base_class
from .._util.notices import warn
from ..adapters import Feed
from ..errors import ArgumentError, ArgumentTypeError
from . import checkpoints, models, preparation, probe, settings
from .by_source import LossBySource
from .collator import Collator
from .gathering import gather_uneven
from .head import Observer
from .micro_batches import MicroBatches
from .other_trainers import has_own_loss
from .step_loss import share_of_loss

_Trainer: Any = base_class("transformers.trainer", "Trainer", extra="trainer")


class Trainer(_Trainer):  # type: ignore[misc]
    """transformers' `Trainer`, taking a `Loader` as its `train_dataset`.

    The loader's `global_batch_size` is the step, and `per_device_train_batch_size` the micro-batch. Every trained token
    of a step weighs the same. Each checkpoint has the loader's state, so a run resumes with no replay, on any number of
    processes. The model goes through `hf.prepare`, and the loss is that of `hf.loss`. A loader that was given no
    epochs or no seed takes those of the arguments. With several sources, the logs have `loss/<source>` for each.

    Each stage of a `Run` is one of the trainer's epochs. `per_device_train_batch_size` is then for the first stage's
    length, and longer rows come in micro-batches of no more tokens.

    A subclass's `compute_loss` gets a `Batch`, with its segments and `loss_weights`. As in transformers, it returns the
    micro-batch's share of the step's loss times the number of ranks, and not its own mean. `share_of_step` gives that.
    For preference data there are `DPOTrainer`, `KTOTrainer` and `RewardTrainer`.

    Args:
        train_dataset: A `Loader` whose ranks are the trainer's. It ends the run, unless `max_steps` does.
        eval_dataset: One from `Loader.for_evaluation`, or a dict of them. Its loss is the mean over all its targets.
        prepare: Call `hf.prepare` on the model.
        check_separation: Run `hf.check_separation` before the first step or evaluation that has packed rows.
        **keywords: Those of transformers' `Trainer`.

    Raises:
        ValueError: The loader's ranks, batch size, epochs or format do not suit the trainer's.
        MismatchError: `processing_class` gives other ids than the data has. From `train`: the model lets documents
            see each other, or the checkpoint is from other data.
    """

    model_wrapped: Any

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Loader | None = None,
        eval_dataset: Any = None,
        *arguments: Any,
        prepare: bool = True,
        check_separation: bool = True,
        **keywords: Any,
    ) -> None:
        if not isinstance(train_dataset, Loader | None):
            raise ArgumentTypeError(
                "train_dataset must be a tokpack.Loader, as in tokpack.Loader(dataset, global_batch_size=8). "
                "For a stream, use transformers' own Trainer with data_collator=tokpack.hf.Collator()"
            )
        if data_collator is not None and not isinstance(data_collator, Collator):
            raise ArgumentError("a Loader makes its own batches, so data_collator would not be applied. Leave it out")
        args = settings.fitted(args or require("transformers", "trainer").TrainingArguments(), train_dataset)
        self._prepares = boolean("prepare", prepare)
        super().__init__(model, args, data_collator, train_dataset, eval_dataset, *arguments, **keywords)
        self._has_default_collator = data_collator is None
        if data_collator is None:
            self.data_collator = Collator()

        self._must_check_separation = boolean("check_separation", check_separation)
        self._first_state: Mapping[str, Any] | None = None
        self._trained_steps = 0
        # How far the loader's count of steps is ahead of the trainer's.
        self._step_offset = 0
        self._evaluated: list[tuple[Any, int]] = []
        self._evaluated_batches: MicroBatches | None = None
        # What the last loss was a mean over, if `share_of_step` made it.
        self._loss_count: int | None = None
        self._needs_logits = True
        self._loss_by_source: LossBySource | None = None
        self._training_batches = None if train_dataset is None else self.get_train_dataloader()
        # Mistakes show now, and not at the first evaluation.
        for_evaluation = eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]
        evaluation_loaders = [each for each in for_evaluation if isinstance(each, Loader)]
        for loader in evaluation_loaders:
            self._evaluation_batches(loader)
        self._check_tokenizer(evaluation_loaders if train_dataset is None else [train_dataset, *evaluation_loaders])

    def __repr__(self) -> str:
        data = "" if self.train_dataset is None else f", on {self.train_dataset!r}"
        return f"<{type(self).__name__} of a {type(self.model).__name__}{data}>"

    def _check_tokenizer(self, loaders: list[Loader]) -> None:
        """Raises `MismatchError` if the tokenizer that is saved with the model would give it other ids than these."""
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        if isinstance(tokenizer, require("transformers", "trainer").PreTrainedTokenizerBase):
            for loader in loaders:
                for store in Feed(loader).stores.values():
                    refuse_other_tokenizer(store, tokenizer)

    def _data_parallel(self) -> tuple[int, int]:
        """Returns this process's data-parallel rank, and how many there are."""
        tensor_ranks = self.get_tp_size()
        return self.args.process_index // tensor_ranks, self.args.world_size // tensor_ranks

    def _micro_batches(self, loader: Loader, micro_batch_size: int) -> MicroBatches:
        if self.get_cp_size() * self.get_sp_size() > 1:
            raise ArgumentError("this trainer has no context parallelism. Use Batch.context_slice in your own loop")
        settings.check_ranks(loader, *self._data_parallel())
        feed = Feed(loader)
        if not has_own_loss(self, Trainer):
            feed.refuse_bad_answers()
        if self._prepares:
            preparation.prepare(self.model)
        if prepared := preparation.of_model(self.model):
            prepared.refuses_leaks = self._must_check_separation
        return MicroBatches(feed, self.model, micro_batch_size)

    def get_train_dataloader(self) -> MicroBatches:
        """Returns the loader's micro-batches. They are already this rank's, so Accelerate does not get them."""
        if self.train_dataset is None:
            raise ArgumentError("training needs a Loader as train_dataset")
        return self._micro_batches(self.train_dataset, self.args.per_device_train_batch_size)

    def get_resumed_dataloader(self, dataloader: MicroBatches, num_batches: int) -> MicroBatches:
        """Skips nothing, since the loader already stands where the checkpoint left it."""
        return dataloader

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        """Trains from the loader's first state, or from a checkpoint's."""
        feed = self.get_train_dataloader().feed
        feed.begin_training(*settings.epochs_and_seed(self.args))
        try:
            return self._train(feed, resume_from_checkpoint, *arguments, **keywords)
        finally:
            feed.end_training()

    def _train(self, feed: Feed, resume_from_checkpoint: Any, *arguments: Any, **keywords: Any) -> Any:
        """Moves the loader to where training begins, and trains."""
        loader = feed.loader
        self._first_state = self._first_state or loader.state_dict()
        # As in transformers, each call is a new run, unless the user has just said where it goes on.
        if not feed.has_just_skipped:
            loader.load_state_dict(self._first_state)
        self._trained_steps = 0

        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = checkpoints.last_finished(Path(self.args.output_dir))
        if checkpoint:
            self._trained_steps = checkpoints.trained_steps(Path(checkpoint))
            if not self.args.ignore_data_skip:
                checkpoints.load_state(feed, Path(checkpoint))
        elif loader.step:
            warn(f"training begins at the loader's step {loader.step:,}. For all of its batches, call loader.seek(0)")
        self._step_offset = loader.step - self._trained_steps
        self._loss_by_source = LossBySource(list(feed.stores), self.args.device) if len(feed.stores) > 1 else None
        self._undo_preparation_for_evaluation()
        output = super().train(checkpoint or resume_from_checkpoint, *arguments, **keywords)
        if feed.is_finished and self.state.global_step < self.state.max_steps:
            warn(
                f"after its skips the loader ended at step {self.state.global_step:,} of {self.state.max_steps:,}, "
                "before the learning rate's schedule did. With epochs=None or a Run, a skip leaves all the steps"
            )
        return output

    def _undo_preparation_for_evaluation(self) -> None:
        """Lets Accelerate wrap the model in DDP. After `evaluate` it would not, and each rank would train alone."""
        ddp = require("torch", "trainer").nn.parallel.DistributedDataParallel
        is_wrapped = any(isinstance(module, ddp) for module in self.model_wrapped.modules())
        if self.accelerator.distributed_type.startswith("MULTI_") and not is_wrapped:
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
            self.model._is_accelerate_prepared = False
            self.model_wrapped = self.model

    def set_initial_training_values(self, args: Any, dataloader: MicroBatches) -> tuple[int, ...]:
        """Returns the run's epochs, steps and rows, in the order in which transformers takes them."""
        return settings.totals(args, dataloader.feed, self._trained_steps)

    def _init_training_state(self, *arguments: Any, **keywords: Any) -> Any:
        """Returns the epoch or stage that has the loader's next step. `_run_epoch` works out how much of it is done."""
        super()._init_training_state(*arguments, **keywords)
        return settings.open_epoch(Feed(self.train_dataset), self.state), 0

    def _run_epoch(self, **loop: Any) -> None:
        """Runs an epoch or a stage. Epochs run on without a break, so not all have the same number of steps."""
        loader = self.train_dataset
        steps = settings.steps_of_epoch(Feed(loader), loop["epoch"], self.state)
        if steps.stop <= loader.step:
            return
        count = loop["train_dataloader"].count_at(loader.step)
        self.args.gradient_accumulation_steps = count
        # transformers counts the steps that are done only after a resume.
        is_resumed = loop["resume_from_checkpoint"] and not self.args.ignore_data_skip
        first_step = steps.start if is_resumed and loop["epoch"] == loop["epochs_trained"] else loader.step
        loop["num_update_steps_per_epoch"] = steps.stop - first_step
        loop["steps_in_epoch"] = (steps.stop - first_step) * count
        loop["steps_trained_in_current_epoch"] = (loader.step - first_step) * count
        super()._run_epoch(**loop)

    def _finalize_training(self, *arguments: Any, **keywords: Any) -> Any:
        # For the steps since its last log, transformers would report this rank's share as the loss of all.
        self._tr_loss: Any = self.accelerator.reduce(self._tr_loss, "mean")
        return super()._finalize_training(*arguments, **keywords)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # It goes first, so that a checkpoint that transformers has finished always has it.
        if self.args.should_save:
            checkpoint = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            # A checkpoint in the middle of a step has the weights from before it.
            state = Feed(self.train_dataset).state_at(self.state.global_step + self._step_offset)
            checkpoints.save_state(state, checkpoint)
        super()._save_checkpoint(model, trial)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not self._load_converted_weights(resume_from_checkpoint, self.model if model is None else model):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not self._load_converted_weights(self.state.best_model_checkpoint, self.model):
            super()._load_best_model()

    def _load_converted_weights(self, checkpoint: str, model: Any) -> bool:
        """Loads the weights that transformers' own way would pass over. Returns false if it has none such."""
        # FSDP and DeepSpeed keep their own copies, under the model's names.
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        return not is_sharded and checkpoints.load_converted_weights(model, Path(checkpoint))

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """Trains one micro-batch, after checking that packed documents cannot see each other in the wrapped model."""
        self._check_separation(model, self._training_batches)
        return super().training_step(model, inputs, num_items_in_batch)

    def _check_separation(self, model: Any, batches: MicroBatches | None) -> None:
        """Checks the separation, if those batches need it and that has not been done."""
        if batches is not None and batches.needs_separation:
            probe.check_once(
                model, batches.feed.style.tree_mask, batches.probe if self._must_check_separation else None
            )

    def _prepare_inputs(self, inputs: Any) -> Any:
        if isinstance(inputs, Batch):
            fields = super()._prepare_inputs(dict(inputs))
            if is_block_mask(fields.get("attention_mask")):
                fields["attention_mask"] = fields["attention_mask"].to(self.args.device)
            return inputs.with_fields(fields)
        return super()._prepare_inputs(inputs)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        if batch_samples and isinstance(batch_samples[0], Batch):
            return require("torch", "trainer").tensor(_divisor(batch_samples[0]), device=device)
        return super()._get_num_items_in_batch(batch_samples, device)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Returns a micro-batch's share of the step's mean loss, times the number of ranks."""
        if self.compute_loss_func or not isinstance(inputs, Batch):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

        if self.label_smoother is None and not (return_outputs and self._needs_logits):
            # The model is already prepared and checked, unless it was asked not to be.
            loss = share_of_loss(
                model, inputs, "token", prepare=False, check_separation=False, observer=self._observer(model, inputs)
            )
            loss = loss * self._averaged_over(model)
            return (loss, {}) if return_outputs else loss

        # Some models ignore `num_items_in_batch`, or add a further loss whole, so each is asked for its own mean.
        own_targets = int((inputs["labels"] != IGNORE_INDEX).sum())
        mean, outputs = super().compute_loss(model, inputs, True, num_items_in_batch=None if own_targets else 1)
        loss = (
            mean * (self._averaged_over(model) * own_targets / _divisor(inputs))
            if own_targets
            else mean.nan_to_num() * 0
        )
        return (loss, outputs) if return_outputs else loss

    def _observer(self, model: Any, batch: Batch) -> Observer | None:
        """Returns what notes a training batch's loss by source, if there are several."""
        if self._loss_by_source is None or not model.training:
            return None
        return functools.partial(self._loss_by_source.add, batch)

    def log(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        """Logs as transformers does. Beside the training loss of several sources, it has `loss/<source>` for each."""
        # Only this log comes from every rank, as adding up needs.
        if self._loss_by_source is not None and {"loss", "learning_rate"} <= logs.keys():
            logs |= {f"loss/{name}": loss for name, loss in self._loss_by_source.take(self.accelerator).items()}
        super().log(logs, *arguments, **keywords)

    def share_of_step(self, losses: Any, global_count: int) -> Any:
        """Returns what `compute_loss` must, for a step's loss to be the mean over all ranks and micro-batches.

        Args:
            losses: This micro-batch's, such as one for each pair. It may have none.
            global_count: How many the whole step has, such as `batch.global_pairs` or `batch.global_segments`.
        """
        self._loss_count = global_count
        return losses.sum() * (self._averaged_over(self.model) / max(global_count, 1))

    def _averaged_over(self, model: Any) -> int:
        """Returns what DDP and transformers will divide a loss by."""
        _, count = self._data_parallel()
        is_scaled = self.loss_is_scaled_for_ga
        if is_scaled is None:
            is_scaled = self.model_accepts_loss_kwargs or self.compute_loss_func is not None
        if model.training and not is_scaled:
            count *= self.current_gradient_accumulation_steps
        return count

    def _evaluation_batches(self, loader: Loader) -> MicroBatches:
        feed = Feed(loader)
        if not feed.is_for_evaluation:
            raise ArgumentError("a loader to evaluate on must come from Loader.for_evaluation, which gives every row")
        if self.args.batch_eval_metrics:
            raise ArgumentError("batch_eval_metrics needs Accelerate's own DataLoader. Evaluate on a PackedDataset")
        # With one micro-batch in each step, the ranks' predictions are gathered in the order of the rows.
        size = min(loader.global_batch_size // loader.dp_world_size, self.args.per_device_eval_batch_size)
        in_order = Loader.for_evaluation(
            loader.datasets,
            global_batch_size=size * loader.dp_world_size,
            dp_rank=loader.dp_rank,
            dp_world_size=loader.dp_world_size,
            padding_free=feed.style.padding_free,
            seq_idx=feed.style.seq_idx,
            mask=feed.style.tree_mask or "dense",
        )
        return self._micro_batches(in_order, size)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Returns a loader's micro-batches, or else transformers' own DataLoader."""
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(data, str):
            data = self.eval_dataset[data]
        if isinstance(data, PackedDataset) and self._has_default_collator and not self.args.batch_eval_metrics:
            # transformers would give the mean of its batches' means.
            rank, ranks = self._data_parallel()
            size = self.args.per_device_eval_batch_size * ranks
            data = Loader.for_evaluation(data, global_batch_size=size, dp_rank=rank, dp_world_size=ranks)
        return self._evaluation_batches(data) if isinstance(data, Loader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Returns a loader's micro-batches, or else transformers' own DataLoader."""
        if isinstance(test_dataset, Loader):
            return self._evaluation_batches(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *arguments: Any, **keywords: Any
    ) -> Any:
        """Evaluates one micro-batch, and notes its summed loss."""
        self._check_separation(model, self._evaluated_batches)
        self._loss_count = None
        # A subclass may look at the outputs that it asks for.
        needs_logits = not prediction_loss_only or has_own_loss(self, Trainer)
        with models.patched_attribute(self, "_needs_logits", needs_logits):
            loss, logits, labels = super().prediction_step(model, inputs, prediction_loss_only, *arguments, **keywords)
        if isinstance(inputs, Batch) and loss is not None:
            usual_count = inputs.global_pairs if inputs.preference_shape == "preference" else inputs.global_targets
            count = usual_count if self._loss_count is None else self._loss_count
            self._evaluated.append((loss.float() * max(count, 1), count))
        return loss, logits, labels

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
        """Evaluates as transformers does, but a loader's loss is the mean over its targets or pairs."""
        self._evaluated = []
        self._evaluated_batches = dataloader if isinstance(dataloader, MicroBatches) else None
        if self._evaluated_batches is not None and not self.args.eval_use_gather_object:
            # transformers puts its own back at the end of the loop.
            self.gather_function = functools.partial(gather_uneven, self.accelerator)
        output = super().evaluation_loop(dataloader, *arguments, **keywords)
        if self._evaluated:
            losses, targets = zip(*self._evaluated, strict=True)
            summed = self.accelerator.reduce(sum(losses), "mean").item()
            output.metrics[f"{keywords.get('metric_key_prefix', 'eval')}_loss"] = summed / max(sum(targets), 1)
        return output


def _divisor(batch: Batch) -> int:
    """Returns what a step's summed loss is divided by, which cannot be 0."""
    return max(batch.global_targets, 1)
