"""Kahneman-Tversky optimization, on answers that are each labelled as good or bad."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import Batch, Loader, PackedDataset, TokenStore
from .._util.arrays import Int64Array
from .._util.tensors import to_device_of
from ..errors import ArgumentError
from .feedback import ReferenceTrainer, torch

LOSS_TYPES = ("kto", "apo_zero_unpaired")


class KTOTrainer(ReferenceTrainer):
    """Trains a language model on labelled answers, with the losses and the names of TRL's `KTOTrainer`.

    It is an `hf.Trainer`, and takes that class's arguments. Each setting below may also be an attribute of `args`, as
    in `trl.KTOConfig`. `compute_metrics` gets each answer's reward.

    The KL divergence from the reference is estimated on each micro-batch of all ranks, with each prompt given the
    answer to another one. Where a micro-batch has no other prompt, that answer comes from elsewhere in the data.

    Args:
        ref_model: The frozen reference. By default the model as it was given. Under PEFT, its base is not copied.
        peft_config: Has PEFT add this adapter to the model.

    Keyword Args:
        beta: How near to the reference the model is held. By default 0.1.
        loss_type: `"kto"`, or `"apo_zero_unpaired"`, which needs no KL.
        desirable_weight: The weight of a good answer's loss. By default 1.
        undesirable_weight: That of a bad answer's. By default 1.
        router_aux_loss_coef: The weight of an expert model's auxiliary loss. By default the model's own.
        disable_dropout: By default True.
    """

    SHAPE = "unpaired"
    DEFAULTS = MappingProxyType(
        {
            "beta": 0.1,
            "loss_type": "kto",
            "desirable_weight": 1.0,
            "undesirable_weight": 1.0,
            "router_aux_loss_coef": None,
        }
    )

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: Any = None,
        *arguments: Any,
        peft_config: Any = None,
        **keywords: Any,
    ) -> None:
        super().__init__(model, ref_model, args, *arguments, peft_config=peft_config, **keywords)
        if self.settings["loss_type"] not in LOSS_TYPES:
            raise ArgumentError(f"loss_type takes {' or '.join(LOSS_TYPES)}, not {self.settings['loss_type']!r}")

    def check_data(self, store: TokenStore) -> None:
        """Raises `ValueError` unless each answer has a label that can only mean good or bad."""
        super().check_data(store)
        if "label" not in store.columns:
            raise self._other_shape()
        labels = store.column("label")
        if len(wrong := np.flatnonzero(~(np.ma.equal(labels, 0) | np.ma.equal(labels, 1)).filled(False))):
            raise ArgumentError(
                f"document {wrong[0]} has the label {labels[wrong[:1]].tolist()[0]!r}. "
                'Give each answer True or False, as in store.with_column("label", scores > 0)'
            )

    def losses(self, model: Any, batch: Batch) -> tuple[Any, Any]:
        """Returns each answer's loss and reward."""
        beta = self.settings["beta"]
        reference = self.reference_log_probs(batch)
        kl = self._kl(batch) if self.settings["loss_type"] == "kto" else reference.new_zeros(())
        policy, auxiliary = self.policy_log_probs(model, batch)
        rewards = beta * (policy - reference)
        is_good = to_device_of(rewards, batch.column("label").filled(False).astype(bool))
        losses = torch.where(
            is_good,
            self.settings["desirable_weight"] * (beta * kl - rewards).sigmoid(),
            self.settings["undesirable_weight"] * (rewards - beta * kl).sigmoid(),
        )
        for side, is_own in ("chosen", is_good), ("rejected", ~is_good):
            self.note({f"rewards/{side}": rewards[is_own], f"logps/{side}": policy[is_own]})
        self.note({"kl": kl})
        return losses + auxiliary, rewards

    def summary(self, figures: Mapping[str, tuple[float, float, float]]) -> dict[str, float]:
        """Returns the means, and the margin between those of the rewards."""
        means = super().summary(figures)
        if {"rewards/chosen", "rewards/rejected"} <= means.keys():
            means["rewards/margins"] = means["rewards/chosen"] - means["rewards/rejected"]
        return means

    def _stores_in_use(self) -> Mapping[str, TokenStore]:
        is_evaluating = not self.model.training and self._evaluated_batches is not None
        batches: Any = self._evaluated_batches if is_evaluating else self._training_batches
        stores: Mapping[str, TokenStore] = batches.feed.stores
        return stores

    def _kl(self, batch: Batch) -> Any:
        # A rank that has only padding runs its batch all the same, since under FSDP the others would wait for it.
        others = mismatched(batch, self._stores_in_use()) if len(batch.documents) else batch
        ratios = self.frozen_log_probs(self.model, others) - self.reference_log_probs(others)
        summed, count = self.accelerator.reduce(torch.stack([ratios.sum(), ratios.new_tensor(len(ratios))]), "sum")
        return (summed / count.clamp(min=1)).clamp(min=0)


class Exchange(NamedTuple):
    """One document, cut at its first target."""

    prompt: Int64Array
    answer: Int64Array
    is_trained: NDArray[np.bool_]
    """For each token of the answer."""

    @classmethod
    def of(cls, store: TokenStore, index: int) -> "Exchange":
        ids, mask = store[index], store.loss_mask(index)
        first = int(mask[1:].argmax()) + 1 if mask[1:].any() else len(ids)
        return cls(ids[:first], ids[first:], mask[first:])


def mismatched(batch: Batch, stores: Mapping[str, TokenStore]) -> Batch:
    """Returns a batch in which each prompt has the answer of the nearest segment before it that has another prompt."""
    places = [(stores[name or ""], index) for name, index in zip(batch.sources, batch.documents.tolist(), strict=True)]
    exchanges = [Exchange.of(*place) for place in places]

    def candidates(at: int) -> Iterator[Exchange]:
        yield from (exchanges[at - back] for back in range(1, len(exchanges)))
        # The answers to one prompt are often neighbours in the store, so the search goes in growing strides.
        store, index = places[at]
        yield from (Exchange.of(store, (index - 2**power) % len(store)) for power in range(len(store).bit_length()))

    seq_len = batch.rows.seq_len
    sequences, masks = [], []
    for at, own in enumerate(exchanges):
        others = (
            other for other in candidates(at) if len(other.answer) and not np.array_equal(other.prompt, own.prompt)
        )
        if (other := next(others, None)) is None:
            raise ArgumentError(
                "KTO estimates its KL from the answers to other prompts, and finds none. "
                'Pass loss_type="apo_zero_unpaired"'
            )
        prompt = own.prompt[: seq_len - 1]
        sequences.append(np.concatenate([prompt, other.answer])[:seq_len])
        masks.append(np.concatenate([np.zeros(len(prompt), bool), other.is_trained])[:seq_len])

    rows = PackedDataset(
        TokenStore.from_tokens(sequences, loss_masks=masks),
        seq_len,
        share_prefix=batch.style.tree_mask is not None,
        max_documents=None if batch.style.has_boundaries else 1,
    )
    mask = batch.style.tree_mask or "dense"
    found: Batch = next(
        iter(Loader(rows, global_batch_size=len(rows), dp_rank=0, dp_world_size=1, mask=mask, prefetch=0))
    )
    return found
