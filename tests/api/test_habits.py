"""A call in the manner of `datasets`, pandas or NumPy is refused with the call that tokpack has for it."""

import re

import numpy
import pandas
import pytest
import tokpack
from common import write
from tokpack._store import habits


@pytest.fixture
def names(tmp_path):
    """What the calls below, and the advice for them, may refer to."""
    store = tokpack.TokenStore.from_tokens([[id, id + 1] for id in range(20)])
    return {
        "store": store,
        "data": store,
        "records": tokpack.JsonlDataset(write(tmp_path / "a.jsonl", list("abcdefgh")), cache_dir=tmp_path / "cache"),
        "dataset": tokpack.PackedDataset(store, 4),
        "mask": numpy.arange(20) < 5,
        "indices": [0, 2],
        "n": 3,
        "name": "score",
        "values": numpy.arange(20),
        "start": 1,
        "stop": 3,
        "path": tmp_path / "written.parquet",
        "numpy": numpy,
        "pandas": pandas,
        **{name: getattr(tokpack, name) for name in ("Loader", "PackedDataset")},
    }


@pytest.mark.parametrize(
    ("habit", "error", "advice"),
    [
        ("store.split(0.1)", TypeError, "train, test = data.split([0.9, 0.1])"),
        ("store.split(0.2)", TypeError, "train, test = data.split([0.8, 0.2])"),
        ("store.split(0.95)", TypeError, "train, test = data.split([0.95, 0.05])"),
        ("store.split([0.25])", ValueError, "train, test = data.split([0.75, 0.25])"),
        ("store.split([90, 10])", ValueError, "train, test = data.split([0.9, 0.1])"),
        ("store.split('train')", TypeError, "train, test = data.split([0.9, 0.1])"),
        ("store.split({'train': 0.9, 'test': 0.1})", TypeError, "train, test = data.split([0.9, 0.1])"),
        ("store.split(test_size=0.1)", TypeError, "train, test = data.split([0.9, 0.1])"),
        ("store.train_test_split(0.1)", AttributeError, "train, test = data.split([0.9, 0.1])"),
        ("records.train_test_split(0.1)", AttributeError, "train, test = data.split([0.9, 0.1])"),
        ("store[mask]", TypeError, "data.filter(mask)"),
        ("store[mask.tolist()]", TypeError, "data.filter(mask)"),
        ("store[pandas.Series(mask)]", TypeError, "data.filter(mask)"),
        ("store.select(mask)", TypeError, "data.filter(mask)"),
        ("store[[0, 2]]", TypeError, "data.select(indices)"),
        ("store[numpy.array([0, 2])]", TypeError, "data.select(indices)"),
        ("store[range(2)]", TypeError, "data.select(indices)"),
        ("store.filter([0, 2])", ValueError, "data.select(indices)"),
        ("store['train']", TypeError, "store.split([0.9, 0.1])"),
        ("store[0, :2]", TypeError, "store[0][:10]"),
        ("store.filter(lambda row: True)", TypeError, "store.filter(store.lengths > 10)"),
        ("store.sample(frac=0.1)", TypeError, "data.sample(0.1)"),
        ("store.sample(n=3)", TypeError, "data.sample(n / len(data))"),
        ("store.shuffle(seed=1)", AttributeError, "data.select(numpy.random.permutation(len(data)))"),
        ("store.head()", AttributeError, "data.select(range(5))"),
        ("store.num_rows", AttributeError, "len(data)"),
        ("store.column_names", AttributeError, "store.columns"),
        ("store.add_column('score', values)", AttributeError, "store.with_column(name, values)"),
        ("store.drop_duplicates()", AttributeError, "store.filter(~store.duplicates())"),
        ("store.save_to_disk(path)", AttributeError, "store.save(path)"),
        ("store.to_pandas()", AttributeError, "store.to_hf().to_pandas()"),
        ("store.to_parquet(path)", AttributeError, 'store.export(path, "parquet")'),
        ("records[1:3]", TypeError, "data.select(range(start, stop))"),
        ("records[[0, 2]]", TypeError, "data.select(indices)"),
        ("dataset[:2]", TypeError, "dataset.rows(indices)"),
        ("dataset['labels']", TypeError, "dataset[0]['labels']"),
        ("Loader(store, global_batch_size=2)", TypeError, "PackedDataset(store, seq_len=4096)"),
    ],
)
def test_a_habit_is_refused_with_a_call_that_works(habit, error, advice, names):
    with pytest.raises(error, match=re.escape(advice)):
        eval(habit, names)
    exec(advice, names)


def test_a_field_of_records_is_offered_a_comprehension(names):
    advice = "[record['text'] for record in data]"
    with pytest.raises(TypeError, match=re.escape(advice)):
        names["records"]["text"]
    assert eval(advice, {"data": names["records"]}) == list("abcdefgh")


def test_decode_says_that_it_takes_no_ids(names):
    with pytest.raises(TypeError, match=r"must be one integer, not ndarray\. It takes no ids"):
        names["store"].decode(names["store"][0])


def test_an_index_with_no_known_meaning_is_only_refused(names):
    with pytest.raises(TypeError, match=r"^the index of a document must be one integer, not float$"):
        names["store"][1.0]


def test_libraries_that_look_for_an_attribute_do_not_find_one(names):
    assert [name for name in habits.STORE_ATTRIBUTES if hasattr(names["store"], name)] == []
    with pytest.raises(AttributeError, match=r"^'TokenStore' object has no attribute 'lenghts'$"):
        _ = names["store"].lenghts
