"""Rows by example, in every format."""

import pickle

import numpy as np
import pyarrow.parquet
import pytest
import tokpack
from tokpack import PackedDataset, TokenStore

X = -100
STORE = TokenStore.from_tokens([[11, 12, 13, 9], [21, 22, 9]], loss_masks=[[1, 0, 1, 1], [1, 1, 1]], eos_id=9)


def row(store=STORE, seq_len=9, **options):
    return {name: values.tolist() for name, values in PackedDataset(store, seq_len, seed=None, **options)[0].items()}


def test_hf():
    assert row() == {
        "input_ids": [11, 12, 13, 9, 21, 22, 9, 9, 9],
        "labels": [X, X, 13, 9, X, 22, 9, X, X],
        "position_ids": [0, 1, 2, 3, 0, 1, 2, 0, 1],
    }
    assert {values.dtype for values in PackedDataset(STORE, 9)[0].values()} == {np.dtype(np.int64)}


def test_shifted():
    assert row(format="shifted") == row() | {"labels": [X, 13, 9, X, 22, 9, X, X, X]}


def test_megatron():
    assert row(format="megatron", pad_id=0) == {
        "tokens": [11, 12, 13, 9, 21, 22, 9, 0, 0],
        "labels": [12, 13, 9, 21, 22, 9, 0, 0, 0],
        "loss_mask": [0, 1, 1, 0, 1, 1, 0, 0, 0],
        "position_ids": [0, 1, 2, 3, 0, 1, 2, 0, 1],
        "cu_seqlens": [0, 4, 7, 9, 9, 9, 9, 9, 9, 9],
        "max_seqlen": 4,
    }


def test_olmo():
    assert row(format="olmo") == {
        "input_ids": row()["input_ids"],
        "label_mask": [label != X for label in row()["labels"]],
        "doc_lens": [4, 3, 2],
    }


def test_classic_rows():
    classic = row(seq_len=7, separate_documents=False)
    assert (classic["labels"], classic["position_ids"]) == ([X, X, 13, 9, 21, 22, 9], [0, 1, 2, 3, 4, 5, 6])


def test_alignment_and_long_padding():
    aligned = row(seq_len=9, align=3, pad_id=0)
    assert aligned["input_ids"] == [11, 12, 13, 9, 0, 0, 21, 22, 9]
    assert aligned["position_ids"] == [0, 1, 2, 3, 4, 5, 0, 1, 2]
    assert row(seq_len=600, format="olmo")["doc_lens"] == [4, 3, 256, 256, 81]
    assert row(seq_len=2048, align=512, format="olmo")["doc_lens"] == [512] * 4


@pytest.mark.parametrize("format", ["hf", "shifted", "megatron", "olmo"])
def test_many_rows_at_once_equal_single_ones(format):
    generator = np.random.default_rng(0)
    store = TokenStore.from_tokens([generator.integers(0, 99, length) for length in generator.integers(1, 900, 2000)])
    dataset = PackedDataset(store, 512, format=format)
    together = dataset.rows(range(-1, len(dataset) - 1))
    for at, item in enumerate([dataset[-1], *list(dataset)[:-1]]):
        for name, values in item.items():
            assert np.array_equal(
                np.trim_zeros(together[name][at]) if name == "doc_lens" else together[name][at], values
            )


@pytest.mark.parametrize(
    ("ids", "mask", "expected", "truncated"),
    [
        ([1, 2, 3, 4], [0, 1, 1, 1], [1, 2, 3, 4], 0),
        ([1, 2, 3, 4, 5], [0, 1, 1, 1, 1], [1, 2, 3, 9], 1),
        ([1, 2, 3, 4, 5], [0, 1, 1, 0, 1], [1, 2, 3, 4], 1),
        ([1, 2, 3, 9, 5], [0, 1, 1, 1, 1], [1, 2, 3, 9], 1),
    ],
    ids=["fits exactly", "cut in a reply", "cut in an untrained span", "cut just after an EOS"],
)
@pytest.mark.filterwarnings("ignore::tokpack.TokenLossWarning")
def test_terminate(ids, mask, expected, truncated):
    store = TokenStore.from_tokens([ids], loss_masks=[mask], eos_id=9)
    dataset = PackedDataset(store, 4, overflow="terminate")
    assert dataset[0]["input_ids"].tolist() == expected
    assert dataset[0]["labels"].tolist() == np.where(mask[:4], expected, X).tolist()
    assert (dataset.plan.stats.documents_truncated, store[0].tolist()) == (truncated, ids)


def test_nothing_to_learn_is_dropped_and_counted():
    store = TokenStore.from_tokens([[1, 2, 3, 4], [5, 6]], loss_masks=[[0, 0, 0, 1], [0, 1]])
    with pytest.warns(
        tokpack.TokenLossWarning, match="4 of 6 tokens.*1 dropped; 3 of the tokens.*nothing to learn"
    ) as caught:
        assert list(PackedDataset(store, 3, overflow="truncate").plan) == [[(1, 0, 2)]]
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(tokpack.PlanError, match="nothing is left to train on"):
        PackedDataset(store.select([0]), 3, overflow="truncate")


@pytest.mark.filterwarnings("ignore::tokpack.TokenLossWarning")
def test_a_cut_document_ends_in_the_eos_of_its_own_store(tmp_path):
    first, second, third = (tokpack.TokenStore.from_tokens([[10 * eos] * 9], eos_id=eos) for eos in (1, 2, 3))
    joined = tokpack.TokenStore.concat([first, tokpack.TokenStore.concat([second, third]).select([1, 0])])
    dataset = tokpack.PackedDataset(joined, 3, overflow="terminate")
    expected = [[10, 10, 1], [20, 20, 2], [30, 30, 3]]
    for rows in (dataset, pickle.loads(pickle.dumps(dataset))):
        assert sorted(row["input_ids"].tolist() for row in rows) == expected
    [path] = joined.export(tmp_path / "rows.parquet", "bridge", seq_len=2, overflow="terminate")
    assert sorted(pyarrow.parquet.read_table(path)["input_ids"].to_pylist()) == expected
    with pytest.warns(UserWarning, match="different EOS ids"):
        joined.save(tmp_path / "saved")
