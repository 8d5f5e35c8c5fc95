"""Exports, read back by tokpack. `interop/` has them read by their consumers."""

import itertools
import json
import re
import subprocess
import tracemalloc

import numpy as np
import pyarrow.parquet as pq
import pytest
import tokpack
from common import TOKPACK, documents, mixed_texts, run_cli, write
from test_foreign import megatron
from tokpack import TokenStore

MASKED = TokenStore.from_tokens(
    [[1, 2, 3, 9], [4, 5, 9], [6, 7, 8, 1, 2, 3, 9]],
    loss_masks=[[0, 0, 1, 1], [0, 1, 1], [0, 1, 1, 0, 0, 1, 1]],
    eos_id=9,
)


@pytest.fixture
def store(tokenize, tmp_path):
    return tokenize(write(tmp_path / "data.jsonl", mixed_texts(200)), unit_bytes=10_000)


@pytest.mark.parametrize(
    ("format", "options"), [("megatron", {}), ("olmo", {"part_bytes": 9000}), ("datatrove", {"part_bytes": 9000})]
)
def test_a_view_comes_back_whole(store, tmp_path, format, options):
    view = store.sample(1.3).select(range(259, -1, -1))
    files = view.export(tmp_path / "out", format, **options)
    assert tokpack.open(tmp_path / "out").fingerprint == view.fingerprint and len(files) > len(options) * 9
    with pytest.raises(tokpack.StoreError, match="overwrite"):
        store.export(tmp_path / "out", format)
    run_cli("export", store.path, "--format", format, "--output", tmp_path / "out", "--overwrite")
    assert tokpack.open(tmp_path / "out").fingerprint == store.fingerprint
    assert not list(tmp_path.glob(".*"))


def test_row_groups_that_are_encoded_at_once_are_written_in_order(store, tmp_path, monkeypatch):
    monkeypatch.setattr("tokpack._export.arrow.BATCH_TOKENS", 100)
    names = [None if index % 7 else f"page {index}" for index in range(len(store))]
    (file,) = store.with_column("name", names).export(tmp_path / "out.parquet", "parquet")
    assert pq.read_metadata(file).num_row_groups > 20
    assert pq.read_table(file).to_pydict() == {"input_ids": documents(store), "name": names}


def test_masks_are_kept_or_their_loss_is_refused(tmp_path):
    MASKED.export(tmp_path / "olmo", "olmo")
    assert tokpack.open(tmp_path / "olmo").fingerprint == MASKED.fingerprint
    MASKED.export(tmp_path / "rows.parquet", "parquet")
    assert pq.read_table(tmp_path / "rows.parquet").to_pylist()[0] == {
        "input_ids": [1, 2, 3, 9],
        "labels": [-100, -100, 3, 9],
    }
    with pytest.raises(ValueError, match="no loss masks"):
        MASKED.export(tmp_path / "pair", "megatron")


def test_a_failed_export_leaves_nothing(store, tmp_path):
    with pytest.raises(tokpack.StoreError, match="does not fit"):
        store.export(tmp_path / "new/out", "olmo", dtype="uint8")
    assert not list((tmp_path / "new").iterdir())
    with pytest.raises(tokpack.StoreError, match="left alone"):
        store.export(tmp_path, "olmo", overwrite=True)


def test_bridge_has_a_shifted_mask_and_counts_one_less(tmp_path):
    with pytest.warns(tokpack.TokenLossWarning, match="1 documents are truncated"):
        MASKED.export(tmp_path / "a.idx.parquet", "bridge", seq_len=5, seed=None, overflow="terminate")
    table = pq.read_table(tmp_path / "a.idx.parquet")
    assert [str(column.type.value_type) for column in table.columns] == ["int32", "int8", "int32"]
    assert table.to_pylist() == [
        {"input_ids": [6, 7, 8, 1, 2, 9], "loss_mask": [1, 1, 0, 0, 1, 0], "seq_start_id": [0]},
        {"input_ids": [1, 2, 3, 9, 4, 5, 9], "loss_mask": [0, 1, 1, 0, 1, 1, 0], "seq_start_id": [0, 4]},
    ]


def test_bridge_splits_text_without_losing_a_target(store, tmp_path):
    store.export(tmp_path / "a.parquet", "bridge", seq_len=32)
    rows = pq.read_table(tmp_path / "a.parquet").to_pylist()
    assert all(len(row["input_ids"]) - len(row["seq_start_id"]) <= 32 for row in rows) and len(rows) > 500
    targets = [row["input_ids"][at + 1] for row in rows for at, trained in enumerate(row["loss_mask"]) if trained]
    assert sorted(targets) == sorted(token for ids in documents(store) for token in ids[1:])


def test_merging_past_4_gib(tmp_path):
    count = 2**30 + 7
    for name in ("a", "b"):
        prefix = megatron(tmp_path / f"in/{name}", lengths=(count, 2), starts=(0, 2 * count), marks=(0, 1, 2), tokens=0)
        with open(f"{prefix}.bin", "wb") as sparse:
            sparse.seek(2 * count)
            sparse.write(np.array([5, ord(name)], np.uint16))
    try:
        tokpack.open(tmp_path / "in", mmap=True).export(tmp_path / "merged", "megatron", dtype="uint16")
        assert np.fromfile(tmp_path / "merged.idx", np.int64, 4, offset=34 + 16).tolist() == [
            0,
            2 * count,
            2 * count + 4,
            4 * count + 4,
        ]
        assert tokpack.open(tmp_path / "merged")[3].tolist() == [5, ord("b")]
    finally:
        (tmp_path / "merged.bin").unlink(missing_ok=True)


def test_info_prints_a_data_path(store):
    assert f"--data-path {' '.join(store.prefixes)}\n" in run_cli("info", store.path).stdout.decode()
    words = json.loads(run_cli("info", store.path, "--weight", 0.7, "--json").stdout)["data_path"]
    shares = [0.7 * tokpack.open(prefix).counts["tokens"] / store.counts["tokens"] for prefix in store.prefixes]
    assert words[1::2] == store.prefixes and [*map(float, words[::2])] == pytest.approx(shares)


@pytest.mark.parametrize("format", ["megatron", "olmo"])
def test_an_overwrite_that_fails_keeps_the_old_export(store, tmp_path, failing_at, format):
    """Every write and sync before the first rename fails in turn."""
    smaller = store.select([0]).save(tmp_path / "smaller")
    store.export(tmp_path / "out", format)
    command = [*TOKPACK, "export", smaller.path, "--format", format, "--output", tmp_path / "out", "--overwrite"]
    failed_calls = set()
    for step in itertools.count(1):
        done = subprocess.run(command, env=failing_at(step), capture_output=True, text=True)
        assert done.returncode == 1 and "No space" in done.stderr
        assert tokpack.open(tmp_path / "out").fingerprint == store.fingerprint
        failed_calls.add(re.search(r"injected in (\w+)", done.stderr)[1])
        # The first rename is that of the draft's lock, and the one after the sync would publish.
        if "fsync" in failed_calls and "injected in rename" in done.stderr:
            break


def test_an_olmo_export_holds_no_python_object_for_each_document(tmp_path):
    count = 1_000_000
    store = tokpack.TokenStore.from_tokens(np.ones(2 * count, np.uint16), offsets=np.arange(0, 2 * count + 1, 2))
    tracemalloc.start()
    store.export(tmp_path / "olmo", "olmo")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 * count
    assert np.array_equal(tokpack.open(tmp_path / "olmo").lengths, store.lengths)
