"""Distillation from a teacher's top logits, which are stored once beside their tokens.

python examples/train_distill.py STORE OUTPUT [STEPS]
"""

import sys
from pathlib import Path

import tokpack
import torch
from tiny_model import tiny_llama, tiny_teacher
from tiny_run import tiny_run

TOP = 8


@torch.no_grad()
def with_top_logits(store, teacher):
    """Gives each token the teacher's likeliest ids for its place, and their logits."""
    top_ids, top_logits = [None] * len(store), [None] * len(store)
    rows = tokpack.PackedDataset(store, seq_len=int(store.lengths.max()))
    for batch in tokpack.Loader.for_evaluation(rows, global_batch_size=8, return_tensors="pt"):
        # The logits at one token predict the next, and a column is aligned with the token that is predicted.
        top = teacher(**batch).logits.roll(1, dims=1).topk(TOP)
        for document, ids, logits in zip(
            batch.documents, batch.unpack(top.indices), batch.unpack(top.values), strict=True
        ):
            top_ids[document], top_logits[document] = ids.int(), logits.half()
    return store.with_token_column("top_ids", top_ids).with_token_column("top_logits", top_logits)


class DistillationTrainer(tokpack.hf.Trainer):
    def compute_loss(self, model, batch, return_outputs=False, num_items_in_batch=None):
        is_target = batch.pop("labels").roll(-1, dims=1) != -100
        top_ids, top_logits = (batch.token_column(name, shifted=True)[is_target] for name in ("top_ids", "top_logits"))
        student = model(**batch).logits[is_target].log_softmax(-1).gather(1, top_ids.long())
        teacher = top_logits.float().log_softmax(-1)
        loss = self.share_of_step((teacher.exp() * (teacher - student)).sum(-1), batch.global_targets)
        return (loss, {}) if return_outputs else loss


store = tokpack.open(sys.argv[1])
teacher = tokpack.hf.prepare(tiny_teacher(store.vocab_size).eval())
stored = with_top_logits(store, teacher).save(Path(sys.argv[2], "with-top-logits"), overwrite=True)
DistillationTrainer(tiny_llama(store.vocab_size), **tiny_run(stored, share_prefix=True)).train()
