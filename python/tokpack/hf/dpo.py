"""Direct preference optimization, and the losses that take its place."""

from collections.abc import Callable
from types import MappingProxyType
from typing import Any, NamedTuple

from .. import Batch
from .._util.text import suggestion
from ..errors import ArgumentError
from .feedback import ReferenceTrainer, torch

logsigmoid = torch.nn.functional.logsigmoid


class Pairs(NamedTuple):
    """What a loss may look at. Each tensor has a value for each pair of a micro-batch."""

    chosen: Any
    """The reward of the chosen answer: `beta` times the log of its probability over the reference's."""
    rejected: Any
    margin_per_token: Any
    """The margin, with each reward divided by the targets of its answer."""
    chosen_loss: Any
    """The cross-entropy of the chosen answer, so weighted that the step's mean is that over all chosen targets."""
    beta: float
    label_smoothing: float
    discopop_tau: float

    @property
    def margin(self) -> Any:
        return self.chosen - self.rejected


def _robust(pairs: Pairs) -> Any:
    flip = pairs.label_smoothing
    return (flip * logsigmoid(-pairs.margin) - (1 - flip) * logsigmoid(pairs.margin)) / (1 - 2 * flip)


def _exo_pair(pairs: Pairs) -> Any:
    """The divergence of the model's preference from the smoothed label."""
    log_preference = logsigmoid(torch.stack([pairs.margin, -pairs.margin]))
    log_label = log_preference.new_tensor([[1 - pairs.label_smoothing], [pairs.label_smoothing]]).log()
    return (log_preference.exp() * (log_preference - log_label)).sum(dim=0)


def _discopop(pairs: Pairs) -> Any:
    return torch.lerp(-logsigmoid(pairs.margin), (-pairs.margin).exp(), (pairs.margin / pairs.discopop_tau).sigmoid())


LOSSES: dict[str, Callable[[Pairs], Any]] = {
    "sigmoid": lambda pairs: -logsigmoid(pairs.margin),
    "sigmoid_norm": lambda pairs: -logsigmoid(pairs.margin_per_token),
    "hinge": lambda pairs: (1 - pairs.margin).relu(),
    "ipo": lambda pairs: ((pairs.margin_per_token - 0.5) / pairs.beta) ** 2,
    "robust": _robust,
    "exo_pair": _exo_pair,
    "nca_pair": lambda pairs: -logsigmoid(pairs.chosen) - (logsigmoid(-pairs.chosen) + logsigmoid(-pairs.rejected)) / 2,
    "bco_pair": lambda pairs: -logsigmoid(pairs.chosen) - logsigmoid(-pairs.rejected),
    "sppo_hard": lambda pairs: ((pairs.chosen - 0.5) ** 2 + (pairs.rejected + 0.5) ** 2) / pairs.beta**2,
    "apo_zero": lambda pairs: (-pairs.chosen).sigmoid() + pairs.rejected.sigmoid(),
    "apo_down": lambda pairs: pairs.chosen.sigmoid() + (-pairs.margin).sigmoid(),
    "discopop": _discopop,
    "sft": lambda pairs: pairs.chosen_loss,
}


class DPOTrainer(ReferenceTrainer):
    """Trains a language model on pairs, with the losses and the names of TRL's `DPOTrainer`.

    It is an `hf.Trainer`, and takes that class's arguments. Each setting below may also be an attribute of `args`, as
    in `trl.DPOConfig`. `compute_metrics` gets each pair's margin of rewards.

    Args:
        ref_model: The frozen reference. By default the model as it was given. Under PEFT, its base is not copied.
        peft_config: Has PEFT add this adapter to the model.

    Keyword Args:
        beta: How near to the reference the model is held. By default 0.1.
        loss_type: `"sigmoid"`, another name that `docs/preference.md` lists, or several of them.
        loss_weights: A weight for each of those. By default 1.
        label_smoothing: For `"robust"` and `"exo_pair"`, the chance that a label is wrong.
        discopop_tau: For `"discopop"`. By default 0.05.
        router_aux_loss_coef: The weight of an expert model's auxiliary loss. By default the model's own.
        disable_dropout: By default True.
    """

    SHAPE = "preference"
    DEFAULTS = MappingProxyType(
        {
            "beta": 0.1,
            "loss_type": "sigmoid",
            "loss_weights": None,
            "label_smoothing": 0.0,
            "discopop_tau": 0.05,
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
        given = self.settings["loss_type"]
        names = [given] if isinstance(given, str) else list(given)
        for name in names:
            if name not in LOSSES:
                raise ArgumentError(f"loss_type takes {', '.join(LOSSES)}, not {name!r}{suggestion(str(name), LOSSES)}")
        weights = self.settings["loss_weights"] or [1.0] * len(names)
        if not names or len(weights) != len(names):
            raise ArgumentError("loss_type must name a loss, and loss_weights must have a weight for each")
        smoothing = self.settings["label_smoothing"]
        if not 0 <= smoothing < 0.5 or ("exo_pair" in names and not smoothing):
            raise ArgumentError('label_smoothing must be from 0 to below 0.5, and above 0 for "exo_pair"')
        if smoothing and not {"robust", "exo_pair"} & {*names}:
            raise ArgumentError('label_smoothing has no part in this loss. Leave it out, or pass loss_type="robust"')
        if not self.settings["beta"] > 0:
            raise ArgumentError(f"beta must be above 0, not {self.settings['beta']!r}")
        self._weighted_losses = [(LOSSES[name], weight) for name, weight in zip(names, weights, strict=True)]

    def losses(self, model: Any, batch: Batch) -> tuple[Any, Any]:
        """Returns each pair's loss and margin."""
        reference = self.reference_log_probs(batch)
        policy, auxiliary = self.policy_log_probs(model, batch)
        rewards = self.settings["beta"] * (policy - reference)
        per_token = rewards / batch.sum_by_segment(torch.ones_like(batch["labels"])).clamp(min=1).to(rewards.device)
        chosen_targets = int(batch.global_segment_targets[::2].sum())
        pairs = Pairs(
            chosen=rewards[::2],
            rejected=rewards[1::2],
            margin_per_token=per_token[::2] - per_token[1::2],
            chosen_loss=-policy[::2] * (batch.global_pairs / max(chosen_targets, 1)),
            **{name: self.settings[name] for name in ("beta", "label_smoothing", "discopop_tau")},
        )
        self.note(
            {
                "rewards/chosen": pairs.chosen,
                "rewards/rejected": pairs.rejected,
                "rewards/accuracies": pairs.margin > 0,
                "rewards/margins": pairs.margin,
                "logps/chosen": policy[::2],
                "logps/rejected": policy[1::2],
            }
        )
        return sum(weight * loss(pairs) for loss, weight in self._weighted_losses) + auxiliary, pairs.margin
