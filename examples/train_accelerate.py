"""A blend under Accelerate. Run it again, on any number of processes, and it resumes.

torchrun --nproc-per-node 2 examples/train_accelerate.py STORE OUTPUT STEPS
"""

import os
import sys

import tokpack
import torch
from accelerate import Accelerator
from tiny_blend import tiny_blend
from tiny_model import tiny_llama

store, output, steps = tokpack.open(sys.argv[1]), sys.argv[2], int(sys.argv[3])
accelerator = Accelerator(cpu=True)
model = tiny_llama(store.vocab_size)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3))

# The loader is already this rank's, so it needs no DataLoader and no `prepare`.
loader = tiny_blend(store, dp_rank=accelerator.process_index, dp_world_size=accelerator.num_processes)
accelerator.register_for_checkpointing(loader)
if os.path.exists(output):
    accelerator.load_state(output)

for batch in loader:
    if batch.step >= steps:
        break
    share = tokpack.hf.loss(model, batch)
    accelerator.backward(share)
    optimizer.step()
    optimizer.zero_grad()
    loss = accelerator.reduce(share.detach(), "mean")
    accelerator.print(f"step {batch.step} loss {loss:.7f}", flush=True)
    if loader.step % 5 == 0:
        accelerator.save_state(output)
accelerator.end_training()
