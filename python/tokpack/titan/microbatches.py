"""Cuts the steps of a loader into torchtitan's microbatches."""

from collections.abc import Iterator, Mapping
from typing import Any

from .. import Batch
from ..adapters import Feed
from ..errors import ArgumentError


class Microbatches:
    """A loader's batches in parts of `tokens` each, which at a greater length have fewer rows."""

    def __init__(self, feed: Feed, tokens: int) -> None:
        self._feed = feed
        self._tokens = tokens
        self._step_tokens = {stage.seq_len * stage.batch_size for stage in feed.stages}
        self._is_within_a_step = False

    def check_stages(self, max_context_length: int, max_num_documents: int | None) -> None:
        """Raises `ValueError` for a run that torchtitan cannot follow."""
        feed = self._feed
        if len(self._step_tokens) > 1:
            raise ArgumentError(
                f"torchtitan's steps all have the same tokens, and the stages have {sorted(self._step_tokens)}. "
                "Give each stage the same seq_len times global_batch_size"
            )
        if max(self._step_tokens) % (self._tokens * feed.dp_world_size):
            raise ArgumentError(
                f"one microbatch of {self._tokens:,} tokens on each of {feed.dp_world_size} ranks must divide "
                f"the run's steps of {max(self._step_tokens):,}"
            )
        for stage in feed.stages:
            if stage.seq_len > max_context_length or self._tokens % stage.seq_len:
                raise ArgumentError(
                    f"a stage's seq_len {stage.seq_len} must divide a microbatch's {self._tokens} tokens, and be at "
                    f"most max_context_length {max_context_length}"
                )
            limit = None if max_num_documents is None else max_num_documents // (self._tokens // stage.seq_len)
            if limit is not None and (feed.max_documents is None or feed.max_documents > limit):
                raise ArgumentError(
                    f"under this max_num_documents a row may have {limit} documents. Give the Run max_documents"
                )

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._feed.batches():
            is_one_part = batch.rows.arrays[0].size == self._tokens
            parts = [batch] if is_one_part else batch.micro_batches(self._tokens // batch.rows.seq_len)
            for part in parts:
                self._is_within_a_step = part is not parts[-1]
                yield part

    def state(self) -> Any:
        """Returns the loader's state. Raises `ValueError` between two parts of one step."""
        if self._is_within_a_step:
            raise ArgumentError(
                "a checkpoint falls within one of the run's steps, so torchtitan's are not the same. "
                f"Set num_tokens_per_train_step to {max(self._step_tokens):,}"
            )
        return self._feed.loader.state_dict()

    def resume(self, state: Mapping[str, Any]) -> None:
        self._feed.resume(state)
        self._is_within_a_step = False
