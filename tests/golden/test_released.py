"""What commit 1c3e43d wrote is reused, finished and resumed. `released.py` has the jobs."""

import json
import shutil
from pathlib import Path

import pytest
import released
import released_checksums
import released_growing
import released_pairs
import released_shards
import tokpack
from common import documents, flip, tree, write

pytestmark = pytest.mark.filterwarnings("ignore::tokpack.TokenLossWarning")
CHAT_JOBS = [name for name in released.JOBS if name.endswith("chat")]
TEXT_JOBS = [name for name in released.JOBS if name not in CHAT_JOBS]
each_job = pytest.mark.parametrize("name", released.JOBS)
each_unchanged_job = pytest.mark.parametrize("name", [name for name in released.JOBS if name != "gpt2-text"])
MATCH = {"special_tokens": "match"}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "data/format-1/jobs", tmp_path / "jobs")


def inodes(store_folder):
    """They stay the same unless a shard is written again."""
    return {path.name: path.stat().st_ino for path in store_folder.glob("tokens/*")}


def matching(name):
    """Returns the option that the samples' texts need, as many of them have a control string."""
    return {} if name in CHAT_JOBS or "special_tokens" in released.JOBS[name][2] else MATCH


def with_one_eos(store):
    """Returns its documents, without the second EOS that a text with its own once got."""
    return [ids[:-1] if ids[-2:] == [store.eos_id] * 2 else ids for ids in documents(store)]


def saved_state(folder, name, kind):
    return json.loads((folder / name / "states.json").read_text())[kind]


@each_job
@pytest.mark.filterwarnings("ignore:.*keeps the rules and defaults")
def test_a_finished_store_is_reused(folder, name):
    before = inodes(folder / name / "finished")
    store = released.tokenize(folder, name, "finished")
    assert inodes(store.path) == before and store.verify()["checksums"] > 1


@pytest.mark.parametrize("name", TEXT_JOBS)
def test_a_half_done_job_of_text_is_finished(folder, name):
    done, whole = inodes(folder / name / "half-done"), tokpack.open(folder / name / "finished")
    store = released.tokenize(folder, name, "half-done")
    assert done and done.items() < inodes(store.path).items()
    assert with_one_eos(store) == with_one_eos(whole) and store.counts["dropped"] == whole.counts["dropped"]


@pytest.mark.parametrize("name", TEXT_JOBS)
def test_a_task_joins_a_half_done_job(folder, name):
    jobs = [*(folder / name / "half-done/unfinished").iterdir()]
    released.tokenize(folder, name, "half-done", task=(1, 2))
    assert [*(folder / name / "half-done/unfinished").iterdir()] == jobs


def test_a_text_with_its_own_eos_gets_no_second_one(folder):
    old, new = tokpack.open(folder / "gpt2-text/finished"), released.tokenize(folder, "gpt2-text", "new", **MATCH)
    assert documents(new) == with_one_eos(old) != documents(old)


@each_unchanged_job
def test_todays_engine_writes_the_same_ids_and_masks(folder, name):
    old, new = (
        {path: content for path, content in tree(store).items() if path.startswith(("tokens/", "masks/"))}
        for store in (folder / name / "finished", released.tokenize(folder, name, "new", **matching(name)).path)
    )
    assert new == old != {}


def test_a_stream_whose_records_have_changed_goes_on_from_its_row(folder):
    stream, whole = (released.stream(folder, "gpt2-text", **MATCH) for _ in range(2))
    with pytest.warns(UserWarning, match="rules.* have changed"):
        stream.load_state_dict(saved_state(folder, "gpt2-text", "stream")["state"])
    assert released.fingerprint(stream) == released.fingerprint(list(whole)[released.ROWS_BEFORE_THE_STATE :])


@each_unchanged_job
def test_a_stream_resumes(folder, name):
    saved, stream = saved_state(folder, name, "stream"), released.stream(folder, name, **matching(name))
    stream.load_state_dict(saved["state"])
    assert released.fingerprint(stream) == saved["rest"]


@pytest.mark.parametrize("key", ["the files' names, sizes and ETags", "the number of workers", "the worker"])
def test_an_old_stream_state_is_still_held_to_its_run(folder, key):
    state = saved_state(folder, "gpt2-text", "stream")["state"]
    state["guards"][key] = 7
    with pytest.raises(tokpack.MismatchError, match="was 7 and is now"):
        released.stream(folder, "gpt2-text", **MATCH).load_state_dict(state)


@each_job
def test_a_loader_resumes(folder, name):
    saved, loader = saved_state(folder, name, "loader"), released.loader(tokpack.open(folder / name / "finished"))
    loader.load_state_dict(saved["state"])
    assert released.fingerprint(loader) == saved["rest"]


@each_job
def test_a_plan_keeps_its_fingerprint(folder, name):
    old = tokpack.PackPlan.load(folder / name / "packs.plan")
    new = tokpack.pack(tokpack.open(folder / name / "finished"), 128, overflow="split", max_documents=3, window=20)
    assert (new.fingerprint, list(new)) == (old.fingerprint, list(old))


def test_a_saved_view_is_reused(folder):
    before = inodes(folder / "saved")
    tokpack.open(folder / "gpt2-text/finished").select([2, 0]).save(folder / "saved")
    assert inodes(folder / "saved") == before != {}


def test_a_released_store_with_columns_groups_and_an_append_opens_whole_and_is_joined_to_new_chats(tmp_path):
    samples = shutil.copytree(Path(__file__).parents[1] / "data/format-1/growing", tmp_path / "growing")
    expected = json.loads((samples / "expected.json").read_text())
    for name in ("store", "saved"):
        store = tokpack.open(samples / name)
        assert store.verify()["documents"] == len(store)
        assert released_growing.described(store) == expected[name]

    write(samples / "third.jsonl", released_growing.chats([12]))
    with pytest.raises(tokpack.MismatchError, match="second store"):
        released_growing.append(samples.glob("*.jsonl"), samples / "store", released_growing.TOKENIZER)
    released_growing.append(samples / "third.jsonl", samples / "second", released_growing.TOKENIZER)
    assert len(tokpack.open([samples / "store", samples / "second"])) == expected["store"]["counts"]["documents"] + 1
    loader = released.loader(tokpack.open(samples / "store").revisions[1])
    loader.load_state_dict(expected["loader"]["state"])
    assert released.fingerprint(loader) == expected["loader"]["rest"]


def test_released_pairs_and_labels_open_whole_and_their_runs_resume():
    samples = Path(__file__).parents[1] / "data/format-1/pairs"
    expected = json.loads((samples / "expected.json").read_text())
    for name in ("store", "saved", "unpaired"):
        store = tokpack.open(samples / name)
        assert store.verify()["documents"] == len(store)
        assert released_pairs.described(store) == expected[name]
    runs = {
        "loader": released_pairs.loader(samples),
        "stream": released_pairs.stream(samples, released_pairs.TOKENIZER),
    }
    for name, run in runs.items():
        run.load_state_dict(expected[name]["state"])
        assert released.fingerprint(run) == expected[name]["rest"]


def test_released_shards_and_sources_open_whole_and_a_half_done_file_is_finished(tmp_path):
    samples = shutil.copytree(Path(__file__).parents[1] / "data/format-1/shards", tmp_path / "shards")
    expected = json.loads((samples / "expected.json").read_text())
    for name in ("finished", "filtered"):
        store = tokpack.open(samples / name)
        assert store.verify()["documents"] == len(store)
        assert released_shards.described(store) == expected[name]
    done = inodes(samples / "half-done")
    store = released_shards.tokenize(samples / "text.jsonl.zst", samples / "half-done", on_error="skip")
    assert done and done.items() < inodes(store.path).items()
    assert released_shards.described(store) == expected["finished"]


def test_a_released_store_with_checksums_opens_whole_and_its_damage_is_found_and_repaired(tmp_path):
    samples = shutil.copytree(Path(__file__).parents[1] / "data/format-1/checksums", tmp_path / "checksums")
    expected = json.loads((samples / "expected.json").read_text())
    store = tokpack.open(samples / "store")
    assert store.verify()["documents"] == len(store) and released_checksums.described(store) == expected
    flip(min(store.path.glob("masks/*")), 0)
    with pytest.raises(tokpack.StoreError, match="do not have their checksums"):
        tokpack.open(store.path).loss_mask(0)
    assert released_checksums.described(released_checksums.tokenize(store.path, repair=True)) == expected
