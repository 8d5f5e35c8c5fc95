"""For transformers' models and `Trainer`, and PyTorch's `DataLoader`."""

from typing import TYPE_CHECKING, Any

from .collator import Collator
from .preparation import prepare
from .scores import log_probs, rewards
from .separation import check_separation
from .step_loss import loss

# Without Trainer, so that `import *` does not import transformers.
__all__ = ["Collator", "check_separation", "log_probs", "loss", "prepare", "rewards"]

if TYPE_CHECKING:
    from .trainer import Trainer as Trainer
else:

    def __getattr__(name: str) -> Any:
        if name != "Trainer":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # It imports transformers, which takes seconds.
        from .trainer import Trainer

        return Trainer
