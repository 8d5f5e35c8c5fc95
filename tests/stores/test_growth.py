"""What views, revisions and columns hold grows no faster than they do."""

import datetime
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest
import tokpack
from common import documents, random_store, write
from tokpack import TokenStore


@pytest.mark.parametrize("reason", [None, "other"])
def test_a_small_view_pickles_small_whatever_its_parent(tmp_path, reason):
    store = random_store(400_000, (1, 3)).save(tmp_path / "store")
    views = [store.filter(np.arange(len(store)) % 480 == rest, reason=reason) for rest in range(3)]
    views.append(store.split([0.999, 0.001])[1])
    views.append(store.filter(store.lengths > 1, reason=reason))
    pickled = pickle.dumps(views)
    assert len(pickled) < 80_000
    for one, other in zip(views, pickle.loads(pickled), strict=True):
        assert np.array_equal(one.indices, other.indices) and one.counts == other.counts


def test_a_store_is_listed_and_verified_once_however_often_it_is_split_and_joined(tmp_path):
    store = view = random_store(300, (1, 9)).save(tmp_path / "store", unit_bytes=500)
    view = view.with_token_column("copy", store)
    for seed in range(100):
        view = TokenStore.concat(view.split([0.5, 0.5], seed))
    assert view._native.shard_names() == store._native.shard_names()
    assert documents(view) == documents(store.select(view.indices)) and sorted(view.indices) == list(range(300))
    assert [view.token_column("copy", index).tolist() for index in range(300)] == documents(view)
    assert view.verify() == tokpack.open([store.path] * 3).verify() == store.verify()


def test_a_state_tells_two_joins_of_one_store_apart(tmp_path):
    store = TokenStore.from_tokens([[5, 6]] * 400).save(tmp_path / "store")

    def loader(*parts):
        return tokpack.Loader(tokpack.PackedDataset(TokenStore.concat(parts), 8), global_batch_size=2)

    state = loader(store[:100], store[200:300]).state_dict()
    loader(store[:100], store[200:300]).load_state_dict(state)
    with pytest.raises(tokpack.MismatchError, match="the fingerprint of the view"):
        loader(store[:100], store[300:]).load_state_dict(state)


def test_revisions_are_a_sequence(tokenize, tmp_path):
    for number in range(4):
        store = tokenize([{"text": str(number)}], tmp_path / "store", append=True)
    assert [len(each) for each in store.revisions] == [1, 2, 3, 4] and store.revisions[-1] is store
    assert [len(each) for each in store.revisions[1:-1]] == [2, 3] and len(store[:2].revisions) == 1
    with pytest.raises(IndexError):
        store.revisions[4]


@pytest.mark.parametrize("count", [1, 40, 30_000])
def test_scattered_and_repeated_values_are_those_of_the_whole_column(tmp_path, count):
    values = [None if number % 7 == 0 else f"site {number % 24}" for number in range(40_000)]
    store = random_store(40_000, (1, 3)).with_column("site", values).with_column("number", np.arange(40_000))
    store = store.save(tmp_path / "store", unit_bytes=70_000)
    indices = np.append(np.random.default_rng(count).integers(0, 40_000, count), [8191, 8192, 8192])
    assert store.select(indices).column("number").tolist() == indices.tolist()
    assert store.select(indices).column("site").tolist() == [values[index] for index in indices]
    assert len(set(map(id, store.column("site").compressed()))) == 24


def test_each_of_many_kept_fields_goes_to_its_column(tokenize):
    flat = {f"score_{number}": number for number in range(500)}
    record = {"text": "a", **flat, "meta": {"a.b": 1, "c": {"d": 2}}, "meta.e": 3}
    store = tokenize([record], keep=[*flat, "meta.a.b", "meta.c.d", "meta.e"])
    assert [store.column(name)[0] for name in store.columns] == [*range(500), 1, 2, 3]


TIMES = [
    datetime.datetime(1969, 12, 31, 23, 59, 59),
    datetime.datetime(2026, 1, 2, 3, 4, 5),
    datetime.datetime(2026, 1, 2, 3, 4, 5, 120_000),
    None,
]


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
def test_timestamps_and_dates_are_kept_as_iso_text_from_tables_and_records(tokenize, tmp_path, unit):
    zone = datetime.timezone(datetime.timedelta(hours=2))
    rows = [
        {"text": "a", "at": at, "day": at and at.date(), "meta": {"zoned": at and at.replace(tzinfo=zone)}}
        for at in TIMES
    ]
    table = pa.Table.from_pylist(rows)
    table = table.set_column(1, "at", table["at"].cast(pa.timestamp(unit)))
    pyarrow.dataset.write_dataset(table, tmp_path / "data", format="parquet")
    with_nat = [row | {"at": pd.Timestamp(row["at"])} for row in rows]
    for source in table, tmp_path / "data", rows, with_nat:
        store = tokenize(source, keep=["at", "day", "meta.zoned"])
        assert store.column("at").tolist() == [at and at.isoformat() for at in TIMES]
        assert store.column("day").tolist() == ["1969-12-31", "2026-01-02", "2026-01-02", None]
        assert store.column("meta.zoned")[1] == "2026-01-02T01:04:05+00:00"
        assert len(store.filter(store.column("at") >= "2026-01-01")) == 2


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_hive_partitions_are_kept_as_arrow_wrote_them(tokenize, tmp_path, format):
    columns = {"text": list("abcd"), "site": ["a/b=c é", "5", None, "5"], "year": [2024, -1, 2024, 2025]}
    columns["month"] = ["01", "12", "12", "12"]
    keep = ["site", "year", "month"]
    pyarrow.dataset.write_dataset(
        pa.table(columns), tmp_path / "data", format=format, partitioning=keep, partitioning_flavor="hive"
    )
    store = tokenize(tmp_path / "data", keep=keep)
    store = store.select(np.argsort([ids[0] for ids in store]))
    assert all(store.column(name).tolist() == columns[name] for name in keep)


def test_equal_files_in_other_partitions_are_other_records(tokenize, tmp_path):
    english = write(tmp_path / "data/lang=en/part.jsonl", ["OK", {"text": "Oui", "lang": "fr"}])
    assert tokenize(english, tmp_path / "store", keep=["lang"]).column("lang").tolist() == ["en", "fr"]
    for name in "de", "nl":
        write(tmp_path / f"data/lang={name}/part.jsonl", english.read_bytes())
    grown = tokenize(tmp_path / "data", tmp_path / "store", keep=["lang"], append=True)
    assert grown.column("lang")[::2].tolist() == ["en", "de", "nl"]

    tokenize(english, tmp_path / "moved", keep=["lang"])
    moved = tokenize(tmp_path / "data/lang=de", tmp_path / "moved", keep=["lang"], overwrite=True)
    assert moved.column("lang")[0] == "de"
    write(tmp_path / "data/lang=it/part.jsonl", english.read_bytes())
    tokenize(tmp_path / "data/lang=it", tmp_path / "moved", keep=["lang"], append=True)
    assert tokpack.open(tmp_path / "moved").column("lang")[::2].tolist() == ["de", "it"]


def test_a_partition_takes_the_type_that_its_column_has_already(tokenize, tmp_path):
    for month in "12", "01":
        write(tmp_path / f"data/month={month}/part.jsonl", [month])
        store = tokenize(tmp_path / "data", tmp_path / "store", keep=["month"], append=True)
    assert store.column("month").tolist() == [12, 1]
    write(tmp_path / "data/month=May/part.jsonl", ["May"])
    with pytest.raises(tokpack.InputError, match="by the name of a folder above this file"):
        tokenize(tmp_path / "data", tmp_path / "store", keep=["month"], append=True)


def test_numpys_times_become_iso_text_too(tokenize):
    times = np.array(["2026-01-02T03:04:05", "NaT"], "datetime64[s]")
    store = tokenize([{"text": "a", "at": time} for time in times], keep=["at"])
    expected = ["2026-01-02T03:04:05", None]
    assert store.column("at").tolist() == store.with_column("at", times).column("at").tolist() == expected
