"""A blend under torch.distributed.checkpoint. It resumes with other ranks, weights and batch size.

torchrun --nproc-per-node 2 examples/train_dcp.py STORE OUTPUT STEPS [WEB_WEIGHT GLOBAL_BATCH_SIZE]
"""

import os
import sys

import tokpack
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from tiny_blend import tiny_blend
from tiny_model import tiny_llama
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

store, output, steps = tokpack.open(sys.argv[1]), sys.argv[2], int(sys.argv[3])
mix = {"web_weight": float(sys.argv[4]), "global_batch_size": int(sys.argv[5])} if len(sys.argv) > 4 else {}
dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
model = torch.nn.parallel.DistributedDataParallel(tiny_llama(store.vocab_size))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
loader = tiny_blend(store, dp_rank=rank, dp_world_size=world_size, **mix)


def everything():
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state, "loader": loader.stateful()}


# This also sets up the optimizer's state, which a checkpoint is then loaded into.
state = everything()
if os.path.exists(output):
    dcp.load(state, checkpoint_id=output)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

for batch in loader:
    if batch.step >= steps:
        break
    share = tokpack.hf.loss(model, batch)
    share.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss = share.detach() / world_size
    dist.all_reduce(loss)
    if rank == 0:
        print(f"step {batch.step} loss {loss:.7f}", flush=True)
    if loader.step % 5 == 0:
        dcp.save(everything(), checkpoint_id=output)
dist.destroy_process_group()
