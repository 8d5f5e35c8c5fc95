"""Other tools' token files. `interop/` has the same with files that those tools wrote."""

import gzip
import struct

import numpy as np
import pytest
import tokpack
from common import documents, write


def olmo(folder, tokens, boundaries, dtype=np.uint16):
    write(folder / "token_ids_part_0000.csv.gz", gzip.compress(boundaries.encode(), mtime=0))
    return write(folder / "token_ids_part_0000.npy", np.array(tokens, dtype).tobytes())


def megatron(prefix, lengths=(2, 1, 3), starts=(0, 4, 6), marks=(0, 1, 2, 3), code=8, tokens=6, version=1):
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", version, code, len(lengths), len(marks))
    arrays = np.array(lengths, "i4").tobytes() + np.array([*starts, *marks], "i8").tobytes()
    write(prefix.with_suffix(".idx"), header + arrays)
    write(prefix.with_suffix(".bin"), np.arange(tokens, dtype="u2").tobytes())
    return prefix


def test_stored_boundaries_win_and_a_change_refuses_the_old_plan(tmp_path):
    path = olmo(tmp_path, [1, 2, 3, 4, 5, 6, 7, 0], "0,4\n4,8\n")
    store = tokpack.open(path, eos_id=0)
    row = tokpack.PackedDataset(store, 8, seed=None)[0]
    assert row["position_ids"].tolist() == [0, 1, 2, 3, 0, 1, 2, 3]
    assert row["labels"].tolist() == [-100, 2, 3, 4, -100, 6, 7, 0]
    assert tokpack.PackedDataset(store, 8, format="olmo")[0]["doc_lens"].tolist() == [4, 4]
    assert len(tokpack.open(path, eos_id=0, boundaries="scan")) == 1
    tokpack.pack(store, 8).save(tmp_path / "old.plan")
    olmo(tmp_path, [1, 2, 3, 4, 5, 6, 7, 0], "0,3\n3,8\n")
    with pytest.raises(tokpack.MismatchError, match="lengths differ"):
        tokpack.PackedDataset(tokpack.open(path), 8, plan=tmp_path / "old.plan")


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
def test_open_instruct_with_its_masks(tmp_path, dtype):
    olmo(tmp_path, [1, 2, 3], '0,2,"a,\nb",7\r\n2,3,c,8\r\n', dtype)
    write(tmp_path / "labels_mask_part_0000.npy", bytes([0, 1, 1]))
    write(tmp_path / "tokenizer/tokenizer.json", b"{}")
    store = tokpack.open(tmp_path)
    assert (documents(store), store.loss_mask(0).tolist()) == ([[1, 2], [3]], [False, True])


def test_flat_arrays(tmp_path):
    tokens, expected = np.array([5, 0, 6, 7, 0, 8], np.uint16), [[5, 0], [6, 7, 0], [8]]
    np.save(tmp_path / "true.npy", tokens.astype(np.int64))
    raw = write(tmp_path / "train.bin", tokens.tobytes())
    llm_c = write(tmp_path / "llm.bin", struct.pack("<3i", 20240520, 1, 6).ljust(1024, b"\0") + tokens.tobytes())
    assert documents(tokpack.open([tmp_path / "true.npy", llm_c], eos_id=0)) == expected * 2
    assert documents(tokpack.open(raw, dtype=np.uint16, eos_id=0, mmap=False)) == expected
    assert documents(tokpack.open(raw, dtype="uint16", eos_id=0, bos_id=6)) == [[5, 0], [6, 7, 0, 8]]
    np.save(tmp_path / "objects.npy", np.array([{}]))
    for path, options, message in [
        (raw, {"eos_id": 0}, "Pass dtype"),
        (raw, {"dtype": "uint16"}, "Pass eos_id"),
        (raw, {"dtype": "uint64", "eos_id": 0}, "not a whole number"),
        (raw, {"boundaries": "stored"}, "no stored boundaries"),
        (tmp_path / "objects.npy", {}, "not a plain NumPy array"),
        (tmp_path / "missing", {}, "no store"),
    ]:
        with pytest.raises(tokpack.StoreError, match=message):
            tokpack.open(path, **options)


def test_megatron_documents_of_several_sequences(tmp_path):
    prefix = megatron(tmp_path / "data", marks=(0, 2, 2, 3))
    (tmp_path / "data/cache").mkdir(parents=True)
    for place in (prefix, f"{prefix}.idx", f"{prefix}.bin", tmp_path, f"{tmp_path}/*.idx"):
        assert documents(tokpack.open(place)) == [[0, 1, 2], [], [3, 4, 5]]
    assert tokpack.open(prefix).prefixes == [str(prefix)]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"code": 7}, "type code 7"),
        ({"lengths": (2, -1, 3)}, "sequence 1 has length -1"),
        ({"starts": (0, 4, 600)}, "sequence 2 .* at byte 600"),
        ({"starts": ()}, "cannot hold 3 sequences"),
        ({"marks": (0, 2, 1, 3)}, "marks do not rise"),
        ({"marks": (0, 1, 9)}, "marks do not rise"),
        ({"tokens": 5}, "end at token 6, but .* has 5"),
    ],
)
def test_a_damaged_megatron_index(tmp_path, fault, message):
    with pytest.raises(tokpack.StoreError, match=f"data.idx is damaged: .*{message}"):
        tokpack.open(megatron(tmp_path / "data", **fault))


@pytest.mark.parametrize(
    ("boundaries", "message"),
    [("0,2\n3,4\n", "line 2 is 3,4"), ("start,end\n", "line 1 does not begin"), ("0,2\n2,9\n", "end at token 9")],
)
def test_a_damaged_boundary_file(tmp_path, boundaries, message):
    with pytest.raises(tokpack.StoreError, match=f"csv.gz is damaged: .*{message}"):
        tokpack.open(olmo(tmp_path, [1, 2, 3, 4], boundaries), dtype="uint16")


def test_verify_finds_ids_beyond_the_vocabulary(tmp_path):
    with pytest.raises(tokpack.StoreError, match="document 2 has the id 5, beyond the vocabulary of 5"):
        tokpack.open(megatron(tmp_path / "data")).verify(vocab_size=5)


@pytest.mark.parametrize("seq_len", [None, 64])
@pytest.mark.parametrize("inner_eos", [False, True])
def test_verify_counts_what_a_scan_would_lose(tmp_path, seq_len, inner_eos):
    generator = np.random.default_rng(0)
    ends = generator.integers(2, 90, 5000).cumsum()
    tokens, lacks_eos = np.ones(ends[-1], np.uint16), np.append(generator.random(4999) < 0.02, True)
    tokens[ends[~lacks_eos] - 1] = 0
    tokens[ends[::50] - 2] = 0 if inner_eos else 1
    starts = np.append(0, ends[:-1])
    path = olmo(tmp_path, tokens, "".join(f"{start},{end}\n" for start, end in zip(starts, ends, strict=True)))

    def kept(starts, ends):
        is_kept = np.zeros(len(tokens), bool)
        for start, end in zip(starts, ends, strict=False):
            is_kept[start:end][:seq_len] = True
        return is_kept

    scanned = np.flatnonzero(tokens == 0) + 1
    by_stored, by_scan = kept(starts, ends), kept(np.append(0, scanned), scanned)
    assert tokpack.open(path, eos_id=0).verify(seq_len=seq_len)["scan"] == {
        "documents_unterminated": lacks_eos.sum(),
        "documents_cut": 100 if inner_eos else 0,
        "documents_fused": lacks_eos[:-1].sum(),
        "tokens_fused": (ends - starts)[1:][lacks_eos[:-1]].sum(),
        "documents_lost": (np.add.reduceat(by_stored & by_scan, starts) == 0).sum(),
        "tokens_lost": (by_stored & ~by_scan).sum(),
        "examples": np.flatnonzero(lacks_eos)[:20].tolist(),
    }
