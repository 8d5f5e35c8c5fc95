"""Cuts the steps of a `Run` into torchtitan's microbatches."""

from collections.abc import Iterator, Mapping
from typing import Any

from .._load.batch import Batch
from .._load.loader import Loader
from .._run.run import Run
from .._store.pairs import bad_answers, refuse_plain_loss
from .._util.stateful import Stateful
from ..errors import ArgumentError


class RunMicrobatches:
    """A run's batches in parts of `tokens` each, which at a greater length have fewer rows."""

    def __init__(self, loader: Loader, run: Run, tokens: int) -> None:
        self._loader = loader
        self._run = run
        self._tokens = tokens
        self._step_tokens = {shape.seq_len * shape.batch_size for shape in loader._schedule.shapes}
        self._is_within_a_step = False

    def check(self, max_context_length: int, max_num_documents: int | None) -> None:
        """Raises `ValueError` for a run that torchtitan cannot follow."""
        if self._run._options["share_prefix"]:
            raise ArgumentError("torchtitan makes its own masks, so it cannot take rows with share_prefix")
        for store in self._run.sources.values():
            refuse_plain_loss(bad_answers(store._native))
        if len(self._step_tokens) > 1:
            raise ArgumentError(
                f"torchtitan's steps all have the same tokens, and the stages have {sorted(self._step_tokens)}. "
                "Give each stage the same seq_len times global_batch_size"
            )
        if max(self._step_tokens) % (self._tokens * self._loader.dp_world_size):
            raise ArgumentError(
                f"one microbatch of {self._tokens:,} tokens on each of {self._loader.dp_world_size} ranks must divide "
                f"the run's steps of {max(self._step_tokens):,}"
            )
        for shape in self._loader._schedule.shapes:
            if shape.seq_len > max_context_length or self._tokens % shape.seq_len:
                raise ArgumentError(
                    f"a stage's seq_len {shape.seq_len} must divide a microbatch's {self._tokens} tokens, and be at "
                    f"most max_context_length {max_context_length}"
                )
            if max_num_documents is not None:
                self._check_documents(max_num_documents // (self._tokens // shape.seq_len))

    def _check_documents(self, limit: int) -> None:
        options = self._run._options
        in_a_row = options["max_documents"] if options["separate_documents"] else 1
        if in_a_row is None or in_a_row > limit:
            raise ArgumentError(
                f"under this max_num_documents a row may have {limit} documents. Give the Run max_documents"
            )

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._loader:
            parts = batch.micro_batches(self._tokens // batch._rows.seq_len)
            for part in parts:
                self._is_within_a_step = part is not parts[-1]
                yield part

    def stateful(self) -> Stateful:
        return Stateful(self._state, self._load, key="state")

    def _state(self) -> Any:
        if self._is_within_a_step:
            raise ArgumentError(
                "a checkpoint falls within one of the run's steps, so torchtitan's are not the same. "
                f"Set num_tokens_per_train_step to {max(self._step_tokens):,}"
            )
        return self._loader.state_dict()

    def _load(self, state: Mapping[str, Any]) -> None:
        self._loader._resume(state)
        self._is_within_a_step = False
