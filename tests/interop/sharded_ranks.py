"""One step on two ranks under each kind of parallelism. Each saves its results: sharded_ranks.py MODELS OUTPUT"""

import sys
from pathlib import Path

import tokpack
import torch
import torch.distributed as dist
import transformers
from architectures import SEQ_LEN, documents
from launching import exit_at_once
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

# With 12 rows in a step, the second rank has no target. With 4, each has a different number in each micro-batch.
BATCH_SIZES = (4, 12)


def ddp(path):
    model = transformers.AutoModelForCausalLM.from_pretrained(path).train()
    return torch.nn.parallel.DistributedDataParallel(model)


def fsdp(path, shards_the_head=False, checkpoints=False):
    model = transformers.AutoModelForCausalLM.from_pretrained(path).train()
    mesh = init_device_mesh("cpu", (2,))
    if checkpoints:
        model.activation_checkpointing_enable()
    for module in [*model.model.layers, *[model.lm_head] * shards_the_head, model]:
        fully_shard(module, mesh=mesh)
    return model


def tensor_parallel(path):
    config = transformers.DistributedConfig(tp_size=2)
    return transformers.AutoModelForCausalLM.from_pretrained(path, distributed_config=config).train()


WAYS = {
    "ddp": ddp,
    "fsdp": fsdp,
    "fsdp with the head apart and checkpointing": lambda path: fsdp(path, shards_the_head=True, checkpoints=True),
    "tensor parallel": tensor_parallel,
}


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def loader(batch_size, is_data_parallel=True):
    ranks = {"dp_rank": dist.get_rank(), "dp_world_size": 2} if is_data_parallel else {"dp_rank": 0, "dp_world_size": 1}
    rows = tokpack.PackedDataset(documents(), SEQ_LEN)
    return tokpack.Loader(rows, global_batch_size=batch_size, epochs=1, drop_last=False, **ranks)


def own_loop(way, path, batch_size):
    """Returns the step's loss and gradients, as one vector."""
    model = WAYS[way](path)
    total = torch.zeros(())
    for micro_batch in next(iter(loader(batch_size, way != "tensor parallel"))).micro_batches(1):
        loss = tokpack.hf.loss(model, micro_batch)
        loss.backward()
        total += loss.detach() / 2
    dist.all_reduce(total)
    return torch.cat([total[None], *(whole(weight.grad).flatten() for weight in model.parameters())])


def trainer(path, batch_size, output):
    """Returns the same under `hf.Trainer`."""

    class KeepGradients(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **unused):
            gradients.extend(whole(weight.grad).flatten().clone() for weight in model.parameters())

    gradients = []
    settings = {"per_device_train_batch_size": 1, "max_grad_norm": 0, "save_strategy": "no", "use_cpu": True}
    args = transformers.TrainingArguments(output, **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    loss = tokpack.hf.Trainer(model, args, None, loader(batch_size), callbacks=[KeepGradients()]).train().training_loss
    return torch.cat([torch.tensor([loss]), *gradients])


if __name__ == "__main__":
    models, output = map(Path, sys.argv[1:])
    dist.init_process_group("gloo")
    results = {}
    for path in sorted(models.iterdir()):
        for batch_size in BATCH_SIZES:
            for way in WAYS:
                if way != "tensor parallel" or path.name in ("qwen2", "gemma2"):
                    results[path.name, way, batch_size] = own_loop(way, path, batch_size)
            results[path.name, "trainer", batch_size] = trainer(path, batch_size, output)
    torch.save(results, output / f"{dist.get_rank()}.pt")
    exit_at_once()
