"""What a notebook shows of each public object says what it holds, and costs next to nothing."""

import inspect

import numpy as np
import public_api
import pytest
import tokpack
from common import GPT2, write
from tokpack._store.store import MOST_COUNTED_FOR_REPR
from tokpack.adapters import Feed


@pytest.fixture
def store():
    return tokpack.TokenStore.from_tokens([[5, 6, 7], [8, 9, 10, 11]] * 4)


@pytest.fixture
def dataset(store):
    return tokpack.PackedDataset(store, 8)


@pytest.fixture
def run(store):
    stages = [tokpack.Stage(steps=1, seq_len=8, global_batch_size=2), tokpack.Stage(steps=2, seq_len=16)]
    return tokpack.Run({"web": store, "code": store[:3]}, stages, max_repeats=None)


def test_no_public_class_shows_only_its_address():
    classes = {name: value for name, value in public_api.public_objects() if inspect.isclass(value)}
    classes |= dict(public_api.adapters())
    classes |= {name: getattr(tokpack.adapters, name) for name in tokpack.adapters.__all__}
    assert len(classes) > 25
    assert [name for name, cls in classes.items() if cls.__repr__ is object.__repr__] == []


def test_a_store_shows_its_size_and_what_it_has(store, tmp_path):
    pairs = tokpack.TokenStore.from_tokens([[5, 6], [5, 7]], loss_masks=[[0, 1], [0, 1]], pairs=True)
    saved = store.save(tmp_path / "store")
    assert repr(saved) == f"<TokenStore '{tmp_path}/store', 8 documents, 28 tokens>"
    assert repr(saved.revisions) == "<1 revision of 8 documents>"
    assert repr(pairs) == "<TokenStore 2 documents in 1 pair, 4 tokens, with loss masks>"
    assert repr(store[:1].with_column("score", [1])) == "<TokenStore 1 document, 3 tokens, columns 'score'>"


def test_a_large_view_is_shown_without_adding_up_its_lengths(tmp_path):
    count = MOST_COUNTED_FOR_REPR + 2
    whole = tokpack.TokenStore.from_tokens(np.ones((count, 1), int)).save(tmp_path / "store")
    assert repr(whole).endswith(f"{count:,} documents, {count:,} tokens>")
    assert repr(whole[1:]) == f"<TokenStore {count - 1:,} documents>"


def test_plans_and_datasets_show_how_full_they_are(dataset):
    assert repr(dataset.plan) == "<PackPlan best-fit, 4 packs of 8, 87.50% full, 0 tokens dropped>"
    assert repr(dataset) == f"<PackedDataset 4 rows of 8, 87.50% full, format 'hf', from {dataset.documents!r}>"
    assert repr(tokpack.reference.pack([3], 4)) == "<reference.Plan of length 1, seq_len 4, 75.00% full>"


def test_a_loader_shows_where_it_stands_and_does_not_move(dataset):
    loader = tokpack.Loader(dataset, global_batch_size=2)
    next(iter(loader))
    state = loader.state_dict()
    assert repr(loader) == "<Loader at step 1 of 2, batches of 2 rows of 8>"
    assert repr(Feed(loader, 1, 2)) == f"<Feed for rank 1 of 2, from {loader!r}>"
    assert repr(loader.as_dataset()) == "<RowsInOrder 4 rows of 8, format 'hf'>"
    assert repr(loader.stateful()) == "<Stateful for torch.distributed.checkpoint, with the key 'state'>"
    assert loader.state_dict() == state
    assert repr(tokpack.Loader.for_evaluation(dataset, global_batch_size=4)).startswith("<Loader for evaluation at")


def test_an_endless_blend_shows_its_rank_and_its_first_sources(dataset):
    blend = dict.fromkeys("abcdefg", dataset)
    loader = tokpack.Loader(blend, global_batch_size=2, epochs=None, dp_rank=1, dp_world_size=2)
    assert repr(loader) == (
        "<Loader at step 0 with no end, batches of 2 rows of 8, rank 1 of 2, from 'a', 'b', 'c', 'd', 'e' and 2 more>"
    )
    assert repr(loader.as_dataset()) == "<RowsInOrder endless rows of 8, format 'hf'>"


def test_a_loader_of_a_run_shows_the_stage_that_it_is_in(run):
    loader = tokpack.Loader(run)
    assert repr(run) == "<Run of 3 steps in 2 stages, from 'web', 'code'>"
    assert repr(loader) == "<Loader at step 0 of 3, batches of 2 rows of 8, from 'code', 'web'>"
    assert repr(loader.as_dataset(stages=1)) == "<RowsInOrder 4 rows of 16, format 'hf'>"
    list(loader)
    assert repr(loader) == "<Loader at step 3 of 3, batches of 2 rows of 16, from 'code', 'web'>"


def test_a_batch_shows_the_shape_of_each_field(dataset):
    batch = next(iter(tokpack.Loader(dataset, global_batch_size=2, seq_idx=False)))
    del batch["cu_seq_lens_q"], batch["cu_seq_lens_k"], batch["max_length_q"], batch["max_length_k"]
    assert repr(batch).splitlines() == [
        "<Batch of step 0",
        "  input_ids     int64 (2, 8)",
        "  labels        int64 (2, 8)",
        "  position_ids  int64 (2, 8)",
        "  use_cache     False>",
    ]
    assert repr(batch.rows) == f"<BatchRows 2 rows of 8, {batch.is_token().sum()} tokens before the padding>"


def test_a_batch_that_another_library_has_rebuilt_can_be_shown():
    assert repr(tokpack.Batch({"input_ids": np.zeros(3, np.int32)})) == "<Batch\n  input_ids  int32 (3,)>"
    assert repr(tokpack.Batch()) == "<Batch>"


def test_showing_a_batch_does_not_build_its_mask():
    pairs = tokpack.TokenStore.from_tokens([[5, 6], [5, 7]], loss_masks=[[0, 1], [0, 1]], pairs=True)
    batch = next(iter(tokpack.Loader(tokpack.PackedDataset(pairs, 4, share_prefix=True), global_batch_size=1)))
    assert "attention_mask  mask (1, 1, 4, 4)" in repr(batch)
    assert not dict.get(batch, "attention_mask").is_built


def test_records_and_streams_show_their_files(tmp_path):
    files = [write(tmp_path / name, ["a", "b"]) for name in ("a.jsonl", "b.jsonl")]
    assert repr(tokpack.JsonlDataset(files[0], cache_dir=tmp_path / "c")) == f"<JsonlDataset 2 records in '{files[0]}'>"
    assert repr(tokpack.JsonlDataset(files, cache_dir=tmp_path / "c")) == "<JsonlDataset 4 records in 2 files>"
    stream = tokpack.StreamingDataset(files[0], tokenizer=GPT2, seq_len=8)
    assert repr(stream) == f"<StreamingDataset rows of 8 from '{files[0]}', epoch 0>"
    stream = tokpack.StreamingDataset(files, tokenizer=GPT2, seq_len=8, num_samples=3, dp_rank=1, dp_world_size=2)
    assert repr(stream) == "<StreamingDataset 3 rows of 8 from 2 files, epoch 0, rank 1 of 2>"


def test_a_collator_shows_the_call_that_makes_it():
    assert repr(tokpack.hf.Collator("np", padding_free=True)) == "Collator('np', seq_idx=None, padding_free=True)"
