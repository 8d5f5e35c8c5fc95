"""A reward model on packed pairs, each with its prompt stored once.

torchrun --nproc-per-node 2 examples/train_reward.py STORE OUTPUT [STEPS]
"""

import sys

import tokpack
from tiny_model import tiny_reward_model
from tiny_run import tiny_run
from torch.nn.functional import logsigmoid


class RewardTrainer(tokpack.hf.Trainer):
    def __init__(self, model, use_margins=False, **keywords):
        super().__init__(model, **keywords)
        self.use_margins = use_margins

    def compute_loss(self, model, batch, return_outputs=False, num_items_in_batch=None):
        chosen, rejected = tokpack.hf.rewards(model, batch)[batch.pairs].unbind(dim=1)
        leads = chosen - rejected
        if self.use_margins:
            # Both sides of a pair have its margin.
            leads = leads - leads.new_tensor(batch.column("margin").filled(0)[::2])
        loss = self.share_of_step(-logsigmoid(leads), batch.global_pairs)
        return (loss, {"leads": leads}) if return_outputs else loss


if __name__ == "__main__":
    store = tokpack.open(sys.argv[1])
    model = tiny_reward_model(store.vocab_size)
    trainer = RewardTrainer(model, use_margins="margin" in store.columns, **tiny_run(store, share_prefix=True))
    trainer.train()
    trainer.accelerator.end_training()
