"""Preference pairs beside TRL's `DPOTrainer`: preparing the data, the tokens computed, and an epoch on CPU."""

import argparse
import contextlib
import copy
import itertools
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import datasets
import tokpack
import transformers
import trl
from measure import BENCHES, SMOLLM3, check, median_seconds, print_table

sys.path.insert(0, str(BENCHES.parent / "examples"))
from train_dpo import DpoTrainer

TEMPLATE = Path(trl.__file__).parent / "chat_templates/qwen2_5.jinja"
SEQ_LEN = 2048
PAIRS_IN_A_STEP = 8
# As much prose as has the tokens that the template adds to a prompt.
TEMPLATE_CHARACTERS = 110
# With a real vocabulary, a tiny model would be nearly all head, and a large one is not.
EPOCH_VOCABULARY = 2048
ONE_EPOCH = {
    "num_train_epochs": 1,
    "use_cpu": True,
    "bf16": False,
    "save_strategy": "no",
    "logging_strategy": "no",
    "disable_tqdm": True,
}


def write_pairs(prose: str, path: Path) -> Path:
    """Cuts prose into pairs. Replies have 100 to 700 characters, and a prompt twice the tokens of their mean."""
    lengths = itertools.cycle(range(100, 701, 37))
    at = 0
    with path.open("w") as out:
        while at + 2800 < len(prose):
            chosen, rejected = next(lengths), next(itertools.islice(lengths, 3, None))
            record = {}
            for name, length in (
                ("prompt", chosen + rejected - TEMPLATE_CHARACTERS),
                ("chosen", chosen),
                ("rejected", rejected),
            ):
                record[name] = [
                    {"role": "user" if name == "prompt" else "assistant", "content": prose[at : at + length]}
                ]
                at += length
            print(json.dumps(record), file=out)
    return path


def tiny_llama(vocab_size: int) -> transformers.LlamaForCausalLM:
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocab_size, **sizes))


def ours(path: Path, tokenizer: str = SMOLLM3) -> tokpack.PackedDataset:
    shutil.rmtree(path.parent / "out", ignore_errors=True)
    store = tokpack.tokenize(path, path.parent / "out", tokenizer=tokenizer, chat_template=TEMPLATE)
    return tokpack.PackedDataset(store, SEQ_LEN, share_prefix=True)


def theirs(path: Path, tokenizer: str = SMOLLM3, vocab_size: int = 8) -> trl.DPOTrainer:
    """Returns the trainer, whose constructor has prepared the data."""
    shutil.rmtree(path.parent / "cache", ignore_errors=True)
    dataset = datasets.load_dataset("json", data_files=str(path), split="train", cache_dir=str(path.parent / "cache"))
    settings = {"dataset_num_proc": os.cpu_count(), "per_device_train_batch_size": PAIRS_IN_A_STEP, "max_length": None}
    config = trl.DPOConfig(path.parent / "run", gradient_checkpointing=False, **settings, **ONE_EPOCH)
    models = tiny_llama(vocab_size), tiny_llama(vocab_size)
    loaded = transformers.AutoTokenizer.from_pretrained(tokenizer)
    loaded.chat_template = TEMPLATE.read_text()
    return trl.DPOTrainer(*models, config, train_dataset=dataset, processing_class=loaded)


def preparation(path: Path) -> None:
    last = {}
    sides = {side: lambda side=side: last.update({side: side(path)}) for side in (ours, theirs)}
    seconds = median_seconds(sides)
    store = last[ours].documents
    check(len(store) == 2 * len(last[theirs].train_dataset), "the number of pairs")
    for number, row in enumerate(last[theirs].train_dataset):
        for document, side in enumerate([row["chosen_ids"], row["rejected_ids"]], start=2 * number):
            check(store[document].tolist() == row["prompt_ids"] + side, f"the ids of pair {number}")
    times = f"{seconds[ours]:.2f} s", f"{seconds[theirs]:.1f} s", f"{seconds[theirs] / seconds[ours]:.1f}x"
    print_table(["Pairs", "tokpack", "TRL", "Ratio"], [[f"{len(store) // 2:,}", *times]])

    trained = store.counts["trained_tokens"]
    print(f"\nA prompt has {(store.counts['tokens'] - trained) / trained:.2f} times the tokens of a reply.")
    tokens = {
        "TRL's padded batches": sum(batch["input_ids"].numel() for batch in last[theirs].get_train_dataloader()),
        "Packed": len(tokpack.pack(store, SEQ_LEN)) * SEQ_LEN,
        "Packed, with `share_prefix`": len(last[ours]) * SEQ_LEN,
    }
    fewest = min(tokens.values())
    rows = ([name, f"{count:,}", f"{count / fewest:.2f}x"] for name, count in tokens.items())
    print_table(["Layout", "Tokens computed, with padding", "Ratio"], rows)


def our_epoch(store: tokpack.TokenStore, folder: Path, seq_len: int, share_prefix: bool) -> Callable[[], object]:
    rows = tokpack.PackedDataset(store, seq_len, share_prefix=share_prefix)
    check(rows.plan.stats.tokens_dropped == 0, "the tokens in the rows")
    batch_size = round(PAIRS_IN_A_STEP * len(rows) / (len(store) // 2))
    loader = tokpack.Loader(rows, global_batch_size=batch_size)
    args = transformers.TrainingArguments(folder / "run", per_device_train_batch_size=batch_size, **ONE_EPOCH)
    model = tiny_llama(store.vocab_size)
    return DpoTrainer(model, copy.deepcopy(model), args=args, train_dataset=loader).train


def epochs(path: Path) -> None:
    tokenizer = str(path.parent / "tokenizer")
    real = transformers.AutoTokenizer.from_pretrained(SMOLLM3)
    real.train_new_from_iterator([path.read_text()], EPOCH_VOCABULARY).save_pretrained(tokenizer)
    store = ours(path, tokenizer).documents
    seq_len = SEQ_LEN // 2
    while seq_len < store.lengths.reshape(-1, 2).sum(axis=1).max():
        seq_len += 128
    contenders = {
        "TRL's padded batches": theirs(path, tokenizer, store.vocab_size).train,
        "Packed": our_epoch(store, path.parent, seq_len, False),
        "Packed, with `share_prefix`": our_epoch(store, path.parent, seq_len, True),
    }
    # The trainers print their summaries.
    with contextlib.redirect_stdout(sys.stderr):
        seconds = median_seconds(contenders)
    fastest = min(seconds.values())
    rows = ([name, f"{time:.1f} s", f"{time / fastest:.2f}x"] for name, time in seconds.items())
    print_table(["Layout", f"An epoch of {len(store) // 2} pairs, in rows of {seq_len:,}", "Ratio"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSONL of prose, from which the pairs are cut")
    datasets.disable_progress_bars()
    with parser.parse_args().file.open() as lines, tempfile.TemporaryDirectory() as folder:
        text = "".join(json.loads(line)["text"] for line in lines)
        preparation(write_pairs(text[:32_000_000], Path(folder, "pairs.jsonl")))
        epochs(write_pairs(text[:200_000], Path(folder, "few.jsonl")))
