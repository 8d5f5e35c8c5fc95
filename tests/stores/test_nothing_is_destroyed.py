"""No call replaces what it did not write or has not seen, and none hands back a store that is not the one asked for."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pytest
import tokpack
from common import documents, random_store, run_cli, tree, write
from tokpack import Loader, Run, Stage, TokenStore

TEXTS = [f"text {number}" for number in range(30)]


@pytest.fixture
def store(tokenize, tmp_path):
    return tokenize(write(tmp_path / "a.jsonl", [{"text": text, "id": text} for text in TEXTS]), keep=["id"])


@pytest.mark.parametrize("through_a_link", [False, True])
def test_a_view_is_not_saved_over_its_store_once_that_has_grown(store, tokenize, tmp_path, through_a_link):
    (tmp_path / "link").symlink_to(store.path)
    target = tmp_path / "link" if through_a_link else store.path
    view = store.filter(store.lengths > 7)
    tokenize([{"text": "appended"}], store.path, keep=["id"], append=True)
    with pytest.raises(tokpack.MismatchError, match="has changed since these documents were opened"):
        view.save(target, overwrite=True)
    again = tokpack.open(store.path)
    assert len(again) == 31
    assert again.filter(again.lengths > 7).save(target, overwrite=True).decode(-1) == "appended<eos>"


def test_a_store_can_be_taken_back_to_a_revision(store, tokenize):
    grown = tokenize([{"text": "appended"}], store.path, keep=["id"], append=True)
    assert grown.revisions[0].save(store.path, overwrite=True).fingerprint == store.fingerprint


def test_a_saved_store_with_other_origins_or_groups_is_not_taken_for_the_same(store, tokenize, tmp_path):
    store.save(tmp_path / "saved")
    twin = tokenize(shutil.copy(tmp_path / "a.jsonl", tmp_path / "b.jsonl"), keep=["id"])
    with pytest.raises(tokpack.MismatchError, match="came from other files or lines"):
        twin.save(tmp_path / "saved")
    TokenStore.from_tokens([[1], [2], [3]], groups=[0, 1, 3]).save(tmp_path / "grouped")
    with pytest.raises(tokpack.MismatchError, match="already holds a store"):
        TokenStore.from_tokens([[1], [2], [3]], groups=[0, 2, 3]).save(tmp_path / "grouped")


def test_a_runs_state_is_refused_on_a_store_with_other_groups():
    def loader(group_size):
        sequences = [[5, 6, 7, number] for number in range(240)]
        groups = range(0, 241, group_size)
        store = TokenStore.from_tokens(sequences, loss_masks=[[0, 0, 0, 1]] * 240, groups=groups, eos_id=0)
        return Loader(Run({"turns": store}, [Stage(128, seq_len=16, global_batch_size=2)], share_prefix=True))

    running = loader(2)
    next(iter(running))
    loader(2).load_state_dict(running.state_dict())
    with pytest.raises(tokpack.MismatchError):
        loader(3).load_state_dict(running.state_dict())


@pytest.mark.parametrize("format", ["olmo", "datatrove"])
@pytest.mark.parametrize("beside_an_export", [False, True])
def test_an_export_leaves_the_users_tokenizer_alone(store, tmp_path, format, beside_an_export):
    if beside_an_export:
        store.export(tmp_path / "out", format)
    write(tmp_path / "out/tokenizer/tokenizer_config.json", b'{"mine": true}')
    before = tree(tmp_path / "out")
    for overwrite in (False, True):
        with pytest.raises(tokpack.StoreError, match="files that no export wrote"):
            store.export(tmp_path / "out", format, overwrite=overwrite)
    assert tree(tmp_path / "out") == before


def test_an_export_replaces_one_with_another_tokenizer_or_from_before_the_mark(store, tmp_path):
    store.export(tmp_path / "out", "olmo")
    (tmp_path / "out/tokenizer/.exported").unlink()
    store.export(tmp_path / "out", "olmo", overwrite=True)
    TokenStore.from_tokens([[1, 2]]).export(tmp_path / "out", "olmo", overwrite=True)
    assert documents(tokpack.open(tmp_path / "out")) == [[1, 2]]


def test_a_copy_with_linked_folders_never_deletes_the_originals_files(store, tokenize, tmp_path):
    copy = tmp_path / "copy"
    copy.mkdir()
    for entry in store.path.iterdir():
        (copy / entry.name).symlink_to(entry) if entry.is_dir() else shutil.copy(entry, copy)
    grown = tokenize([{"text": "appended"}], store.path, keep=["id"], append=True)
    before = tree(store.path)
    assert len(tokenize(tmp_path / "a.jsonl", copy, keep=["id"])) == 30
    for call in (tokenize, lambda records, *rest, **options: tokenize(records).save(*rest, **options)):
        with pytest.raises(tokpack.StoreError, match="is a link"):
            call([{"text": "other"}], copy, overwrite=True)
    assert tree(store.path) == before and grown.verify()["documents"] == 31
    subprocess.run(["cp", "-rL", copy, tmp_path / "real"], check=True)
    assert len(tokenize([{"text": "other"}], tmp_path / "real", overwrite=True)) == 1


def test_nothing_is_written_over_a_part_of_a_store_or_over_an_input(store, tmp_path):
    (tmp_path / "link").symlink_to(store.path / "tokens")
    before = tree(tmp_path)
    view = store.select([0])
    calls = [
        lambda: view.export(store.prefixes[0], "megatron", overwrite=True),
        lambda: view.export(tmp_path / "link" / Path(store.prefixes[0]).name, "megatron", overwrite=True),
        lambda: view.export(store.column_files[0], "parquet", overwrite=True),
        lambda: view.export(store.path / "manifest.json", "parquet", overwrite=True),
        lambda: view.export(tmp_path / "a.jsonl", "parquet", overwrite=True),
        lambda: view.to_hf(tmp_path / "a.jsonl"),
        lambda: view.to_hf(f"{store.prefixes[0]}.bin"),
    ]
    for call in calls:
        with pytest.raises(tokpack.StoreError, match="left alone"):
            call()
    assert tree(tmp_path) == before


@pytest.mark.parametrize("format", ["megatron", "olmo", "parquet"])
def test_of_two_exports_to_one_place_only_one_succeeds(tmp_path, format):
    stores = [random_store(2000, seed=seed) for seed in range(2)]

    def succeeds(store, path):
        try:
            return bool(store.export(path, format))
        except tokpack.StoreError as error:
            assert error.reason == "exists"
            return False

    for trial in range(5):
        with ThreadPoolExecutor(2) as pool:
            outcomes = list(pool.map(succeeds, stores, [tmp_path / f"{trial}/out"] * 2))
        assert sorted(outcomes) == [False, True]
        stores[outcomes.index(True)].export(tmp_path / f"alone-{trial}/out", format)
        assert tree(tmp_path / str(trial)) == tree(tmp_path / f"alone-{trial}")


def test_a_url_that_was_made_into_an_absolute_path_is_refused(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="Pass the URL itself"):
        store.save(Path("gs://bucket/store").absolute())
    assert not (tmp_path / "gs:").exists()


@pytest.mark.parametrize("link_error", ["EXDEV", "EPERM", "ENOSYS"])
def test_a_file_system_without_exclusive_renames_or_links_takes_jobs(tokenize, tmp_path, byte_tokenizer, link_error):
    shim, source = tmp_path / "shim.so", Path(__file__).parents[1] / "support/no_links.c"
    subprocess.run(["cc", "-shared", "-fPIC", f"-DLINK_ERROR={link_error}", "-o", shim, source], check=True)
    environment = {**os.environ, "LD_PRELOAD": str(shim)}
    files = [write(tmp_path / f"{name}.jsonl", [f"{name} {text}" for text in TEXTS]) for name in "ab"]
    assert subprocess.run(["ln", files[0], tmp_path / "second"], env=environment, capture_output=True).returncode
    flags = "-t", byte_tokenizer, "-o", tmp_path / "out", "--unit-bytes", 300
    run_cli("tokenize", files[1], *flags, env=environment)
    run_cli("tokenize", *files, *flags, "--append", env=environment)
    run_cli("tokenize", *files, *flags, "--overwrite", env=environment)
    assert tree(tmp_path / "out") == tree(tokenize(files, unit_bytes=300).path)


def test_a_pair_with_its_sides_swapped_is_no_duplicate():
    pairs = TokenStore.from_tokens([[1, 2], [1, 3], [1, 3], [1, 2], [1, 2], [1, 3]], pairs=True)
    assert pairs.duplicates().tolist() == [False, False, False, False, True, True]


def test_ids_that_no_store_can_hold_are_refused_and_never_taken_for_equal(tmp_path):
    for sequences in ([[2**31]], np.array([[2**32 + 5]], np.uint64)):
        with pytest.raises(ValueError, match=r"ids go up to 2\^31 - 1"):
            TokenStore.from_tokens(sequences)
    np.save(tmp_path / "ids.npy", np.array([2**31, 0, 2**31 + 1, 0], np.uint32))
    with pytest.raises(tokpack.StoreError, match="cannot be compared"):
        tokpack.open(tmp_path / "ids.npy", eos_id=0).duplicates()


@pytest.mark.parametrize("append", [False, True])
def test_a_store_that_has_lost_its_manifest_keeps_its_shards(store, tokenize, tmp_path, append):
    tokenize([{"text": "appended"}], store.path, keep=["id"], append=True)
    Path(store.path, "manifest.json").unlink()
    with pytest.raises(tokpack.StoreError, match=r"manifest.json is damaged: it is missing"):
        tokenize(tmp_path / "a.jsonl", store.path, keep=["id"], append=append)
    assert len(tokpack.open(Path(store.path, "tokens"))) == 31


def test_reusing_a_store_under_an_older_manifest_deletes_no_shard(store, tokenize, tmp_path):
    manifest = Path(store.path, "manifest.json")
    older = manifest.read_bytes()
    tokenize([{"text": "appended"}], store.path, keep=["id"], append=True)
    newer = manifest.read_bytes()
    manifest.write_bytes(older)
    tokenize(tmp_path / "a.jsonl", store.path, keep=["id"])
    manifest.write_bytes(newer)
    assert tokpack.open(store.path).verify()["documents"] == 31


def test_an_export_replaces_neither_a_table_of_text_nor_a_bin_with_no_index(store, tmp_path):
    table = datasets.Dataset.from_dict({"text": TEXTS})
    table.to_parquet(tmp_path / "text.parquet")
    table.save_to_disk(tmp_path / "table")
    (tmp_path / "weights.bin").write_bytes(b"weights")
    before = tree(tmp_path)
    with pytest.raises(tokpack.StoreError, match="left alone"):
        store.export(tmp_path / "text.parquet", format="parquet", overwrite=True)
    with pytest.raises(tokpack.StoreError, match="left alone"):
        store.to_hf(next((tmp_path / "table").glob("*.arrow")))
    with pytest.raises(tokpack.StoreError, match="left alone"):
        store.export(tmp_path / "weights", format="megatron", overwrite=True)
    assert tree(tmp_path) == before
