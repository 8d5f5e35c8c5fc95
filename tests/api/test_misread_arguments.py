"""Arguments and files that would be taken for something else are refused, or read as they are meant."""

import numpy as np
import pandas as pd
import pytest
import tokpack
from common import documents, random_store, run_cli, write
from small_chats import chat
from tokpack import PackedDataset, TokenStore


@pytest.mark.parametrize("value", [None, "n", "yes", "", 2, []])
def test_only_a_boolean_is_taken_for_one(tokenize, value):
    store = tokenize([{"text": "kept"}])
    with pytest.raises(TypeError, match="separate_documents must be True or False"):
        PackedDataset(store, 8, separate_documents=value)
    with pytest.raises(TypeError, match="overwrite must be True or False"):
        tokenize([{"text": "other"}], store.path, overwrite=value)
    assert not PackedDataset(store, 8, separate_documents=np.False_).separate_documents


@pytest.mark.parametrize(
    ("stage", "option", "fault"),
    [
        ("", "separate_documents:", "line 4: separate_documents must be True or False"),
        (", weights: {a: 1:3}", "", "line 3: 1:3 is no number"),
    ],
)
def test_an_empty_flag_or_a_ratio_in_yaml_is_refused(tokenize, tmp_path, stage, option, fault):
    store = tokenize([{"text": "text"}])
    file = f"sources: {{a: {store.path}}}\nstages:\n- {{tokens: 8, seq_len: 8, global_batch_size: 1{stage}}}\n{option}"
    with pytest.raises(tokpack.InputError, match=fault):
        tokpack.Run.load(write(tmp_path / "run.yaml", file.encode()))


def test_a_pad_id_beyond_the_vocabulary_is_refused(tokenize, byte_tokenizer, tmp_path):
    file = write(tmp_path / "a.jsonl", ["text"])
    store, stages = tokenize(file), [tokpack.Stage(8, seq_len=8, global_batch_size=1)]
    calls = [
        lambda: PackedDataset(store, 8, pad_id=257),
        lambda: tokpack.Run({"a": store}, stages, pad_id=257),
        lambda: tokpack.StreamingDataset(file, tokenizer=byte_tokenizer, seq_len=8, pad_id=257),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="pad_id 257 is no token"):
            call()
    assert PackedDataset(store, 8, pad_id=256)[0]["input_ids"][-1] == 256


def test_a_series_is_a_mask_only_while_its_index_is_in_order():
    store = TokenStore.from_tokens([[0], [1], [2]])
    is_good = pd.Series([0.9, 0.1, 0.2]).sort_values() > 0.5
    with pytest.raises(ValueError, match=r"sort_index\(\).*to_numpy\(\)"):
        store.filter(is_good)
    assert documents(store.filter(is_good.sort_index())) == [[0]]


def test_a_null_is_no_score_of_zero(tokenize):
    store = tokenize([{"text": "a", "score": 0.0, "grade": 0}, {"text": "b"}], keep=["score", "grade"])
    assert np.isnan(store.column("score").data).tolist() == [False, True]
    for name in store.columns:
        zero, null = np.digitize(store.column(name), [0, 1])
        assert zero == 1 != null and store.column(name).tolist() == [0, None]


def test_masks_are_left_out_of_an_export_only_when_asked(run, tmp_path):
    store = run(chat("q", "a"))
    with pytest.raises(ValueError, match=r"prompts of 1 documents.*drop_masks=True"):
        store.export(tmp_path / "chats", "megatron")
    assert not list(tmp_path.glob("chats*"))
    run_cli("export", store.path, "--format", "megatron", "--output", tmp_path / "chats", "--drop-masks")
    assert documents(tokpack.open(tmp_path / "chats")) == documents(store)
    assert run(chat("q", "a"), train_on="all").export(tmp_path / "whole", "megatron")


def test_the_megatron_files_within_a_store_of_chats_are_not_handed_out(run):
    store = run(chat("q", "a"))
    with pytest.raises(tokpack.StoreError, match="hold no loss masks"):
        _ = store.prefixes
    for path in store.path / "tokens", *store.path.glob("tokens/*.bin"):
        with pytest.raises(tokpack.StoreError, match=f"none of its loss masks. Open {store.path}$"):
            tokpack.open(path)
    assert b"--data-path" not in run_cli("info", store.path).stdout


@pytest.mark.parametrize("masks", ["label_mask", "labels_mask", "loss_mask"])
def test_masks_beside_an_array_of_ids_are_read(tmp_path, masks):
    np.save(tmp_path / "input_ids.npy", np.array([5, 6, 0], np.uint16))
    np.save(tmp_path / "labels.npy", np.array([-100, 6, 0]))
    with pytest.raises(tokpack.StoreError, match="labels != -100"):
        tokpack.open(tmp_path / "input_ids.npy", eos_id=0)
    np.save(tmp_path / f"{masks}.npy", np.load(tmp_path / "labels.npy") != -100)
    assert tokpack.open(tmp_path / "input_ids.npy", eos_id=0).loss_mask(0).tolist() == [False, True, True]
    (tmp_path / "labels.npy").unlink()
    assert len(tokpack.open(tmp_path, eos_id=0)) == 1


@pytest.mark.parametrize("stored", ["uint16", "uint32", "int64"])
def test_raw_tokens_open_only_with_their_own_type_and_eos(tmp_path, stored):
    store = random_store(20)
    (np.concatenate([*store]) + 1).astype(stored).tofile(file := tmp_path / "tokens.bin")
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 8 * 8])
    assert len(tokpack.open(file, dtype=stored, eos_id=1)) == 20
    for wrong in {"uint16", "uint32", "int64"} - {stored}:
        with pytest.raises(tokpack.StoreError, match="does not seem to hold ids of that type"):
            tokpack.open(file, dtype=wrong, eos_id=1)
    with pytest.raises(tokpack.StoreError, match=r'ends in the id 60000.*boundaries="file"'):
        tokpack.open(file, dtype=stored, eos_id=60_000)
    assert len(tokpack.open(file, dtype=stored, boundaries="file")) == 1


def test_an_export_is_refused_where_megatron_has_indices_of_other_tokens(tokenize, tmp_path):
    write(tmp_path / "web/cache/document_index.npy", b"")
    with pytest.raises(tokpack.StoreError, match="Name another prefix"):
        tokenize([{"text": "a"}]).export(tmp_path / "web", "megatron")
    assert not (tmp_path / "web.bin").exists()
