"""Exports, read back by tokpack. `interop/` has them read by their consumers."""

import itertools
import json
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokpack
import yaml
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


@pytest.mark.parametrize("values", [[True, False], [-(2**62), 3], [0.5, -1e300], ["", "é\0日本"]], ids=repr)
def test_a_kept_field_of_each_type_is_exported_with_its_nulls(store, tmp_path, monkeypatch, values):
    monkeypatch.setattr("tokpack._export.arrow.BATCH_TOKENS", 3000)
    column = [None if index % 3 == 1 else values[index % 2] for index in range(len(store))]
    store = store.with_column("own", column)
    (file,) = store.export(tmp_path / "documents.parquet", "parquet")
    assert pq.read_table(file)["own"].combine_chunks().equals(pa.array(column))

    rows = tokpack.PackedDataset(store, 256, align=8)
    (file,) = store.export(tmp_path / "rows.parquet", "parquet", seq_len=256, align=8)
    for index, row in enumerate(pq.read_table(file).to_pylist()):
        assert row["own"] == [column[document] for document, _, _ in rows.plan[index]]
        for name in "input_ids", "labels":
            assert row[name] == rows[index][name][: sum(row["seq_lengths"])].tolist()
    assert index == len(rows) - 1


def test_a_thread_that_outlives_the_main_one_can_export(store, tmp_path):
    script = """if True:
        import sys, threading, tokpack
        store = tokpack.open(sys.argv[1])
        def export():
            threading.main_thread().join()
            store.export(sys.argv[2], "parquet")
        threading.Thread(target=export).start()"""
    subprocess.run([sys.executable, "-c", script, store.path, tmp_path / "out.parquet"], check=True)
    assert pq.read_table(tmp_path / "out.parquet")["input_ids"].to_pylist() == documents(store)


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


FINE_TUNING = [("llamafactory", {}), ("llamafactory", {"neat_packing": True}), ("axolotl", {})]


def rows_in(folder):
    [file] = json.loads((folder / "state.json").read_text())["_data_files"]
    return pa.ipc.open_stream(str(folder / file["filename"])).read_all().to_pydict()


@pytest.mark.parametrize("format", ["llamafactory", "axolotl"])
def test_a_fine_tuning_tool_gets_a_document_in_each_row_with_labels_that_are_not_shifted(tmp_path, format):
    MASKED.export(tmp_path / "rows", format, seq_len=8)
    assert rows_in(tmp_path / "rows") == {
        "input_ids": documents(MASKED),
        "attention_mask": [[1] * 4, [1] * 3, [1] * 7],
        "labels": [[-100, -100, 3, 9], [-100, 5, 9], [-100, 7, 8, -100, -100, 3, 9]],
    }


def test_neat_packing_numbers_the_documents_and_pads_to_a_multiple_of_8(tmp_path):
    store = TokenStore.from_tokens([[1, 2, 3, 9], [4, 9], [5, 6, 9]], eos_id=9)
    store.export(tmp_path / "rows", "llamafactory", seq_len=6, neat_packing=True, strategy="next-fit", seed=None)
    assert rows_in(tmp_path / "rows") == {
        "input_ids": [[1, 2, 3, 9, 4, 9, 9, 9], [5, 6, 9, 9, 9, 9, 9, 9]],
        "attention_mask": [[1, 1, 1, 1, 2, 2, 0, 0], [1, 1, 1, 0, 0, 0, 0, 0]],
        "position_ids": [[0, 1, 2, 3, 0, 1, 0, 0], [0, 1, 2, 0, 0, 0, 0, 0]],
        "labels": [[-100, 2, 3, 9, -100, 9, -100, -100], [-100, 6, 9, *[-100] * 5]],
        "packing_params": [
            {"sequence_boundaries": [0, 4, 6, 8], "right_padding_length": 2},
            {"sequence_boundaries": [0, 3, 8], "right_padding_length": 5},
        ],
    }


@pytest.mark.parametrize(("format", "options"), FINE_TUNING)
def test_long_texts_reach_a_fine_tuning_tool_whole(tmp_path, monkeypatch, format, options):
    monkeypatch.setattr("tokpack._export.arrow.BATCH_TOKENS", 50)
    texts = [list(range(100 * length, 101 * length)) for length in range(0, 60, 2)]
    TokenStore.from_tokens(texts).export(tmp_path / "rows", format, seq_len=16, **options)
    rows = rows_in(tmp_path / "rows")
    pieces = [
        np.compress(np.equal(mask, number), ids).tolist()
        for ids, mask in zip(rows["input_ids"], rows["attention_mask"], strict=True)
        for number in range(1, max(mask) + 1)
    ]
    expected = [text[start : start + 16] for text in texts for start in range(0, len(text), 16)]
    assert (sorted(pieces) if options else pieces) == expected


@pytest.mark.parametrize(("format", "options"), FINE_TUNING)
def test_a_long_chat_is_cut_for_a_fine_tuning_tool_only_on_request(tmp_path, format, options):
    with pytest.raises(tokpack.PlanError, match="seq_len=7 holds them all"):
        MASKED.export(tmp_path / "rows", format, seq_len=4, **options)
    assert not list(tmp_path.iterdir())
    with pytest.warns(tokpack.TokenLossWarning):
        MASKED.export(tmp_path / "rows", format, seq_len=4, overflow="truncate", **options)
    assert [6, 7, 8, 1] in [ids[:4] for ids in rows_in(tmp_path / "rows")["input_ids"]]


@pytest.mark.parametrize(("format", "options"), FINE_TUNING)
def test_a_fine_tuning_tool_gets_no_row_without_a_target(tmp_path, format, options):
    store = TokenStore.from_tokens([[1], [4, 5, 6], [2]])
    with pytest.warns(tokpack.TokenLossWarning, match="2 tokens are left out"):
        store.export(tmp_path / "rows", format, seq_len=3, **options)
    assert [ids[:3] for ids in rows_in(tmp_path / "rows")["input_ids"]] == [[4, 5, 6]]
    with pytest.warns(tokpack.TokenLossWarning), pytest.raises(tokpack.StoreError, match="no row has anything"):
        store.select([0]).export(tmp_path / "none", format, seq_len=4, **options)


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("axolotl", {}, "needs seq_len"),
        ("llamafactory", {}, "needs seq_len"),
        ("axolotl", {"seq_len": 8, "neat_packing": True}, "takes no neat_packing"),
        ("llamafactory", {"seq_len": 8, "max_documents": 2}, "no effect without neat_packing"),
        ("llamafactory", {"seq_len": 8, "neat_packing": True, "separate_documents": False}, "takes no separate_doc"),
    ],
)
def test_options_that_a_fine_tuning_tool_cannot_follow_are_refused(tmp_path, format, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MASKED.export(tmp_path / "rows", format, **options)


def test_the_command_prints_the_lines_for_the_tools_yaml(tmp_path):
    MASKED.save(tmp_path / "store")
    folder = tmp_path / "rows: #é"
    command = ["export", "store", "--format", "llamafactory", "--seq-len", 8, "--neat-packing", "--output", folder.name]
    lines = run_cli(*command, cwd=tmp_path).stdout.decode().split("\n\n")[-1]
    assert lines == (folder / "settings.yaml").read_text("utf-8")
    assert yaml.safe_load(lines) == {
        "stage": "sft",
        "tokenized_path": str(folder),
        "dataset": "unused",
        "cutoff_len": 8,
        "neat_packing": True,
    }
    assert len(json.loads(run_cli(*command, "--overwrite", "--json", cwd=tmp_path).stdout)["files"]) == 4


def test_an_overwrite_removes_the_caches_of_the_old_rows(tmp_path):
    folder = tmp_path / "rows"
    MASKED.export(folder, "axolotl", seq_len=8)
    old_fingerprint = json.loads((folder / "state.json").read_text())["_fingerprint"]
    cache = Path(yaml.safe_load((folder / "settings.yaml").read_text())["dataset_prepared_path"])
    cache.mkdir()
    (folder / "cache-0a1b_00000_of_00002.arrow").touch()
    with pytest.raises(tokpack.StoreError, match="overwrite"):
        MASKED.select([1]).export(folder, "axolotl", seq_len=8)
    MASKED.select([1]).export(folder, "axolotl", seq_len=8, overwrite=True)
    assert rows_in(folder)["input_ids"] == [[4, 5, 9]]
    assert not cache.exists() and not list(folder.glob("cache-*"))
    assert json.loads((folder / "state.json").read_text())["_fingerprint"] != old_fingerprint


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: (folder / "settings.yaml").write_text("learning_rate: 1"), "has been edited"),
        (lambda folder: (folder / "train.yaml").touch(), "not such an export"),
        # Without the mark, it is what `save_to_disk` writes.
        (lambda folder: (folder / ".exported").unlink(), "not such an export"),
    ],
)
def test_an_overwrite_spares_a_folder_with_the_users_work(tmp_path, change, message):
    MASKED.export(tmp_path / "rows", "axolotl", seq_len=8)
    change(tmp_path / "rows")
    with pytest.raises(tokpack.StoreError, match=message):
        MASKED.select([1]).export(tmp_path / "rows", "axolotl", seq_len=8, overwrite=True)
    assert rows_in(tmp_path / "rows")["input_ids"] == documents(MASKED)
