import numpy as np
import pytest
import tokpack
import torch
from common import documents
from olmo_core.data import DataCollator, NumpyPackedFSLDataset
from olmo_core.data.utils import InstancePacker, iter_document_indices, write_document_indices


@pytest.mark.parametrize("bos_id", [None, 1])
def test_boundaries_are_olmo_cores(tmp_path, bos_id):
    tokens, path = np.append(np.random.default_rng(0).integers(0, 6, 5000), 0).astype(np.uint32), tmp_path / "part.npy"
    tokens.tofile(path)
    scanned = iter_document_indices(path, eos_token_id=0, bos_token_id=bos_id, dtype=np.uint32)
    expected = [tokens[start:end].tolist() for start, end in scanned]
    assert documents(tokpack.open(path, dtype=np.uint32, eos_id=0, bos_id=bos_id)) == expected
    write_document_indices(path, dtype=np.uint32, eos_token_id=2)
    tokens[: np.flatnonzero(tokens == 2)[-1] + 1].tofile(path)
    stored = iter_document_indices(path, use_array_if_local=False, dtype=np.uint32)
    assert documents(tokpack.open(path)) == [tokens[start:end].tolist() for start, end in stored]


def test_best_fit_makes_olmo_cores_packs():
    lengths = np.random.default_rng(0).lognormal(6.4, 0.5, 20_000).clip(16, 2048).astype(np.int64)
    packs, spans, _ = InstancePacker(2048).pack_documents(np.stack([lengths.cumsum() - lengths, lengths.cumsum()], 1))
    theirs = [np.diff(spans[pack]).ravel().tolist() for pack in packs]
    assert [[end for _, _, end in pack] for pack in tokpack.pack(lengths, 2048, seed=None)] == theirs


def test_items_follow_the_packed_dataset(tmp_path):
    tokens, masks = tmp_path / "token_ids_part_0000.npy", tmp_path / "labels_mask_part_0000.npy"
    np.array([5, 6, 7, 0, 8, 0], np.uint16).tofile(tokens)
    np.array([0, 0, 1, 1, 0, 1], bool).tofile(masks)
    ids = {"pad_token_id": 1, "eos_token_id": 0, "vocab_size": 9, "dtype": np.uint16}
    theirs = NumpyPackedFSLDataset(
        tokens, sequence_length=8, label_mask_paths=[masks], generate_doc_lengths=True, **ids
    )
    theirs.work_dir = tmp_path / "work"
    theirs.prepare()
    ours = tokpack.PackedDataset(tokpack.open(tokens, dtype=np.uint16, eos_id=0), 8, format="olmo", pad_id=1)
    item = {name: torch.from_numpy(values) for name, values in ours[0].items()}
    torch.testing.assert_close(item, {name: values for name, values in theirs[0].items() if name != "metadata"})
    assert DataCollator(pad_token_id=1)([item, item])["max_doc_lens"] == [4, 4]


def test_the_packed_dataset_reads_an_export_whole_on_stored_boundaries(tmp_path):
    generator = np.random.default_rng(0)
    sequences = [generator.integers(2, 999, length) for length in generator.integers(2, 60, 300)]
    store = tokpack.TokenStore.from_tokens(sequences, loss_masks=[ids % 3 > 0 for ids in sequences])
    store.export(tmp_path / "out", "olmo", part_bytes=5000)
    paths, masks = (sorted((tmp_path / "out").glob(f"{name}*.npy")) for name in ("token_ids", "labels_mask"))
    options = {"pad_token_id": 1, "eos_token_id": 0, "vocab_size": 999, "dtype": np.uint16, "use_array_if_local": False}
    theirs = NumpyPackedFSLDataset(
        *paths, sequence_length=64, label_mask_paths=masks, generate_doc_lengths=True, **options
    )
    theirs.work_dir = tmp_path / "work"
    theirs.prepare()
    items = [theirs[index] for index in range(len(theirs))]
    found = [
        ids.tolist() for item in items for ids in item["input_ids"].split(item["doc_lens"].tolist()) if ids[0] != 1
    ]
    assert sorted(found) == sorted(documents(store)) and len(paths) > 2
    assert all(
        torch.equal(item["label_mask"], (item["input_ids"] % 3 > 0) & (item["input_ids"] != 1)) for item in items
    )
