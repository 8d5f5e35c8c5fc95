"""One step on two ranks, in each of some ways. Each rank saves its results: sharded_ranks.py FOLDER WAY..."""

import functools
import itertools
import sys
from pathlib import Path

import tokpack
import torch
import torch.distributed as dist
import transformers
from architectures import SEQ_LEN, documents, loss_one_by_one, tiny_pretrained, with_gradients
from launching import exit_at_once, torchrun
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

HYBRIDS = ("qwen3_5_text", "jamba")
KINDS = ("qwen2", "gemma2", *HYBRIDS)
# With 12 rows in a step, the second rank has no target. With 4, each micro-batch has another number of them.
BATCH_SIZES = (4, 12)


def loaded(path, **sharding):
    options = {"distributed_config": transformers.DistributedConfig(**sharding)} if sharding else {}
    return transformers.AutoModelForCausalLM.from_pretrained(path, **options).train()


def fsdp(model, shards_the_head=False, checkpoints=False):
    mesh = init_device_mesh("cpu", (2,))
    if checkpoints:
        model.activation_checkpointing_enable()
    for module in [*model.model.layers, *[model.lm_head] * shards_the_head, model]:
        fully_shard(module, mesh=mesh)
    return model


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def weights_of(model):
    if hasattr(next(model.parameters()), "ds_id"):
        from deepspeed.runtime.zero import GatheredParameters

        with GatheredParameters(list(model.parameters())):
            return torch.cat([weight.detach().flatten() for weight in model.parameters()])
    return torch.cat([whole(weight.detach()).flatten() for weight in model.parameters()])


def loader(batch_size, is_data_parallel=True):
    ranks = {"dp_rank": dist.get_rank(), "dp_world_size": 2} if is_data_parallel else {"dp_rank": 0, "dp_world_size": 1}
    rows = tokpack.PackedDataset(documents(), SEQ_LEN)
    assert len(rows) in (3, 4)
    return tokpack.Loader(rows, global_batch_size=batch_size, epochs=1, **ranks)


def step_loss(model, batches, backward):
    total = torch.zeros(())
    for micro_batch in next(iter(batches)).micro_batches(1):
        loss = tokpack.hf.loss(model, micro_batch)
        backward(loss)
        total += loss.detach() / 2
    dist.all_reduce(total)
    return total[None]


def own_loop(model, batch_size, is_data_parallel=True):
    """Returns the step's loss and gradients, as one vector."""
    loss = step_loss(model, loader(batch_size, is_data_parallel), torch.Tensor.backward)
    return torch.cat([loss, *(whole(weight.grad).flatten() for weight in model.parameters())])


def zero_config(stage, micro_batches):
    return {
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**6},
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": micro_batches,
    }


def zero(stage, path, batch_size):
    """Returns the same under DeepSpeed. Plain SGD at a rate of 1 moves each weight by its gradient."""
    import deepspeed

    def backward(loss):
        engine.backward(loss, scale_wrt_gas=False)
        engine.step()

    model = loaded(path)
    before = weights_of(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=zero_config(stage, batch_size // 2))[0]
    return torch.cat([step_loss(engine, loader(batch_size), backward), before - weights_of(model)])


def trainer(model, batch_size, **further):
    """Returns the same under `hf.Trainer`."""
    before = weights_of(model)
    settings = {"per_device_train_batch_size": 1, "max_grad_norm": 0, "optim": "sgd", "learning_rate": 1}
    args = transformers.TrainingArguments(sys.argv[1], save_strategy="no", use_cpu=True, **settings, **further)
    trainer = tokpack.hf.Trainer(model, args, None, loader(batch_size))
    loss = trainer.train().training_loss
    assert not args.deepspeed or trainer.deepspeed.gradient_accumulation_steps() == batch_size // 2
    return torch.cat([torch.tensor([loss]), before - weights_of(model)])


WAYS = {
    "ddp": lambda path, size: own_loop(torch.nn.parallel.DistributedDataParallel(loaded(path)), size),
    "fsdp": lambda path, size: own_loop(fsdp(loaded(path)), size),
    "fsdp, head apart": lambda path, size: own_loop(fsdp(loaded(path), shards_the_head=True, checkpoints=True), size),
    "tensor parallel": lambda path, size: own_loop(loaded(path, tp_size=2), size, is_data_parallel=False),
    "trainer, ddp": lambda path, size: trainer(loaded(path), size),
    "trainer, fsdp": lambda path, size: trainer(loaded(path, fsdp_size=2), size),
    **{f"zero {stage}": functools.partial(zero, stage) for stage in (1, 2, 3)},
    "trainer, zero 3": lambda path, size: trainer(loaded(path), size, deepspeed=zero_config(3, "auto")),
}


def cases(ways):
    """Returns each way with each kind of model and size of batch."""
    # transformers' own tensor parallelism changes a hybrid's gradients, even for one document alone.
    left_out = [("tensor parallel", kind) for kind in HYBRIDS]
    return [case for case in itertools.product(ways, KINDS, BATCH_SIZES) if case[:2] not in left_out]


def results_of(ways, folder):
    """Runs two ranks. Returns what one process gets for each kind of model, and what each rank got in each case."""
    expected = {}
    for kind in KINDS:
        model = tiny_pretrained(kind, tie_word_embeddings=False, num_key_value_heads=2, vocab_size=256)
        model.save_pretrained(folder / kind)
        expected[kind] = with_gradients(model, loss_one_by_one(model, documents()))
    run = torchrun(2, __file__, folder, *ways)
    run.communicate(timeout=600)
    assert run.returncode == 0
    return expected, [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    results = {(way, kind, size): WAYS[way](folder / kind, size) for way, kind, size in cases(sys.argv[2:])}
    torch.save(results, folder / f"{dist.get_rank()}.pt")
    exit_at_once()
