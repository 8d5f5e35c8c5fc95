"""DPO on packed pairs, each with its prompt stored once.

torchrun --nproc-per-node 2 examples/train_dpo.py STORE OUTPUT [STEPS]
"""

import copy
import sys

import tokpack
import torch
from tiny_model import tiny_llama
from tiny_run import tiny_run
from torch.nn.functional import logsigmoid


class DpoTrainer(tokpack.hf.Trainer):
    def __init__(self, model, reference, beta=0.1, **keywords):
        super().__init__(model, **keywords)
        self.reference = reference.to(self.args.device).eval()
        self.beta = beta

    def compute_loss(self, model, batch, return_outputs=False, num_items_in_batch=None):
        # Under mixed precision, the reference must round as the model does.
        with torch.no_grad(), self.accelerator.autocast():
            reference_log_probs = tokpack.hf.log_probs(self.reference, batch)
        rewards = self.beta * (tokpack.hf.log_probs(model, batch) - reference_log_probs)
        chosen, rejected = rewards[batch.pairs].unbind(dim=1)
        loss = self.share_of_step(-logsigmoid(chosen - rejected), batch.global_pairs)
        return (loss, {"leads": chosen - rejected}) if return_outputs else loss


if __name__ == "__main__":
    store = tokpack.open(sys.argv[1])
    model = tiny_llama(store.vocab_size)
    trainer = DpoTrainer(model, copy.deepcopy(model), **tiny_run(store, share_prefix=True))
    trainer.train()
    trainer.accelerator.end_training()
