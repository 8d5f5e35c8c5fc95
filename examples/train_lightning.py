"""A blend under Lightning, with validation. Run it again, on any number of processes, and it resumes.

torchrun --nproc-per-node 2 examples/train_lightning.py STORE OUTPUT STEPS
"""

import os
import sys

import lightning
import tokpack
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from tiny_blend import tiny_blend
from tiny_model import tiny_llama


class LanguageModel(lightning.LightningModule):
    def __init__(self, vocab_size):
        super().__init__()
        self.model = tiny_llama(vocab_size)

    def training_step(self, batch, index):
        loss = tokpack.hf.loss(self.model, batch)
        self.print(f"step {batch.step} loss {self.trainer.strategy.reduce(loss.detach().clone()):.7f}", flush=True)
        return loss

    def validation_step(self, batch, index):
        loss = tokpack.hf.loss(self.model, batch)
        self.log("validation_loss", loss, batch_size=batch.global_targets, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


store, output, steps = tokpack.open(sys.argv[1]), sys.argv[2], int(sys.argv[3])
training, held_out = store.split([0.9, 0.1])
# The data module gives these loaders the trainer's ranks.
alone = {"dp_rank": 0, "dp_world_size": 1}
data = tokpack.lightning.DataModule(
    tiny_blend(training, **alone),
    val=tokpack.Loader.for_evaluation(tokpack.PackedDataset(held_out, seq_len=128), global_batch_size=4, **alone),
)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=int(os.environ.get("WORLD_SIZE", 1)),
    max_steps=steps,
    val_check_interval=5,
    callbacks=ModelCheckpoint(output, every_n_train_steps=5, save_last=True),
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(LanguageModel(store.vocab_size), data, ckpt_path="last")
