"""A loader's batches, as Lightning iterates them and saves their state."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from .. import Batch
from .._util.notices import warn
from .._util.tensors import as_tensors
from ..adapters import Feed
from .batch_attributes import with_attributes

# The length that an endless loader shows, since Lightning reads ahead of one that has none.
ENDLESS_STEPS = 2**31 - 1
# What Lightning sets when it is given no limit.
DEFAULT_MAX_EPOCHS = 1000
# What it sets when it is given only `max_steps` or `max_time`.
ENDLESS_EPOCHS = -1


class Batches:
    """A loader's batches as tensors."""

    def __init__(self, feed: Feed) -> None:
        self.feed = feed

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.feed!r}>"

    def __len__(self) -> int:
        return ENDLESS_STEPS if self.feed.epochs is None else len(self.feed.loader)

    def __iter__(self) -> Iterator[Batch]:
        # As a generator it starts the loader late, after Lightning has loaded any state.
        for batch in self.feed.batches():
            yield with_attributes(batch, as_tensors(batch))


class TrainingBatches(Batches):
    """Batches that have a state, and that end the training with the run."""

    def __init__(self, feed: Feed) -> None:
        super().__init__(feed)
        self.trainer: Any = None
        self._first_step = feed.loader.step
        # The batches that Lightning has counted as done, and that come again because no optimizer step had them.
        self._repeated = 0
        # Into how many of Lightning's epochs the run is cut.
        self._epochs = 1

    def follow(self, trainer: Any, feed: Feed) -> None:
        """Gives the loader the trainer's epochs and the seed of `seed_everything`, each unless it has its own."""
        self.trainer = trainer
        self.feed = feed
        epochs = trainer.max_epochs
        if epochs == ENDLESS_EPOCHS:
            epochs = None
        elif not epochs or epochs == DEFAULT_MAX_EPOCHS:
            epochs = 1
        self.feed.begin_training(epochs, int(os.environ.get("PL_GLOBAL_SEED", 0)))
        self._epochs = 1 if self.feed.has_own_epochs else epochs or 1

    def __len__(self) -> int:
        """Returns the batches of one of Lightning's epochs. The last may have a few less."""
        return -(-(super().__len__() + self._repeated) // self._epochs)

    def __iter__(self) -> Iterator[Batch]:
        # Under `min_epochs`, Lightning begins further epochs after the run's end.
        if not self.feed.is_finished:
            for batch in super().__iter__():
                self._stop_if_done()
                yield batch
        self._stop_if_done()

    def _stop_if_done(self) -> None:
        trainer = self.trainer
        if trainer is None or trainer.should_stop or self.feed.loader.step < super().__len__():
            return
        trainer.should_stop = True
        # Lightning then takes this batch for the last of its epoch, and applies the gradients that it has accumulated.
        trainer.fit_loop._data_fetcher.length = 0
        wants_epochs = trainer.current_epoch + 1 < trainer.max_epochs != DEFAULT_MAX_EPOCHS
        wants_steps = trainer.global_step + 1 < trainer.max_steps
        if self.feed.has_own_epochs and (wants_epochs or wants_steps):
            warn(
                f"the loader's run ends after {len(self):,} batches, before max_epochs or max_steps. "
                "It is one epoch to Lightning, so give "
                + ("its Run more tokens" if self.feed.loader.run else "the Loader more epochs, or leave its epochs out")
            )

    def warn_if_never_begun(self) -> None:
        """Speaks up if a resume trained nothing because Lightning had already counted its epochs."""
        steps_left = super().__len__() - self.feed.loader.step
        trainer = self.trainer
        if (
            steps_left
            and self.feed.loader.step == self._first_step > 0
            and trainer.current_epoch >= trainer.max_epochs > 0
        ):
            warn(
                f"the loader has {steps_left:,} batches left, but Lightning had ended its last epoch before the "
                "checkpoint, and trained nothing. Set max_steps in place of max_epochs"
            )

    def state_dict(self) -> dict[str, Any]:
        """Returns the state from after the last optimizer step, since a checkpoint has no gradients."""
        if self.trainer is None:
            return dict(self.feed.loader.state_dict())
        progress = self.trainer.fit_loop.epoch_loop.batch_progress
        counts = progress.current
        accumulated = self.trainer.accumulate_grad_batches
        if counts.ready > counts.processed:
            pending = counts.processed % accumulated + 1
        elif progress.is_last_batch or counts.ready == self.trainer.num_training_batches:
            pending = 0
        else:
            pending = counts.processed % accumulated
        step = max(self.feed.loader.step - pending, self._first_step)
        return {**self.feed.state_at(step), "repeated_batches": max(progress.total.processed - step, 0)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.feed.resume(state)
        self._first_step = self.feed.loader.step
        self._repeated = state.get("repeated_batches", 0)
