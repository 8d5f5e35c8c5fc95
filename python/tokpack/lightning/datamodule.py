"""Feeds Lightning from loaders."""

from collections.abc import Mapping, Sequence
from typing import Any

from .. import Batch, Loader
from .._util.frameworks import base_class
from ..adapters import Feed
from ..errors import ArgumentError, ArgumentTypeError
from .batch_attributes import with_attributes
from .batches import Batches, TrainingBatches

_DataModule: Any = base_class("lightning.pytorch", "LightningDataModule", extra="lightning")

Evaluation = Loader | Sequence[Loader] | None


class DataModule(_DataModule):  # type: ignore[misc]
    """A `LightningDataModule` whose checkpoints resume at the exact batch, on any number of processes.

    Each step gets a `Batch` of tensors on its device, with `global_targets` and its other attributes. A loader that was
    given no epochs has the trainer's. Any other's whole run is one of Lightning's epochs. Training stops when it ends.

    A loader made with `dp_rank=0, dp_world_size=1` serves the trainer's data-parallel ranks.

    Args:
        train: The loader to train on.
        val: One from `Loader.for_evaluation`, or a list of them; and likewise `test`.

    Raises:
        ValueError: A loader has other ranks than the trainer, or one to evaluate on is not from `for_evaluation`.
    """

    def __init__(self, train: Loader | None = None, val: Evaluation = None, test: Evaluation = None) -> None:
        super().__init__()
        if not isinstance(train, Loader | None):
            raise ArgumentTypeError("train must be a tokpack.Loader")
        self.train = train
        self._training = None if train is None else TrainingBatches(Feed(train))
        self.val = _evaluation_loaders("val", val)
        self.test = _evaluation_loaders("test", test)

    def __repr__(self) -> str:
        loaders = {"train": self.train, "val": self.val, "test": self.test}
        given = [f"{name}={loader!r}" for name, loader in loaders.items() if loader not in (None, [])]
        return f"{type(self).__name__}({', '.join(given)})"

    def train_dataloader(self) -> TrainingBatches:
        """Returns the batches to train on."""
        if self.train is None or self._training is None:
            raise ArgumentError("this DataModule has no loader to train on. Pass one as train")
        if self.trainer is not None:
            self._training.follow(self.trainer, self._feed(self.train))
        return self._training

    def val_dataloader(self) -> list[Batches]:
        """Returns the batches of each validation loader."""
        return [Batches(self._feed(loader)) for loader in self.val]

    def test_dataloader(self) -> list[Batches]:
        """Returns the batches of each test loader."""
        return [Batches(self._feed(loader)) for loader in self.test]

    def _feed(self, loader: Loader) -> Feed:
        """Returns a feed for the trainer's ranks. Raises `ValueError` if the loader was made for other ones."""
        if self.trainer is None:
            return Feed(loader)
        ranks = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        if (loader.dp_rank, loader.dp_world_size) not in [(0, 1), (ranks["rank"], ranks["num_replicas"])]:
            raise ArgumentError(
                f"the loader is for rank {loader.dp_rank} of {loader.dp_world_size}, but this is data-parallel rank "
                f"{ranks['rank']} of {ranks['num_replicas']}. With dp_rank=0, dp_world_size=1 it gets the trainer's"
            )
        return Feed(loader, ranks["rank"], ranks["num_replicas"])

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        """Moves a batch's tensors, and keeps its attributes."""
        if isinstance(batch, Batch):
            return with_attributes(batch, super().transfer_batch_to_device(dict(batch), device, dataloader_idx))
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def teardown(self, stage: str) -> None:
        """Warns if a resumed fit left the loader's batches untouched, and takes the trainer's epochs away again."""
        if stage == "fit" and self._training is not None and self.trainer is not None:
            self._training.trainer = self.trainer
            self._training.warn_if_never_begun()
            self._training.feed.end_training()

    def state_dict(self) -> Mapping[str, Any]:
        """Returns the training loader's state.

        Lightning also saves that itself, but drops it if `estimated_stepping_batches` is read.
        """
        return {} if self._training is None else self._training.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resumes the training loader. Raises `MismatchError` if the state is from other data."""
        if self._training is not None:
            self._training.load_state_dict(state_dict)


def _evaluation_loaders(name: str, given: Evaluation) -> list[Loader]:
    loaders = [] if given is None else list(given) if isinstance(given, Sequence) else [given]
    if not all(isinstance(loader, Loader) and Feed(loader).is_for_evaluation for loader in loaders):
        raise ArgumentError(
            f"{name} must come from Loader.for_evaluation, which gives every row each time, or be a list"
        )
    return loaders
