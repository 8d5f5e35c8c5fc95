"""Feeds torchtitan from a `Loader`."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import numpy as np

from .. import Batch, Loader, PackedDataset, Run, TokenStore
from .._pack.formats import IGNORE_INDEX, shift_left
from .._util.arguments import require
from .._util.frameworks import base_class
from .._util.tensors import as_tensors
from ..adapters import Feed, Stateful
from ..errors import ArgumentError
from ..options import StrPath
from .microbatches import Microbatches

_BaseDataLoader: Any = base_class("torchtitan.components.data.loader", "BaseDataLoader", extra="titan")
_BaseConfig: Any = base_class("torchtitan.components.data.loader", "BaseDataLoader.Config", extra="titan")

Source = PackedDataset | TokenStore | StrPath


def _mtp_module() -> Any:
    """Returns torchtitan's module for multi-token prediction, which version 0.4 has under DeepSeek."""
    common = "torchtitan.models.common.mtp"
    return require(common if find_spec(common) else "torchtitan.models.deepseek_v3.mtp", "titan")


class DataLoader(_BaseDataLoader):  # type: ignore[misc]
    """torchtitan's data loader for tokenized stores. It resumes on any number of ranks.

    Set `DataLoader.Config(data=...)` as the `dataloader` of a torchtitan configuration. A microbatch is
    `num_tokens_per_microbatch / max_context_length` packed rows, one after another. Each step of a `Run` is cut into
    such microbatches, so set `num_tokens_per_train_step` to the tokens of its steps.

    Raises:
        ValueError: Those lengths do not divide, a dataset has another length, or it has too many documents in a row.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(_BaseConfig):  # type: ignore[misc]
        """The data and its order. `weights`, `seed`, `shuffle` and `prefetch` are as for `Loader`."""

        data: Source | Mapping[str, Source] | Run
        """A store, its path or a `PackedDataset`, a dict of them by name, or a `Run`, which decides its own order."""
        weights: Mapping[str, float] | None = None
        seed: int = 0
        shuffle: bool = True
        repeat: bool = True
        """False gives one epoch, and fills its last microbatch with padding. torchtitan's validator sets it."""
        prefetch: int = 2
        packing: Mapping[str, Any] = field(default_factory=dict)
        """The options of `PackedDataset`, for the sources that are stores."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        tokenizer: Any = None,
        **unused: Any,
    ) -> None:
        self.max_num_documents: int | None = config.max_num_documents
        self._mtp_layers: int = config.num_mtp_layers
        options: dict[str, Any] = {
            "weights": config.weights,
            "dp_rank": dp_rank,
            "dp_world_size": dp_world_size,
            "seed": config.seed,
            "shuffle": config.shuffle,
            "prefetch": config.prefetch,
        }
        data: Any = config.data
        if isinstance(data, Run):
            if config.packing:
                raise ArgumentError("a Run does its own packing, so give it the options in `packing`")
        else:
            rows, rest = divmod(num_tokens_per_microbatch, max_context_length)
            if rest or not rows:
                raise ArgumentError(
                    f"the tokens of a microbatch, {num_tokens_per_microbatch}, must be a multiple of "
                    f"max_context_length {max_context_length}"
                )
            pack = functools.partial(self._packed, seq_len=max_context_length, rows=rows, packing=config.packing)
            data = {name: pack(source) for name, source in data.items()} if isinstance(data, Mapping) else pack(data)
            options |= {"global_batch_size": rows * dp_world_size, "epochs": None if config.repeat else 1}
        self.loader = Loader(data, **options)
        """Of datasets its steps are microbatches, since torchtitan does not say how many make one of its own."""

        feed = Feed(self.loader)
        feed.refuse_bad_answers()
        if feed.style.tree_mask:
            raise ArgumentError("torchtitan makes its own masks, so it cannot take rows with share_prefix")
        self._microbatches = Microbatches(feed, num_tokens_per_microbatch)
        if self.loader.run:
            self._microbatches.check_stages(max_context_length, self.max_num_documents)
        self._stateful = Stateful(self._microbatches.state, self._microbatches.resume)

    def _packed(self, source: Source, seq_len: int, rows: int, packing: Mapping[str, Any]) -> PackedDataset:
        """Returns a source as rows of which any `rows` together keep to `max_num_documents`."""
        limit = None if self.max_num_documents is None else self.max_num_documents // rows
        if limit == 0:
            raise ArgumentError(f"max_num_documents must be at least a microbatch's {rows} rows")
        if not isinstance(source, PackedDataset):
            options: dict[str, Any] = {"max_documents": limit} if limit else {}
            source = PackedDataset(source, seq_len, **{**options, **packing})
        if source.seq_len != seq_len:
            raise ArgumentError(f"a dataset has seq_len {source.seq_len}, but max_context_length is {seq_len}")
        if limit and source.separate_documents and np.diff(source.plan.offsets).max(initial=0) > limit:
            raise ArgumentError(f"under this max_num_documents a row may have {limit} documents. Set max_documents")
        return source

    def __repr__(self) -> str:
        return f"<DataLoader for torchtitan, from {self.loader!r}>"

    def __iter__(self) -> Iterator[Any]:
        """Yields a `TokenizedTrainingMicrobatch` for each batch of the loader."""
        return map(self._microbatch, self._microbatches)

    def _microbatch(self, batch: Batch) -> Any:
        """Converts a batch to torchtitan's: flat tensors, with the labels shifted and the targets counted."""
        input_ids, labels, positions = batch.rows.arrays
        # torchtitan allows one segment of padding for each row.
        into_padding = np.arange(batch.rows.seq_len) - batch.rows.ends[:, None]
        arrays = {
            "input": input_ids,
            "labels": shift_left(labels, IGNORE_INDEX),
            "positions": np.where(into_padding < 0, positions, into_padding),
            "padding_mask": ~batch.is_token(),
        }
        fields = as_tensors({name: array.ravel() for name, array in arrays.items()})
        if require("torch", "titan").accelerator.is_available():
            fields = {name: tensor.pin_memory() for name, tensor in fields.items()}

        loss_counts, routing_counts = _mtp_module().get_mtp_token_counts(
            target_mask=fields["labels"] != IGNORE_INDEX,
            positions=fields["positions"],
            padding_mask=fields["padding_mask"],
            num_mtp_layers=self._mtp_layers,
        )
        return require("torchtitan.components.data.types", "titan").TokenizedTrainingMicrobatch(
            **fields,
            loss_token_counts=loss_counts if self._mtp_layers else loss_counts[0],
            routing_token_counts=routing_counts,
        )

    def state_dict(self) -> dict[str, str]:
        """Returns the loader's state, in the form that `torch.distributed.checkpoint` keeps whole."""
        return self._stateful.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resumes that run. An empty state, as a seed checkpoint has, changes nothing."""
        if state_dict:
            self._stateful.load_state_dict(state_dict)
