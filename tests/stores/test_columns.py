"""The fields that `keep` stores, from every kind of input and through every view."""

import datetime
import gzip
import json
import pickle
import random
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokpack
from common import flip, jsonl, run_cli, tree, write
from hypothesis import given, settings
from hypothesis import strategies as st
from tokpack import Loader, PackedDataset, TokenStore

KEEP = ["id", "url", "meta.score", "ok"]
RECORDS = [
    {
        "id": 2**60 + number,
        "text": f"document {number}",
        "url": None if number % 7 == 3 else f'https://example.org/"é\n😀/{number}',
        "meta": None if number % 5 == 4 else {"score": number / 4 if number > 30 else number, "tags": [1]},
        "ok": number % 3 == 0,
    }
    for number in range(60)
]


def expected(records, name):
    if name == "meta.score":
        return [(record.get("meta") or {}).get("score") for record in records]
    return [record.get(name) for record in records]


def assert_columns(store, records):
    assert store.columns == KEEP
    for name in KEEP:
        assert store.column(name).tolist() == expected(records, name)


def parquet(path, records):
    pq.write_table(pa.Table.from_pylist(records), path)
    return path


INPUTS = {
    "jsonl": lambda folder: write(folder / "a.jsonl", RECORDS),
    "windows": lambda folder: write(folder / "a.jsonl", b"\xef\xbb\xbf" + jsonl(RECORDS).replace(b"\n", b"\r\n\r\n")),
    "gzip": lambda folder: write(folder / "a.jsonl.gz", gzip.compress(jsonl(RECORDS))),
    "array": lambda folder: write(folder / "a.json", json.dumps(RECORDS, indent=2).encode()),
    "parquet": lambda folder: parquet(folder / "a.parquet", RECORDS),
    "table": lambda folder: pa.Table.from_pylist(RECORDS),
    "dataset": lambda folder: datasets.Dataset.from_list(RECORDS),
    "records": lambda folder: iter(RECORDS),
}


@pytest.fixture
def store(tokenize, tmp_path):
    return tokenize(write(tmp_path / "data.jsonl", RECORDS), keep=KEEP, unit_bytes=1500)


@pytest.mark.parametrize("kind", INPUTS)
def test_every_kind_of_input_gives_its_values_and_the_same_tokens(tokenize, tmp_path, kind):
    store = tokenize(INPUTS[kind](tmp_path), keep=KEEP, unit_bytes=1500)
    assert_columns(store, RECORDS)
    assert [store.column(name).dtype for name in KEEP] == [np.int64, object, np.float64, bool]
    assert store.fingerprint == tokenize(RECORDS).fingerprint
    assert store.verify()["documents"] == 60


def test_a_jsonl_dataset_has_them_too_also_from_its_cache(tmp_path, byte_tokenizer):
    paths = [write(tmp_path / "a.jsonl", RECORDS[:20]), write(tmp_path / "b.jsonl", RECORDS[20:])]
    for _ in range(2):
        documents = tokpack.JsonlDataset(paths, tokenizer=byte_tokenizer, keep=KEEP, cache_dir=tmp_path / "cache")
        assert_columns(pickle.loads(pickle.dumps(documents)), RECORDS)
    assert tokpack.JsonlDataset(paths, tokenizer=byte_tokenizer, cache_dir=tmp_path / "cache").columns == []


def test_a_text_file_has_nulls_and_every_turn_has_its_records_values(tokenize, run, tmp_path):
    mixed = tokenize([write(tmp_path / "a.txt", b"plain"), write(tmp_path / "b.jsonl", RECORDS[:1])], keep=["id"])
    assert mixed.column("id").tolist() == [None, 2**60]
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant")]
    chats = run({"messages": turns * 2, "id": "a"}, {"messages": turns, "id": "b"}, split_turns=True, keep=["id"])
    assert chats.column("id").tolist() == ["a", "a", "b"]


@settings(max_examples=40)
@given(
    st.one_of(
        st.lists(st.none() | values, min_size=1, max_size=30)
        for values in (st.text(), st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats() | st.integers(-9, 9))
    )
)
@pytest.mark.filterwarnings("ignore:no record has")
def test_any_value_comes_back_as_it_went_in(byte_tokenizer, values):
    with tempfile.TemporaryDirectory() as folder:
        path = write(Path(folder, "a.jsonl"), [{"text": "a", "value": value} for value in values])
        store = tokpack.tokenize(path, f"{folder}/out", tokenizer=byte_tokenizer, keep=["value"], unit_bytes=200)
        for found, value in zip(store.column("value").tolist(), values, strict=True):
            assert found == value or (found != found and value != value)


def test_they_follow_views_joins_and_saves(store, tokenize, tmp_path):
    order = [50, 3, 3, -1, 17]
    view = store.select(order)
    assert_columns(view, [RECORDS[index] for index in order])
    joined = TokenStore.concat([view, tokenize([{"text": "bare"}]), store])
    records = [*(RECORDS[index] for index in order), {}, *RECORDS]
    assert_columns(joined, records)
    assert_columns(joined.save(tmp_path / "saved", unit_bytes=200), records)
    assert store.filter(store.column("meta.score") < 5).column("meta.score").tolist() == [0, 1, 2, 3]
    assert store.select([]).column("url").tolist() == []


def test_a_long_column_is_read_in_any_order(tokenize):
    store = tokenize(({"text": "a", "id": str(number)} for number in range(20_000)), keep=["id"])
    order = np.random.default_rng(0).permutation(20_000)[:5000]
    assert store.select(order).column("id").tolist() == list(map(str, order))


def test_a_saved_store_is_reused_only_with_the_same_values(tokenize, tmp_path):
    first, second = (tokenize([{"text": "a", "id": id}], keep=["id"]) for id in (1, 2))
    first.save(tmp_path / "saved")
    first.save(tmp_path / "saved")
    with pytest.raises(tokpack.MismatchError, match="already holds a store"):
        second.save(tmp_path / "saved")


def test_they_follow_the_parquet_export_and_show(store, tmp_path):
    table = pq.read_table(*store.export(tmp_path / "documents.parquet", "parquet"))
    assert {name: table[name].to_pylist() for name in KEEP} == {name: expected(RECORDS, name) for name in KEEP}
    for row in pq.read_table(*store.export(tmp_path / "rows.parquet", "parquet", seq_len=40)).to_pylist():
        texts = bytes(id if id < 256 else 10 for id in row["input_ids"]).decode().splitlines()
        assert [f"document {id - 2**60}" for id in row["id"]] == texts
    shown = json.loads(run_cli("show", store.path, -2, "--json").stdout)["columns"]
    assert shown == {name: expected(RECORDS, name)[-2] for name in KEEP}


def test_they_follow_traces_and_batches(store, tokenize):
    data = {"kept": PackedDataset(store, 40), "bare": PackedDataset(tokenize([{"text": "bare"}] * 90), 40)}
    loader = Loader(data, global_batch_size=8, dp_rank=1, dp_world_size=2)
    batch = next(iter(loader))
    pieces = loader.trace(0)
    assert set(batch.sources) == {"kept", "bare"}
    for name in KEEP:
        values = [expected(RECORDS, name)[piece["document"]] if piece["source"] == "kept" else None for piece in pieces]
        assert [piece.get("columns", {}).get(name) for piece in pieces] == values
        micro_batches = pickle.loads(pickle.dumps(batch)).micro_batches(2)
        assert [value for micro in micro_batches for value in micro.column(name).tolist()] == values
    with pytest.raises(ValueError, match="Did you mean 'url'"):
        batch.column("urll")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("7", "holds a string, and an earlier record's holds an integer"),
        (True, "holds a boolean"),
        ([7], "holds a list"),
        ({"a": 7}, "holds an object"),
        (2**64, "beyond 64 signed bits"),
    ],
)
def test_another_type_is_a_located_error_or_a_counted_skip(tokenize, tmp_path, value, message):
    records = [{"text": f"document {number}", "id": value if number == 41 else number} for number in range(60)]
    path = write(tmp_path / "data.jsonl", records)
    with pytest.raises(tokpack.InputError, match=f"line 42: .*{message}") as raised:
        tokenize(path, tmp_path / "out", keep=["id"], unit_bytes=300)
    assert raised.value.reason == "bad_column"
    with pytest.warns(tokpack.TokenLossWarning, match="bad_column"):
        store = tokenize(path, tmp_path / "out", keep=["id"], unit_bytes=300, on_error="skip")
    assert store.column("id").tolist() == [*range(41), *range(42, 60)]
    assert store.skipped() == [(str(path), 42, "bad_column")]
    assert tree(store.path) == tree(tokenize_quietly(tokenize, path, keep=["id"], unit_bytes=300, on_error="skip").path)


def tokenize_quietly(tokenize, *arguments, **options):
    with pytest.warns(tokpack.TokenLossWarning):
        return tokenize(*arguments, **options)


@pytest.mark.parametrize("unit_bytes", [30, 10**6])
def test_a_clash_that_shows_late_is_located_too(tokenize, tmp_path, byte_tokenizer, unit_bytes):
    path = write(tmp_path / "data.jsonl", [{"text": "a", "id": id} for id in (1, 2**60, 3, 0.5)])
    with pytest.raises(tokpack.InputError, match=r"line 4: .*a float.*which a float may round"):
        tokenize(path, keep=["id"], unit_bytes=unit_bytes)
    with pytest.raises(tokpack.InputError, match="line 4: "):
        tokpack.JsonlDataset(path, tokenizer=byte_tokenizer, keep=["id"], cache_dir=tmp_path / "cache")


def test_mistakes_are_named(store, tokenize):
    with pytest.warns(UserWarning, match="no record has a value for the kept field .ulr."):
        assert tokenize(RECORDS, keep=["ulr"]).column("ulr").mask.all()
    with pytest.raises(tokpack.InputError, match=r"record 1: .*type time"):
        tokenize(pa.table({"text": ["a"], "when": [datetime.time(12)]}), keep=["when"])
    with pytest.raises(ValueError, match="keep names"):
        tokenize(RECORDS, keep=["meta", "meta.score"])
    with pytest.raises(ValueError, match="no column 'source'"):
        store.column("source")
    with pytest.raises(tokpack.MismatchError, match="different types"):
        TokenStore.concat([store, tokenize([{"text": "a", "id": "x"}], keep=["id"])]).column("id")


def test_all_files_have_one_schema(store):
    files = sorted(store.path.glob("columns/*.parquet"))
    assert len(files) > 3 and len({pq.read_schema(file) for file in files}) == 1


def test_reading_a_column_reads_nothing_else(tokenize):
    records = [{"text": "a", "id": id, "url": random.Random(id).randbytes(100).hex()} for id in range(50)]
    store = tokenize(records, keep=["id", "url"])
    for file in store.path.glob("tokens/*"):
        file.unlink()
    [file] = store.column_files
    url = pq.read_metadata(file).row_group(0).column(1)
    flip(file, 8 * (url.data_page_offset + url.total_compressed_size // 2))
    reopened = tokpack.open(store.path)
    assert reopened.column("id").tolist() == expected(records, "id")
    for read in (lambda: reopened.column("url"), reopened.verify):
        with pytest.raises(tokpack.StoreError, match=r"parquet is damaged"):
            read()
