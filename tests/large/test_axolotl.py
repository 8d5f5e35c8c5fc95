"""Axolotl's own command trains on an export, under the settings that come with it."""

import datasets
import pytest
import yaml
from common import documents, write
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

ROWS_IN_A_STEP = 4


@pytest.fixture
def model(tmp_path, chat_store):
    return save_tiny_model(tmp_path / "model", chat_store)


def axolotl(command, folder, model, settings):
    config = {
        "base_model": str(model),
        "output_dir": "trained",
        "optimizer": "sgd",
        "learning_rate": LEARNING_RATE,
        "lr_scheduler": "constant",
        "warmup_steps": 0,
        "max_grad_norm": 1.0,
        "max_steps": STEPS,
        "save_steps": STEPS,
        "micro_batch_size": 2,
        "gradient_accumulation_steps": 2,
        # It takes the rows in their order.
        "curriculum_sampling": True,
        "logging_steps": 1,
        "bf16": False,
        "dataset_num_proc": 1,
    }
    (folder / "train.yaml").write_text(yaml.safe_dump(config | settings))
    run(["axolotl", *command, "train.yaml"], folder)


def train(folder, model, settings):
    """Returns the losses that Axolotl logs."""
    axolotl(["train", "--launcher", "python"], folder, model, settings)
    return logged(folder / f"trained/checkpoint-{STEPS}/trainer_state.json")


def test_an_export_has_the_losses_of_hf_trainer_though_it_replaces_one_that_was_cached(tmp_path, model, chat_store):
    chat_store.select(range(10, 25)).export(tmp_path / "rows", "axolotl", seq_len=SEQ_LEN)
    settings = settings_of(tmp_path / "rows")
    axolotl(["preprocess"], tmp_path, model, settings)
    assert list((tmp_path / "rows/axolotl-cache").glob("*/state.json"))

    chat_store.export(tmp_path / "rows", "axolotl", seq_len=SEQ_LEN, overwrite=True)
    expected = losses_of_hf_trainer(tmp_path, model, chat_store, ROWS_IN_A_STEP, **ONE_IN_EACH_ROW)
    assert len(expected) == STEPS
    assert train(tmp_path, model, settings) == pytest.approx(expected, abs=TOLERANCE)


def test_its_own_packing_has_the_losses_of_hf_trainer_only_if_the_attention_is_named(tmp_path, model, chat_store):
    # Each step has all of the chats, so it does not matter which of them share a row.
    chats = chat_store.select(range(8))
    chats.export(tmp_path / "rows", "axolotl", seq_len=SEQ_LEN)
    packing = {"sample_packing": True, "micro_batch_size": 1, "gradient_accumulation_steps": 4, "num_epochs": STEPS}
    settings = settings_of(tmp_path / "rows") | packing
    expected = pytest.approx(losses_of_hf_trainer(tmp_path, model, chats, None), abs=TOLERANCE)
    assert train(tmp_path, model, settings | {"attn_implementation": "sdpa"}) == expected
    assert train(tmp_path, model, settings) != expected


def test_every_row_is_kept_beside_data_that_it_tokenizes_itself(tmp_path, model, chat_store):
    longest = int(chat_store.lengths.max())
    chat_store.export(tmp_path / "rows", "axolotl", seq_len=longest)
    settings = settings_of(tmp_path / "rows")
    settings["datasets"].append({"path": str(write(tmp_path / "text.jsonl", [{"text": "abc"}])), "type": "completion"})
    axolotl(["preprocess"], tmp_path, model, settings)
    [state] = (tmp_path / "rows/axolotl-cache").glob("*/state.json")
    found = datasets.load_from_disk(state.parent)["input_ids"]
    assert sorted(found) == sorted([*documents(chat_store), [*b"abc", chat_store.eos_id]])


def test_a_shorter_sequence_len_is_an_error(tmp_path, model, chat_store):
    chat_store.export(tmp_path / "rows", "axolotl", seq_len=SEQ_LEN)
    with pytest.raises(AssertionError, match="exceeds the maximum 50"):
        axolotl(["preprocess"], tmp_path, model, settings_of(tmp_path / "rows") | {"sequence_len": 50})
