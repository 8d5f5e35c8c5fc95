"""LLaMA-Factory's own command trains on an export, under the settings that come with it."""

import json

import datasets
import pytest
import torch
import transformers
import yaml
from fine_tuning_tools import (
    LEARNING_RATE,
    ONE_IN_EACH_ROW,
    SEQ_LEN,
    STEPS,
    TOLERANCE,
    logged,
    losses_of_hf_trainer,
    run,
    save_tiny_model,
    settings_of,
)
from llamafactory.data import SFTDataCollatorWith4DAttentionMask
from llamafactory.data.template import TEMPLATES

ROWS_IN_A_STEP = 4


@pytest.fixture
def model(tmp_path, chat_store):
    return save_tiny_model(tmp_path / "model", chat_store)


def train(folder, model, settings, name="loss"):
    """Returns the values that LLaMA-Factory logs under a name."""
    config = {
        "model_name_or_path": str(model),
        "output_dir": "trained",
        "overwrite_output_dir": True,
        "do_train": True,
        "finetuning_type": "full",
        "optim": "sgd",
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "disable_shuffling": True,
        "logging_steps": 1,
        "report_to": "none",
    }
    (folder / "train.yaml").write_text(yaml.safe_dump(config | settings))
    run(["llamafactory-cli", "train", "train.yaml"], folder)
    return logged(folder / "trained/trainer_state.json", name)


def test_a_document_in_each_row_has_the_losses_of_hf_trainer(tmp_path, model, chat_store):
    chat_store.export(tmp_path / "rows", "llamafactory", seq_len=SEQ_LEN)
    expected = losses_of_hf_trainer(tmp_path, model, chat_store, ROWS_IN_A_STEP, **ONE_IN_EACH_ROW)
    assert len(expected) == STEPS
    assert train(tmp_path, model, settings_of(tmp_path / "rows")) == pytest.approx(expected, abs=TOLERANCE)


def test_packed_rows_have_the_losses_of_hf_trainer_only_under_neat_packing(tmp_path, model, chat_store):
    chat_store.export(tmp_path / "rows", "llamafactory", seq_len=SEQ_LEN, neat_packing=True)
    settings = settings_of(tmp_path / "rows")
    expected = pytest.approx(losses_of_hf_trainer(tmp_path, model, chat_store, ROWS_IN_A_STEP), abs=TOLERANCE)
    assert train(tmp_path, model, settings) == expected
    assert train(tmp_path, model, settings | {"neat_packing": False}) != expected


def test_two_exports_serve_for_training_and_validation(tmp_path, model, chat_store):
    held_out = chat_store.select(range(20, 24))
    chat_store.export(tmp_path / "rows/train", "llamafactory", seq_len=SEQ_LEN)
    held_out.export(tmp_path / "rows/validation", "llamafactory", seq_len=SEQ_LEN)
    (tmp_path / "rows/dataset_dict.json").write_text(json.dumps({"splits": ["train", "validation"]}))
    validation = {"tokenized_path": "rows", "eval_dataset": "unused", "eval_strategy": "epoch", "eval_on_start": True}
    settings = settings_of(tmp_path / "rows/train") | validation | {"per_device_eval_batch_size": 4}
    expected = losses_of_hf_trainer(tmp_path, model, held_out, None)[0]
    assert train(tmp_path, model, settings, "eval_loss")[0] == pytest.approx(expected, abs=TOLERANCE)


def collated(folder, row, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    packed = {"block_diag_attn": True, "neat_packing": True}
    return SFTDataCollatorWith4DAttentionMask(
        tokenizer, template=TEMPLATES["empty"], pad_to_multiple_of=8, **packed, **settings
    )([row])


@pytest.fixture
def packed_row(tmp_path, chat_store):
    """Returns a row of two chats and some padding, and the positions of those chats."""
    chats = chat_store.select([0, 1])
    chats.export(tmp_path / "rows", "llamafactory", seq_len=SEQ_LEN, neat_packing=True, strategy="next-fit", seed=None)
    [row] = datasets.load_from_disk(tmp_path / "rows")
    return row, [position for length in chats.lengths for position in range(length)]


def test_the_collator_gives_flash_attention_the_positions_and_no_mask(model, packed_row):
    row, positions = packed_row
    batch = collated(model, row, attn_implementation="flash_attention_2")
    assert batch["attention_mask"] is None
    assert batch["position_ids"].tolist() == [positions]
    assert batch["input_ids"].shape == batch["labels"].shape == (1, len(positions))


def test_the_collator_restarts_the_positions_of_a_vision_model_at_each_document(model, packed_row):
    row, positions = packed_row
    with torch.device("meta"):
        vision_model = transformers.Qwen2VLForConditionalGeneration(transformers.Qwen2VLConfig())
    found = collated(model, row, model=vision_model)["position_ids"]
    assert found[:, 0, : len(positions)].tolist() == [positions] * 4
