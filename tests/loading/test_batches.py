"""What a batch tells of its segments, and how it is divided."""

import itertools
import pickle

import numpy as np
import pytest
import tokpack
from hypothesis import given
from hypothesis import strategies as st
from tokpack import Loader, PackedDataset, TokenStore

SEQ_LEN = 24
# For each format: its ids, whether a label is trained, and how far its labels are shifted.
FORMATS = {
    "hf": ("input_ids", lambda batch: batch["labels"] != -100, 0),
    "shifted": ("input_ids", lambda batch: batch["labels"] != -100, 1),
    "megatron": ("tokens", lambda batch: batch["loss_mask"] != 0, 1),
    "olmo": ("input_ids", lambda batch: batch["label_mask"], 0),
    "maxtext": ("inputs", lambda batch: batch["targets_segmentation"] != 0, 1),
}


def named_store(first, count, masks=True):
    """A store in which each token's id says its document and its place there. Padding is 0."""
    generator = np.random.default_rng(first)
    documents = [100 * (first + at) + np.arange(generator.integers(2, 30)) for at in range(count)]
    loss_masks = [(generator.random(len(ids)) < 0.7) | (ids % 100 == 1) for ids in documents] if masks else None
    return TokenStore.from_tokens(documents, loss_masks=loss_masks)


def first_batch(packing=None, **options):
    dataset = PackedDataset(named_store(1, 30, masks=False), SEQ_LEN, **(packing or {}))
    return next(iter(Loader(dataset, global_batch_size=4, **options)))


@pytest.mark.filterwarnings("ignore::tokpack.TokenLossWarning")
@given(
    format=st.sampled_from(list(FORMATS)),
    packing=st.fixed_dictionaries(
        {
            "align": st.sampled_from([1, 4]),
            "strategy": st.sampled_from(["best-fit", "concat"]),
            "separate_documents": st.booleans(),
        }
    ),
    padding_free=st.booleans(),
    ranks=st.sampled_from([1, 2]),
    size=st.sampled_from([1, 3]),
    by=st.sampled_from(["token", "sample", "sqrt"]),
)
def test_segments_and_weights_follow_from_the_ids(format, packing, padding_free, ranks, size, by):
    firsts = {"a": 1, "b": 501}
    data = {
        name: PackedDataset(named_store(first, 9, name == "a"), SEQ_LEN, format=format, overflow="split", **packing)
        for name, first in firsts.items()
    }
    options = {"global_batch_size": 6, "drop_last": False, "padding_free": padding_free and format in ("hf", "shifted")}
    loaders = [Loader(data, dp_rank=rank, dp_world_size=ranks, **options) for rank in range(ranks)]
    ids_key, find_trained, shift = FORMATS[format]

    for step in zip(*loaders, strict=True):
        counted = []
        for batch in [micro for whole in step for micro in pickle.loads(pickle.dumps(whole)).micro_batches(size)]:
            ids = batch[ids_key]
            segment_ids = batch.segment_ids
            assert np.array_equal(segment_ids < 0, ids == 0)
            assert np.unique(segment_ids[ids > 0]).tolist() == list(range(len(batch.documents)))
            named = np.roll(ids, -shift, axis=1)
            is_trained = find_trained(batch)
            sums = batch.sum_by_segment(np.where(is_trained, named, np.nan))
            weights = batch.loss_weights(by)
            assert not weights[~is_trained].any()
            for segment, (source, document) in enumerate(zip(batch.sources, batch.documents, strict=True)):
                own = ids[segment_ids == segment]
                assert set(own // 100) == {firsts[source] + document} and (np.diff(own) == 1).all()
                is_target = is_trained & np.isin(named, own)
                assert sums[segment] == named[is_target].sum()
                counted += [(weight, is_target.sum()) for weight in weights[is_target]]
        weights, counts = np.array(counted).T
        expected = {"token": counts**0, "sample": 1 / counts, "sqrt": counts**-0.5}[by]
        assert weights == pytest.approx(expected / expected.sum())
        assert len(counted) == step[0].global_targets


def test_sums_and_weights_after_the_labels_were_changed():
    batch = first_batch()
    ones = np.ones_like(batch["labels"])
    counts = batch.sum_by_segment(ones)
    weights = batch.loss_weights("sample")
    labels = batch.pop("labels")
    assert np.array_equal(batch.loss_weights("sample"), weights)

    batch["labels"] = np.where(batch.segment_ids == 0, -100, labels)
    assert batch.sum_by_segment(ones).tolist() == [0, *counts[1:]]
    with pytest.raises(ValueError, match="would not add up to 1"):
        batch.loss_weights("sample")
    with pytest.raises(ValueError, match=r"shaped like the labels, \(4, 24\)"):
        batch.sum_by_segment(ones[:, 1:])


@pytest.mark.parametrize("padding_free", [False, True])
def test_micro_batches_keep_what_was_changed(padding_free):
    batch = first_batch(padding_free=padding_free, seq_idx=True)
    batch["labels"] = batch["input_ids"] + 1
    batch["position_ids"] += 7
    batch |= {"both": np.stack([batch["input_ids"]] * 2, axis=-1), "row": list("abcd"), "use_cache": False}
    batch["document"] = batch.documents
    del batch["max_length_k"]
    untouched = first_batch(padding_free=padding_free, seq_idx=True).micro_batches(2)

    for micro, plain, rows in zip(batch.micro_batches(2), untouched, ("ab", "cd"), strict=True):
        assert list(micro) == list(batch)
        assert np.array_equal(micro["labels"], plain["input_ids"] + 1)
        assert np.array_equal(micro["position_ids"], plain["position_ids"] + 7)
        assert np.array_equal(micro["both"][..., 1], plain["input_ids"])
        assert np.array_equal(micro["document"], plain.documents)
        assert micro["row"] == list(rows) and micro["use_cache"] is False
        for name in ("cu_seq_lens_q", "seq_idx"):
            assert np.array_equal(micro[name], plain[name]) and micro[name].min() == 0


@pytest.mark.parametrize("padding_free", [False, True])
@pytest.mark.parametrize("layout", ["contiguous", "zigzag", "zigzag-documents"])
def test_context_slices_keep_what_was_changed(padding_free, layout):
    batch = first_batch({"align": 4 if layout == "zigzag-documents" else 1}, padding_free=padding_free)
    is_trained = (batch["labels"] != -100) & (batch["input_ids"] % 2 == 0)
    batch["labels"] = np.where(is_trained, batch["labels"], -100)
    batch |= {"own": batch["input_ids"] * 2, "use_cache": False}
    parts = [batch.context_slice(rank, 2, layout) for rank in range(2)]
    targets = np.concatenate([part["shift_labels"][part["shift_labels"] != -100] for part in parts])
    assert sorted(targets) == sorted(batch["input_ids"][is_trained])
    for part in parts:
        assert np.array_equal(part["own"][part["own"] > 0], 2 * part["input_ids"][part["own"] > 0])
        assert part["use_cache"] is False
    assert sum(part["own"].sum() for part in parts) == batch["own"].sum()


@pytest.mark.parametrize(
    ("change", "divide"),
    [
        ({"table": np.ones(99)}, lambda batch: batch.micro_batches(2)),
        ({"nested": {"ids": 1}}, lambda batch: batch.micro_batches(2)),
        ({"cu_seq_lens_q": np.array([0, 96])}, lambda batch: batch.micro_batches(2)),
        ({"mask": np.ones((4, 1, 24, 24))}, lambda batch: batch.context_slice(0, 2)),
        ({"weights": np.ones((4, 23))}, lambda batch: batch.context_slice(0, 2)),
        ({"mask": np.ones((4, 24, 24))}, lambda batch: batch.context_slice(0, 2)),
    ],
)
def test_a_change_that_cannot_be_kept_is_refused(change, divide):
    batch = first_batch()
    batch |= change
    with pytest.raises(ValueError, match=repr(*change)):
        divide(batch)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_each_document_is_zigzagged_by_itself(size):
    batch = first_batch({"align": 2 * size, "format": "megatron"})
    for rank, row in itertools.product(range(size), range(4)):
        expected = []
        for start, end in itertools.pairwise(np.unique(batch["cu_seqlens"][row])):
            parts = np.split(batch["tokens"][row, start:end], 2 * size)
            expected += [*parts[rank], *parts[-1 - rank]]
        part = batch.context_slice(rank, size, "zigzag-documents")
        assert part["tokens"][row].tolist() == expected
        assert np.array_equal(part["cu_seqlens"], batch["cu_seqlens"])
    with pytest.raises(ValueError, match=f"align={2 * size}"):
        first_batch().context_slice(0, size, "zigzag-documents")


def test_a_maxtext_row():
    options = {"loss_masks": [[0, 0, 1], [1, 1]], "align": 2, "format": "maxtext", "strategy": "next-fit", "seed": None}
    expected = {
        "inputs": [[5, 6, 7, 0, 8, 9, 0, 0]],
        "inputs_position": [[0, 1, 2, 0, 0, 1, 0, 0]],
        "inputs_segmentation": [[1, 1, 1, 0, 2, 2, 0, 0]],
        "targets": [[0, 7, 0, 0, 9, 0, 0, 0]],
        "targets_position": [[0, 1, 2, 0, 0, 1, 0, 0]],
        "targets_segmentation": [[0, 1, 0, 0, 2, 0, 0, 0]],
    }
    for pack_tokens in (tokpack.pack_tokens, tokpack.reference.pack_tokens):
        rows = pack_tokens([[5, 6, 7], [8, 9]], 8, **options)
        assert {name: values.tolist() for name, values in rows.items()} == expected
        assert {values.dtype for values in rows.values()} == {np.dtype(np.int32)}


def test_maxtext_rows_are_the_same_singly_and_in_batches():
    dataset = PackedDataset(named_store(1, 30, masks=False), SEQ_LEN, format="maxtext", align=4)
    [batch] = Loader.for_evaluation(dataset, global_batch_size=len(dataset))
    for name, values in batch.items():
        assert np.array_equal(values, [row[name] for row in dataset])
        assert np.array_equal(values[::-1], dataset.rows(-1 - np.arange(len(dataset)))[name])


@pytest.mark.parametrize("padding_free", [False, True])
def test_the_loader_and_the_collator_give_seq_idx(padding_free):
    dataset = PackedDataset(TokenStore.from_tokens([[5, 6], [7, 8], [1, 2, 3]]), 5, strategy="next-fit", seed=None)
    options = {"seq_idx": True, "padding_free": padding_free}
    [batch] = Loader.for_evaluation(dataset, global_batch_size=2, **options)
    collated = tokpack.hf.Collator("np", **options)(list(dataset))
    assert batch["seq_idx"].tolist() == (
        [[0, 0, 1, 1, 2, 2, 2]] if padding_free else [[0, 0, 1, 1, 2], [0, 0, 0, 1, 1]]
    )
    assert batch["seq_idx"].dtype == collated["seq_idx"].dtype == np.int32
    np.testing.assert_equal(collated, dict(batch))
