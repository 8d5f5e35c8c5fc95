"""A reward model's training on pairs."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from .. import Batch
from .feedback import FeedbackTrainer, torch
from .scores import rewards


class RewardTrainer(FeedbackTrainer):
    """Trains a decoder with one label on pairs, with the loss and the names of TRL's `RewardTrainer`.

    It is an `hf.Trainer`, and takes that class's arguments. Each setting below may also be an attribute of `args`, as
    in `trl.RewardConfig`. The data's column `margin`, if it has one, is how far the chosen side is to lead.
    `compute_metrics` gets each pair's difference of rewards.

    Args:
        peft_config: Has PEFT add this adapter to the model.

    Keyword Args:
        center_rewards_coefficient: The weight of a further loss that keeps the rewards around 0.
        disable_dropout: By default True.
    """

    SHAPE = "preference"
    DEFAULTS = MappingProxyType({"center_rewards_coefficient": None})

    def __init__(self, model: Any, args: Any = None, *arguments: Any, peft_config: Any = None, **keywords: Any) -> None:
        super().__init__(model, args, *arguments, peft_config=peft_config, **keywords)

    def losses(self, model: Any, batch: Batch) -> tuple[Any, Any]:
        """Returns each pair's loss and difference of rewards."""
        # The model is already prepared and checked, unless it was asked not to be.
        scores = rewards(model, batch, prepare=False, check_separation=False)
        chosen, rejected = scores[::2], scores[1::2]
        has_margins = "margin" in batch.columns
        wanted = scores.new_tensor(batch.column("margin").filled(0)[::2].astype(float)) if has_margins else 0
        losses = -torch.nn.functional.logsigmoid(chosen - rejected - wanted)
        if coefficient := self.settings["center_rewards_coefficient"]:
            losses = losses + coefficient * (chosen + rejected) ** 2
        self.note({"accuracy": chosen > rejected, "margin": chosen - rejected, "mean_reward": scores})
        return losses, chosen - rejected

    def summary(self, figures: Mapping[str, tuple[float, float, float]]) -> dict[str, float]:
        """Returns the means, and the least and the greatest reward."""
        logs = super().summary(figures)
        if "mean_reward" in figures:
            _, logs["min_reward"], logs["max_reward"] = figures["mean_reward"]
        return logs
