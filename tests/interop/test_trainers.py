"""A real model, and the trainers of `examples/`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
import tokpack
import torch
from common import write
from launching import EXAMPLES, losses, torchrun
from tiny_model import tiny_llama
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("padding_free", [False, True])
def test_a_packed_batch_trains_like_its_documents_one_by_one(chat_store, attention, padding_free):
    model = tiny_llama(chat_store.vocab_size).double()
    model.set_attn_implementation(attention)
    dataset = tokpack.PackedDataset(chat_store, 200)
    loader = tokpack.Loader(dataset, global_batch_size=3, padding_free=padding_free, return_tensors="pt")
    batch = next(iter(loader))
    packed = model(**batch).loss
    alone = 0
    for piece in loader.trace(0, 0):
        ids, mask = (
            torch.from_numpy(each(piece["document"]))[None] for each in (chat_store.__getitem__, chat_store.loss_mask)
        )
        alone += model(ids, labels=ids.masked_fill(~mask, -100), num_items_in_batch=batch.global_targets).loss
    assert len(loader.trace(0, 0)) > 6
    tolerance = {"rtol": 1e-4, "atol": 1e-6}
    torch.testing.assert_close(packed, alone, **tolerance)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, list(model.parameters())) for loss in (packed, alone)), **tolerance
    )

    before = model(**batch).logits.flatten(0, 1)
    end = batch["cu_seq_lens_q"][1]
    batch["input_ids"][0, :end] += 1
    batch["input_ids"] %= chat_store.vocab_size
    after = model(**batch).logits.flatten(0, 1)
    assert torch.equal(before[end:], after[end:]) and not torch.equal(before[:end], after[:end])


def train(processes, *arguments):
    return torchrun(processes, EXAMPLES / "train_torchrun.py", *arguments)


def test_two_ranks_are_killed_and_resumed_as_one(chat_store, tmp_path):
    unbroken = losses(train(2, chat_store.path, tmp_path / "unbroken.pt", 60).communicate(timeout=300)[0])
    with train(2, chat_store.path, tmp_path / "run.pt", 60) as run:
        next(line for line in run.stdout if line.startswith("step 10 "))
        ranks = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
        for rank in ranks:
            os.kill(int(rank), signal.SIGKILL)
    resumed = losses(train(1, chat_store.path, tmp_path / "run.pt", 60).communicate(timeout=300)[0])
    assert len(ranks) >= 2 and 10 < min(resumed) < 50 and max(resumed) == 59
    assert resumed == pytest.approx({step: unbroken[step] for step in resumed}, abs=1e-3)
    assert unbroken[59] < 0.5 * unbroken[0]


@pytest.mark.parametrize(
    "command",
    [
        ["train_dataloader.py"],
        ["train_dataloader.py", "--stateful"],
        ["train_trainer.py", "out"],
        ["train_trl.py", "out"],
    ],
    ids=" ".join,
)
def test_an_example_trains(chat_store, tmp_path, command):
    done = subprocess.run(
        [sys.executable, EXAMPLES / command[0], chat_store.path, *command[1:]],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    curve = list(losses(done.stdout).values())
    assert len(curve) >= 15 and curve[-1] < 0.85 * curve[0]


def test_stateful_dataloader_resumes_with_spawned_workers(chat_store):
    def loader():
        options = {"num_workers": 1, "multiprocessing_context": "spawn", "generator": torch.Generator().manual_seed(0)}
        return StatefulDataLoader(tokpack.PackedDataset(chat_store, 128), batch_size=4, shuffle=True, **options)

    first, second = loader(), loader()
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    rest, resumed = (np.concatenate([batch["input_ids"] for batch in each]) for each in (batches, second))
    assert np.array_equal(rest, resumed)


def test_a_stream_resumes_under_stateful_dataloader_with_workers(tmp_path, byte_tokenizer):
    path = write(tmp_path / "data.jsonl", [f"record {number}" * (number % 5 + 1) for number in range(60)])

    def loader(**options):
        stream = tokpack.StreamingDataset(path, tokenizer=byte_tokenizer, seq_len=64, shuffle_buffer=5, num_samples=21)
        return StatefulDataLoader(stream, batch_size=None, num_workers=2, **options)

    def rows(items):
        return [item["input_ids"].tolist() for item in items]

    unbroken, running = rows(loader()), loader()
    for done, _ in enumerate(running, 1):
        resumed = loader()
        resumed.load_state_dict(running.state_dict())
        assert rows(resumed) == unbroken[done:]
    assert done == len(running) == 21
    persistent = loader(persistent_workers=True, multiprocessing_context="spawn")
    assert rows(persistent) == unbroken != rows(persistent)


@pytest.mark.parametrize("options", [{}, {"seq_len": 128}], ids=["documents", "packed"])
def test_sft_trainer_reads_parquet_whole(chat_store, tmp_path, options):
    (path,) = chat_store.export(tmp_path / "rows.parquet", "parquet", **options)
    rows = datasets.load_dataset("parquet", data_files=path, split="train", cache_dir=tmp_path / "cache")
    settings = {"max_length": None, "dataset_kwargs": {"skip_prepare_dataset": True}, "use_cpu": True, "bf16": False}
    tokenizer = AutoTokenizer.from_pretrained(chat_store.tokenizer_path)
    trainer = SFTTrainer(
        tiny_llama(chat_store.vocab_size),
        SFTConfig(tmp_path / "out", **settings),
        train_dataset=rows,
        processing_class=tokenizer,
    )
    labels = torch.cat([batch["labels"].flatten() for batch in trainer.get_train_dataloader()])
    expected = np.concatenate([ids[chat_store.loss_mask(index)] for index, ids in enumerate(chat_store)])
    assert sorted(labels[labels != -100].tolist()) == sorted(expected)


def test_to_hf_gives_its_own_fingerprint_which_follows_the_rows(chat_store, monkeypatch):
    monkeypatch.setattr("datasets.arrow_dataset.generate_fingerprint", lambda dataset: pytest.fail("it was hashed"))
    options = [{}, {}, {"seed": 1}, {"separate_documents": False}]
    first, same, *others = (tokpack.PackedDataset(chat_store, 128, **each).to_hf()._fingerprint for each in options)
    assert first == same and len({first, *others}) == 3
