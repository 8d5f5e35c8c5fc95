"""The manual's recipe for Unsloth, under its CPU backend. Its kernels and its own packing need a GPU."""

import sys

import manual
import pytest
from fine_tuning_tools import (
    LEARNING_RATE,
    SEQ_LEN,
    STEPS,
    TOLERANCE,
    logged,
    losses_of_hf_trainer,
    run,
    save_tiny_model,
)

FULL_FINE_TUNING = f"""
from unsloth import FastLanguageModel

import sys, torch
from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

model, tokenizer = FastLanguageModel.from_pretrained(
    sys.argv[1], max_seq_length={SEQ_LEN}, load_in_4bit=False, full_finetuning=True, dtype=torch.float32
)
rows = load_dataset("parquet", data_files="out/chat.parquet", split="train").select_columns(["input_ids", "labels"])
config = SFTConfig(
    "out/unsloth", max_length={SEQ_LEN}, packing=sys.argv[2] == "True", per_device_train_batch_size=4, bf16=False,
    optim="sgd", learning_rate={LEARNING_RATE}, lr_scheduler_type="constant", max_steps={STEPS}, logging_steps=1,
)
SFTTrainer(model, args=config, train_dataset=rows, processing_class=tokenizer).train()
"""
STATE = f"out/unsloth/checkpoint-{STEPS}/trainer_state.json"


@pytest.fixture
def model(tmp_path, chat_store):
    """A tiny model, in a folder with the name that the manual loads."""
    return save_tiny_model(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct", chat_store)


@pytest.fixture
def expected(tmp_path, model, chat_store):
    """Exports as many chats as a step has, so that their order does not matter, and gives `hf.Trainer`'s losses."""
    chats = chat_store.select([0, 1, 2, 20])
    chats.export(tmp_path / "out/chat.parquet", "parquet", seq_len=SEQ_LEN, max_documents=1)
    return losses_of_hf_trainer(tmp_path, model, chats, None)


@pytest.mark.parametrize("packing", [False, True])
def test_the_rows_have_the_losses_of_hf_trainer(tmp_path, model, expected, packing):
    (tmp_path / "train.py").write_text(FULL_FINE_TUNING)
    run([sys.executable, "train.py", model, str(packing)], tmp_path)
    assert logged(tmp_path / STATE) == pytest.approx(expected, abs=TOLERANCE)


def test_the_script_of_the_manual_starts_at_the_loss_of_hf_trainer(tmp_path, expected):
    [script] = [block for block in manual.blocks_of(manual.ROOT / "docs/fine-tuning-tools.md") if block.file]
    (tmp_path / script.file).write_text(script.code)
    run([sys.executable, script.file], tmp_path)
    losses = logged(tmp_path / STATE)
    # It may train in bfloat16.
    assert len(losses) == STEPS and losses[0] == pytest.approx(expected[0], abs=0.03)
