"""KTO on packed answers, each labelled as good or bad.

torchrun --nproc-per-node 2 examples/train_kto.py STORE OUTPUT [STEPS]
"""

import copy
import sys

import numpy as np
import tokpack
import torch
from tiny_model import tiny_llama
from tiny_run import tiny_run


def mismatched(batch):
    """Returns a batch in which each prompt has the reply of the segment before it."""
    ids, labels = batch["input_ids"].cpu().numpy(), batch["labels"].cpu().numpy()
    segment_ids = batch.segment_ids.cpu().numpy()
    prompts, replies = [], []
    for segment in range(len(batch.documents)):
        own = segment_ids == segment
        trained = np.flatnonzero(labels[own] != -100)
        prompts.append(ids[own][: trained[0]])
        replies.append(ids[own][trained[0] : trained[-1] + 1])
    joined = list(zip(prompts, replies[-1:] + replies[:-1], strict=True))
    store = tokpack.TokenStore.from_tokens(
        [np.concatenate([prompt, reply]) for prompt, reply in joined],
        loss_masks=[[False] * len(prompt) + [True] * len(reply) for prompt, reply in joined],
    )
    rows = tokpack.PackedDataset(store, seq_len=max(ids.shape[1], int(store.lengths.max())))
    return next(iter(tokpack.Loader(rows, global_batch_size=len(rows), dp_rank=0, dp_world_size=1)))


class KtoTrainer(tokpack.hf.Trainer):
    def __init__(self, model, reference, beta=0.1, good_weight=1.0, bad_weight=1.0, **keywords):
        super().__init__(model, **keywords)
        self.reference = reference.to(self.args.device).eval()
        self.beta = beta
        self.good_weight = good_weight
        self.bad_weight = bad_weight

    def log_ratios(self, model, batch):
        # Under mixed precision, the reference must round as the model does.
        with torch.no_grad(), self.accelerator.autocast():
            reference_log_probs = tokpack.hf.log_probs(self.reference, batch)
        return tokpack.hf.log_probs(model, batch) - reference_log_probs

    @torch.no_grad()
    def reference_point(self, batch):
        """Estimates the model's KL divergence from the reference, over this micro-batch on all ranks."""
        totals = torch.zeros(2, device=self.args.device)
        if len(batch.documents):
            # Without DDP's wrapper, which would wait for any rank that has only padding.
            ratios = self.log_ratios(self.model, mismatched(batch))
            totals += totals.new_tensor([ratios.sum(), len(ratios)])
        summed, count = self.accelerator.reduce(totals, "sum")
        return (summed / count.clamp(min=1)).clamp(min=0)

    def compute_loss(self, model, batch, return_outputs=False, num_items_in_batch=None):
        reference_point = self.reference_point(batch)
        gains = self.beta * (self.log_ratios(model, batch) - reference_point)
        is_good = torch.as_tensor(batch.column("label").data, device=gains.device)
        losses = torch.where(is_good, self.good_weight * torch.sigmoid(-gains), self.bad_weight * torch.sigmoid(gains))
        loss = self.share_of_step(losses, batch.global_segments)
        return (loss, {}) if return_outputs else loss


if __name__ == "__main__":
    store = tokpack.open(sys.argv[1])
    model = tiny_llama(store.vocab_size)
    trainer = KtoTrainer(model, copy.deepcopy(model), **tiny_run(store))
    trainer.train()
    trainer.accelerator.end_training()
