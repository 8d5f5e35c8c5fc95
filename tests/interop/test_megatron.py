import numpy as np
import pytest
import tokpack
import torch
from common import GPT2, documents, mixed_texts, write
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megatron_support import gpt_dataset


@pytest.mark.parametrize(("name", "dtype"), [(GPT2, np.uint16), ("HuggingFaceTB/SmolLM3-3B", np.int32)])
def test_megatron_reads_every_shard(tokenize, tmp_path, name, dtype):
    source = write(tmp_path / "data.jsonl", mixed_texts(1000))
    store = tokenize(source, tokenizer=name, unit_bytes=100_000, special_tokens="text")
    shards = [IndexedDataset(prefix) for prefix in store.prefixes]
    assert len(shards) > 2 and all(shard.index.dtype == dtype for shard in shards)
    assert all(shard.document_indices.tolist() == list(range(len(shard) + 1)) for shard in shards)
    assert [shard[index].tolist() for shard in shards for index in range(len(shard))] == documents(store)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
def test_megatrons_files_open(tmp_path, dtype):
    builder = IndexedDatasetBuilder(str(tmp_path / "data.bin"), dtype)
    for tokens, lengths in [([1, 2, 3], [3]), ([], []), ([4, 5, 127], [1, 2])]:
        builder.add_document(tokens, lengths)
    builder.finalize(str(tmp_path / "data.idx"))
    theirs = IndexedDataset(str(tmp_path / "data"))
    marks = theirs.document_indices
    expected = [[int(id) for at in range(marks[k], marks[k + 1]) for id in theirs[at]] for k in range(len(marks) - 1)]
    assert documents(tokpack.open(tmp_path / "data")) == expected == [[1, 2, 3], [], [4, 5, 127]]


def test_items_follow_gpt_dataset(tmp_path):
    """Megatron's first sample, cut into documents and packed in order, must come out as Megatron gives it."""
    store = tokpack.TokenStore.from_tokens([[*range(1, length), 0] for length in range(3, 20)], eos_id=0).save(
        tmp_path / "s"
    )
    theirs = gpt_dataset(store.prefixes[0], 64, 0, tmp_path / "cache")[0]
    tokens = theirs["tokens"].numpy()
    again = tokpack.TokenStore.from_tokens(tokens, offsets=tokpack.scan_boundaries(tokens, 0))
    ours = tokpack.PackedDataset(again, 64, format="megatron", strategy="next-fit", seed=None)[0]
    assert set(theirs) <= set(ours)
    for name, values in theirs.items():
        # Megatron reads one token past the row for its last label.
        torch.testing.assert_close(torch.from_numpy(ours[name])[:-1], values[:-1], rtol=0, atol=0)


def test_gpt_dataset_reads_an_export_whole(tokenize, tmp_path):
    store = tokenize(write(tmp_path / "data.jsonl", mixed_texts(200)), unit_bytes=10_000)
    store.export(tmp_path / "merged", "megatron")
    theirs = gpt_dataset(str(tmp_path / "merged"), store.counts["tokens"] - 1, store.eos_id, tmp_path / "cache")
    tokens = [*theirs[0]["tokens"].tolist(), int(theirs[0]["labels"][-1])]
    assert tokens == [token for index in theirs.document_index for token in store[index].tolist()]
    assert sorted(theirs.document_index) == list(range(200))
