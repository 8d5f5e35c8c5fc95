"""Real tokens a second and peak memory of fine-tuning, beside TRL.

On a GPU the model has the shape of Qwen3-0.6B, in bfloat16. On a CPU it is small and in float32, the chats are a
quarter as long, and Liger is left out. The weights are random, and padding is not counted. Each run is a new process.
"""

import argparse
import inspect
import json
import resource
import statistics
import sys
import tempfile
import time
from typing import Any, NamedTuple

import datasets
import numpy as np
import tokenizers
import tokpack
import torch
import transformers
import trl
from measure import CommandFailed, Ratio, check, in_turn, print_table, run_process

HAS_GPU = torch.cuda.is_available()
PAD_ID = 0
WARM_STEPS, TIMED_STEPS = 3, 8
CHECKED_CHATS = 4
GPU_MODEL = {"vocab_size": 151_936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
GPU_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
CPU_MODEL = {"vocab_size": 8192, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6}
CPU_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
MODEL = GPU_MODEL | GPU_HEADS if HAS_GPU else CPU_MODEL | CPU_HEADS
SHRINK = 1 if HAS_GPU else 4
SEQ_LEN = 4096 // SHRINK
PACKED_ROWS = 4


class Workload(NamedTuple):
    """Chats whose lengths are lognormal, and whose last part is trained."""

    mean: float
    sigma: float
    trained_share: float


WORKLOADS = {"chats": Workload(6.4, 0.8, 0.5), "short answers": Workload(5.5, 1.1, 0.2)}


class Case(NamedTuple):
    trainer: str
    has_liger: bool = False
    seq_len: int = SEQ_LEN


CASES = {
    "TRL, padded (its default)": Case("padded"),
    "TRL, packed": Case("packed"),
    "tokpack": Case("tokpack"),
    "tokpack, rows 8 times as long": Case("tokpack", seq_len=8 * SEQ_LEN),
}
if HAS_GPU:
    CASES |= {f"{name}, with Liger": case._replace(has_liger=True) for name, case in CASES.items()}


def chats(workload: Workload, count: int) -> tuple[list[Any], list[Any]]:
    """Returns the ids and the loss masks."""
    random = np.random.default_rng(0)
    lengths = (random.lognormal(workload.mean, workload.sigma, count).clip(32, 4096) / SHRINK).astype(int)
    ids = [random.integers(2, MODEL["vocab_size"], length) for length in lengths]
    return ids, [np.arange(length) >= length * (1 - workload.trained_share) for length in lengths]


def new_model(attention: str = "sdpa", **changes: Any) -> Any:
    torch.manual_seed(0)
    config = transformers.Qwen3Config(tie_word_embeddings=True, attn_implementation=attention, **MODEL | changes)
    model = transformers.Qwen3ForCausalLM(config)
    return model.to("cuda", torch.bfloat16) if HAS_GPU else model


def attend_within_bounds(module: Any, query: Any, key: Any, value: Any, mask: Any, **fields: Any) -> tuple[Any, None]:
    """Gives TRL's packed rows the kernel that tokpack uses on this machine, in place of flash-attn."""
    bounds = fields["cu_seq_lens_q"]
    rows = len(query)
    query, key, value = (each.transpose(1, 2).flatten(0, 1) for each in (query, key, value))
    if HAS_GPU:
        from torch.nn.attention.varlen import varlen_attn

        grouping = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
        extent = bounds, bounds, fields["max_length_q"], fields["max_length_k"]
        return varlen_attn(query, key, value, *extent, window_size=(-1, 0), **grouping).unflatten(0, (rows, -1)), None
    lengths = [length for length in bounds.diff().tolist() if length]
    by_document = zip(*(each.transpose(0, 1)[None].split(lengths, 2) for each in (query, key, value)), strict=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    outputs = torch.cat([attend(*each, is_causal=True, enable_gqa=True) for each in by_document], 2)
    return outputs[0].transpose(0, 1).unflatten(0, (rows, -1)), None


def trl_trainer(case: Case, ids: list[Any], masks: list[Any], settings: dict[str, Any]) -> Any:
    is_packed = case.trainer == "packed"
    transformers.AttentionInterface.register("within_bounds", attend_within_bounds)
    labels = [np.where(mask, own, -100) for own, mask in zip(ids, masks, strict=True)]
    table = datasets.Dataset.from_dict({"input_ids": ids, "labels": labels})
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": PAD_ID, "<eos>": 1}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="<pad>", eos_token="<eos>")
    rows = PACKED_ROWS if is_packed else 8
    config = trl.SFTConfig(max_length=SEQ_LEN, packing=is_packed, per_device_train_batch_size=rows, **settings)
    data = {"train_dataset": table, "eval_dataset": table.select(range(CHECKED_CHATS))}
    return trl.SFTTrainer(
        new_model("within_bounds" if is_packed else "sdpa"), config, processing_class=tokenizer, **data
    )


def tokpack_trainer(case: Case, ids: list[Any], masks: list[Any], settings: dict[str, Any]) -> Any:
    store = tokpack.TokenStore.from_tokens(ids, loss_masks=masks, eos_id=PAD_ID)
    rows = max(PACKED_ROWS * SEQ_LEN // case.seq_len, 1)
    loader = tokpack.Loader(tokpack.PackedDataset(store, case.seq_len), global_batch_size=rows)
    checked = tokpack.PackedDataset(store.select(range(CHECKED_CHATS)), SEQ_LEN)
    args = transformers.TrainingArguments(per_device_train_batch_size=rows, **settings)
    return tokpack.hf.Trainer(
        new_model(), args, None, loader, tokpack.Loader.for_evaluation(checked, global_batch_size=1)
    )


class Meter(transformers.TrainerCallback):
    """Counts the real tokens that reach a model's embeddings after the warm-up, and the time since."""

    def __init__(self, model: Any) -> None:
        self.counts: list[Any] = []
        model.get_input_embeddings().register_forward_pre_hook(self.count)

    def count(self, module: Any, arguments: Any) -> None:
        self.counts.append((arguments[0] != PAD_ID).sum())

    def on_step_end(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        if state.global_step == WARM_STEPS:
            self.counts.clear()
            self.start = now()
        if state.global_step == args.max_steps:
            self.tokens_a_second = int(sum(self.counts)) / (now() - self.start)


def now() -> float:
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gib() -> float:
    """Returns the GPU's peak, or on a CPU that of the whole process."""
    return (
        torch.cuda.max_memory_allocated() if HAS_GPU else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    ) / 2**30


def train(workload: str, name: str) -> dict[str, float]:
    case = CASES[name]
    settings = {
        "max_steps": WARM_STEPS + TIMED_STEPS,
        "bf16": HAS_GPU,
        "use_cpu": not HAS_GPU,
        "use_liger_kernel": case.has_liger,
        "activation_checkpointing": False,
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
    }
    make = tokpack_trainer if case.trainer == "tokpack" else trl_trainer
    with tempfile.TemporaryDirectory() as folder:
        trainer = make(case, *chats(WORKLOADS[workload], 3000), settings | {"output_dir": folder})
        loss = trainer.evaluate()["eval_loss"]
        meter = Meter(trainer.model)
        trainer.add_callback(meter)
        trainer.train()
    return {"speed": meter.tokens_a_second, "gib": peak_gib(), "loss": loss}


def step(seq_len: int, tokens: int, vocabulary: int) -> dict[str, float]:
    """Times one step on short documents that fill that many tokens, in rows of `seq_len`."""
    model = new_model(vocab_size=vocabulary, num_hidden_layers=2)
    # They fill rows of 256 exactly.
    lengths = np.tile([96, 64, 48, 32, 16], tokens // 256)
    ids = np.random.default_rng(0).integers(2, vocabulary, tokens)
    rows = tokpack.PackedDataset(tokpack.TokenStore.from_tokens(np.split(ids, lengths.cumsum()[:-1])), seq_len)
    batch = next(iter(tokpack.Loader(rows, global_batch_size=len(rows))))
    tokpack.hf.loss(model, next(iter(tokpack.Loader(tokpack.PackedDataset(rows.documents, 256), global_batch_size=1))))
    start = now()
    loss = tokpack.hf.loss(model, batch)
    loss.backward()
    return {"seconds": now() - start, "gib": peak_gib(), "loss": loss.item()}


def in_a_process(function: str, *arguments: Any) -> dict[str, float] | None:
    """Calls `train` or `step` in a new process. Returns None if the GPU's memory does not suffice."""
    try:
        output = run_process([sys.executable, __file__, "--call", json.dumps([function, *arguments])]).output
    except CommandFailed as failure:
        if "OutOfMemoryError" in str(failure):
            return None
        raise
    return json.loads(output.splitlines()[-1])


def check_losses(runs: dict[Any, list[Any]]) -> None:
    losses = [run["loss"] for each in runs.values() for run in each if run]
    check(max(losses) - min(losses) < (0.02 if HAS_GPU else 1e-4), f"the losses {losses}")


def beside_trl(workload: str, rounds: int) -> None:
    runs = in_turn({name: lambda name=name: in_a_process("train", workload, name) for name in CASES}, rounds)
    check_losses(runs)
    speeds = {name: [run["speed"] for run in each] for name, each in runs.items() if all(each)}

    def beside(name: str, peer: str) -> object:
        return Ratio.of(speeds[name], speeds[peer]) if peer in speeds else ""

    def line(name: str) -> list[object]:
        if name not in speeds:
            return [name, "Out of memory", "", "", ""]
        packed = "TRL, packed, with Liger" if CASES[name].has_liger else "TRL, packed"
        figures = f"{statistics.median(speeds[name]):,.0f}", f"{max(run['gib'] for run in runs[name]):.2f}"
        return [name, *figures, beside(name, "TRL, padded (its default)"), beside(name, packed)]

    print_table(
        [workload.capitalize(), "Tokens a second", "GiB", "Over TRL's default", "Over TRL packed"], map(line, CASES)
    )


def by_row_length(rounds: int) -> None:
    runs = in_turn({size: lambda size=size: in_a_process("step", size, 16_384, 8192) for size in (256, 16_384)}, rounds)
    check_losses(runs)
    short, long = ([run["seconds"] for run in each] for each in runs.values())
    seconds = [f"{statistics.median(each):.2f}" for each in (short, long)]
    print_table(["Seconds in 64 rows of 256", "In one row of 16,384", "Ratio"], [[*seconds, Ratio.of(long, short)]])

    def line(seq_len: int) -> list[str]:
        small, large = (in_a_process("step", seq_len, seq_len, vocabulary)["gib"] for vocabulary in (256, 152_000))
        whole_logits = seq_len * 152_000 * 4 / 2**30
        return [f"{seq_len:,}", f"{small:.2f}", f"{large:.2f}", f"{large - small:.2f}", f"{whole_logits:.2f}"]

    header = ["Row", "GiB with 256 ids", "With 152,000", "Difference", "One copy of the row's logits"]
    print_table(header, map(line, (1024, 4096, 16_384)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {[*WORKLOADS, 'rows']}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--call", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        function, *arguments = json.loads(options.call)
        print("\n" + json.dumps({"train": train, "step": step}[function](*arguments)))
    else:
        for part in options.parts or [*WORKLOADS, "rows"]:
            by_row_length(options.rounds) if part == "rows" else beside_trl(part, options.rounds)
