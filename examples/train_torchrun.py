"""A plain PyTorch loop that resumes exactly, on any number of ranks.

torchrun --nproc-per-node 2 examples/train_torchrun.py STORE CHECKPOINT STEPS
"""

import os
import sys

import tokpack
import torch
import torch.distributed as dist
from tiny_model import tiny_llama

store, checkpoint, steps = tokpack.open(sys.argv[1]), sys.argv[2], int(sys.argv[3])
dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
model = tiny_llama(store.vocab_size)
ddp = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
loader = tokpack.Loader(
    tokpack.PackedDataset(store, seq_len=128),
    global_batch_size=4,
    dp_rank=rank,
    dp_world_size=world_size,
    epochs=None,
    return_tensors="pt",
)
parts = {"model": model, "optimizer": optimizer, "loader": loader}
if os.path.exists(checkpoint):
    for name, state in torch.load(checkpoint).items():
        parts[name].load_state_dict(state)

for batch in loader:
    if batch.step >= steps:
        break
    loss = torch.zeros(())
    for micro_batch in batch.micro_batches(2):
        # Every trained token of the step weighs the same, whichever rank and micro-batch it is in.
        share = tokpack.hf.loss(ddp, micro_batch)
        share.backward()
        loss += share.detach() / world_size
    dist.all_reduce(loss)
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint + ".new")
        os.replace(checkpoint + ".new", checkpoint)
        print(f"step {batch.step} loss {loss:.6f}", flush=True)
dist.destroy_process_group()
