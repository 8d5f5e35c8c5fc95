"""Records that are already tokenized."""

import json
import random

import pyarrow as pa
import pytest
import tokpack
from common import documents, run_cli, write
from small_chats import chat

IDS = [5, 6, 7, 2]


def masks(store):
    return [store.loss_mask(index).astype(int).tolist() for index in range(len(store))]


@pytest.fixture
def read(tokenize):
    return lambda *records, **options: tokenize(list(records), **{"tokenizer": None, "shape": "tokens", **options})


@pytest.mark.parametrize(
    "fields",
    [
        {"labels": [-100, -100, 7, 2]},
        {"loss_mask": [0.0, 0.0, 1.0, 1.0]},
        {"label_mask": [False, False, True, True], "doc_lens": [4, 0]},
        {"completion_mask": [False, False, True, True]},
        {"assistant_masks": [0, 1, 1, 1], "completion_mask": [1, 0, 1, 1], "labels": None},
    ],
    ids=str,
)
def test_labels_and_masks(tokenize, fields):
    records = [{"input_ids": IDS, **fields}]
    for source in (records, pa.Table.from_pylist(records)):
        store = tokenize(source, tokenizer=None, shape="tokens")
        assert (documents(store), masks(store)) == ([IDS], [[0, 0, 1, 1]])


def test_with_a_tokenizer_the_shape_is_found_and_ids_are_checked(tokenize):
    store = tokenize([{"input_ids": [*b"hi"]}])
    assert (store.decode(0), store.has_loss_masks, store.eos_id) == ("hi", False, 256)
    assert tokenize([{"input_ids": [1], "text": "a"}]).decode(0) == "a<eos>"
    with pytest.raises(tokpack.InputError, match="has 257 at index 1, and ids go from 0 to 256"):
        tokenize([{"input_ids": [1, 257]}])


@pytest.mark.parametrize("comma", [",", ", ", " ,  "])
def test_ids_of_any_number_of_digits_are_read_as_python_reads_them(tokenize, tmp_path, comma):
    draw = random.Random(0)
    lists = [[draw.randrange(10 ** draw.randint(1, 9)) for _ in range(length)] for length in range(1, 200)]
    labels = [[draw.choice([-100, each]) for each in ids[:-1]] + ids[-1:] for ids in lists]
    records = [{"input_ids": ids, "labels": own} for ids, own in zip(lists, labels, strict=True)]
    lines = "".join(json.dumps(record, separators=(comma, ":")) + "\n" for record in records[1:])
    store = tokenize(write(tmp_path / "ids.jsonl", lines.encode()), tokenizer=None, shape="tokens")
    assert documents(store) == lists[1:]
    assert masks(store) == [[int(label != -100) for label in own] for own in labels[1:]]


def test_padding_is_removed(read):
    store = read({"input_ids": [0, *IDS, 0, 0], "attention_mask": [0, 1, 1, 1, 1, 0, 0]}, {"input_ids": []})
    assert (documents(store), store.counts["removed_padding"], store.counts["dropped"]) == ([IDS], 3, {"empty": 1})


def test_a_flag_is_honoured_and_an_unknown_mask_is_named(read):
    with pytest.warns(tokpack.TokenLossWarning):
        store = read({"input_ids": IDS, "weight": 0}, {"input_ids": IDS, "mine": [0, 0, 1, 1], "tags": [1]})
    assert (len(store), store.counts["unread_keys"]) == (1, {"mine": 1})


def test_positions_that_restart_part_documents(read):
    assert documents(read({"input_ids": IDS, "position_ids": [0, 1, 2, 0]})) == [IDS[:3], IDS[3:]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"labels": [6, 7, 2, -100]}, "labels has 6 at index 0, where the id is 5.*not shifted"),
        ({"loss_mask": [1, 1]}, "loss_mask has 2 items for 4 ids"),
        ({"loss_mask": [1, 1, 2, 1]}, "may have only 0 and 1"),
        ({"loss_mask": [1, 1, 0.5, 1]}, "not a flat list of whole numbers"),
        ({"labels": IDS, "attention_mask": [1, 0, 1, 1]}, "padding may be only at the ends"),
        ({"labels": IDS, "seq_lengths": [1, 2]}, "does not divide the 4 ids"),
        ({"input_ids": [-100]}, "has -100 at index 0"),
        ({"input_ids": [IDS]}, "not a flat list"),
        ({}, "has no mask or labels, and the first one has"),
    ],
)
def test_a_bad_record(read, fields, message):
    with pytest.raises(tokpack.InputError, match=f"record 2: .*{message}") as caught:
        read({"input_ids": IDS, "labels": IDS}, {"input_ids": IDS, **fields})
    assert caught.value.reason == "bad_tokens"


@pytest.mark.parametrize(
    ("format", "options"), [("parquet", {}), ("parquet", {"seq_len": 128}), ("bridge", {"seq_len": 128})]
)
def test_an_export_is_read_back(run, tokenize, tmp_path, format, options):
    store = run(*(chat("q" * size, "a" * size) for size in range(1, 12)))
    store.export(tmp_path / "out.parquet", format, **options)
    back = tokenize(tmp_path / "out.parquet", tokenizer=None, shape="tokens")
    assert sorted(zip(documents(back), masks(back), strict=True)) == sorted(
        zip(documents(store), masks(store), strict=True)
    )
    assert options or back.fingerprint == store.fingerprint


def test_every_reader_takes_them_without_a_tokenizer(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"ids": [70_000, 6], "labels": [-100, 6]}])
    run_cli("tokenize", path, "--shape", "tokens", "--field", "ids", "--eos", 9, "--output", tmp_path / "out")
    options = {"shape": "tokens", "field": "ids", "eos": 9}
    by_index = tokpack.JsonlDataset(path, cache_dir=tmp_path / "cache", **options)
    rows = [tokpack.PackedDataset(store, 3)[0] for store in (tmp_path / "out", by_index)]
    rows += tokpack.StreamingDataset(path, seq_len=3, overflow="error", **options)
    assert [(row["input_ids"].tolist(), row["labels"].tolist()) for row in rows] == [
        ([70_000, 6, 9], [-100, 6, -100])
    ] * 3


def test_what_cannot_apply_is_refused(tokenize, read):
    with pytest.raises(TypeError, match=r"a tokenizer .* is required"):
        tokenize([{"text": "a"}], tokenizer=None)
    with pytest.raises(ValueError, match=r"split_turns would have no effect.*holds ids"):
        read({"input_ids": IDS}, split_turns=True)


def test_an_attention_mask_that_numbers_documents_parts_them(tokenize):
    record = {"input_ids": [5, 6, 7, 8, 9, 0], "attention_mask": [1, 1, 2, 3, 3, 0]}
    assert [ids.tolist() for ids in tokenize([record], shape="tokens")] == [[5, 6], [7], [8, 9]]
    with pytest.raises(tokpack.InputError, match="has 3 at index 2"):
        tokenize([record | {"attention_mask": [1, 1, 3, 3, 3, 0]}], shape="tokens")


def test_records_with_ids_are_written_as_the_json_module_writes_them():
    draw = random.Random(0)
    encode = json.JSONEncoder(separators=(",", ":"), skipkeys=True).encode
    values = [[], [-100, 0], [1, True], [1, 2**40], [1, 2**70], [1, 0.5], [[1]], 'é"\ud800', None, {"a": [1]}, 3]
    for _ in range(500):
        ids = [draw.randrange(2 ** draw.randint(1, 31)) for _ in range(draw.randint(1, 50))]
        record = {draw.choice(["a", "é\n"]): draw.choice(values), "input_ids": ids, "b": draw.choice(values)}
        assert tokpack._native.json_with_ids(record, encode) == encode(record)
    assert tokpack._native.json_with_ids({"input_ids": [1], 5: 5}, encode) is None
