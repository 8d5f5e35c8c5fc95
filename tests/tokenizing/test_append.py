"""Appending to a store, and what `overwrite` keeps of one."""

import gzip
import json
import os
import pickle
import random
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import released
import tokpack
from common import TOKPACK, documents, jsonl, run_cli, tree, without_checksums, write
from small_chats import PLAIN
from tokpack import Loader, PackedDataset

GOLDEN = Path(__file__).parents[1] / "data/format-1/jobs"
OPTIONS = {"keep": ["id"], "unit_bytes": 2000}


def records(name, count=40):
    return [{"text": f"{name} {number} " * (number % 5 + 1), "id": f"{name}-{number}"} for number in range(count)]


def ids(*names):
    return [record["id"] for name in names for record in records(name)]


@pytest.fixture
def data(tmp_path):
    """A folder with a file that is cut into units, and two that share one."""
    folder = tmp_path / "data"
    folder.mkdir()
    write(folder / "m.jsonl", records("m"))
    write(folder / "n.jsonl", records("n", 3))
    write(folder / "o.jsonl", records("o", 3))
    return folder


@pytest.fixture
def append(tokenize, tmp_path):
    return lambda inputs, **options: tokenize(inputs, tmp_path / "store", append=True, **OPTIONS | options)


@pytest.fixture
def first(append, data):
    return append(data)


def test_new_files_come_after_the_old_wherever_they_sort_and_nothing_old_changes(first, append, data, tokenize):
    before = tree(first.path)
    old = documents(first), [first.origin(index) for index in range(46)], first.column("id").tolist()
    unread = tokpack.open(first.path)
    sent = pickle.dumps(PackedDataset(unread, 64))
    write(data / "a.jsonl", records("a"))
    append(data)
    store = append(write(data.parent / "z.jsonl", records("z")))

    assert store.column("id").tolist() == old[2] + ids("a", "z")
    assert documents(store) == old[0] + documents(tokenize(records("a") + records("z")))
    assert [store.origin(index) for index in range(47)] == [*old[1], (str(data / "a.jsonl"), 1)]
    assert [name for name, content in before.items() if tree(store.path)[name] != content] == ["manifest.json"]
    assert documents(unread) == documents(pickle.loads(sent).documents) == old[0]
    assert [len(revision) for revision in store.revisions] == [46, 86, 126]
    assert pickle.loads(pickle.dumps(store.revisions[0])).counts == first.counts
    assert store.verify()["documents"] == store.counts["records"] == 126

    unchanged = tree(store.path)
    assert tree(append(data).path) == unchanged


def test_a_state_from_before_loads_on_its_revision_and_the_refusal_says_so(first, append, data):
    def loaders(store):
        train = store.split([0.9, 0.1])[0]
        return [Loader(PackedDataset(each, 64), global_batch_size=2) for each in (store, train)]

    running = loaders(first)
    for loader in running:
        next(iter(loader))
    write(data / "a.jsonl", records("a"))
    store = append(data)
    for loader, whole, old, k in zip(running, loaders(store), loaders(store.revisions[0]), "0k", strict=True):
        with pytest.raises(tokpack.MismatchError, match=rf"store\.revisions\[{k}\]"):
            whole.load_state_dict(loader.state_dict())
        old.load_state_dict(loader.state_dict())
        assert [batch["input_ids"].tolist() for batch in old] == [batch["input_ids"].tolist() for batch in loader]


@pytest.mark.parametrize("name", ["m.jsonl", "n.jsonl"])
@pytest.mark.parametrize("change", [lambda text: text + b'{"text": "more"}\n', lambda text: text.replace(b"1", b"2")])
def test_a_changed_input_is_refused_by_name(first, append, data, name, change):
    before = tree(first.path)
    write(data / name, change((data / name).read_bytes()))
    os.utime(data / "o.jsonl", (1, 1))
    write(data / "a.jsonl", records("a"))
    with pytest.raises(tokpack.MismatchError, match=name) as raised:
        append(data)
    assert raised.value.reason == "changed" and "o.jsonl" not in str(raised.value)
    assert tree(first.path) == before


def test_deleted_touched_moved_and_renamed_inputs_are_not_added_again(first, append, data):
    (data / "n.jsonl").unlink()
    os.utime(data / "o.jsonl", (1, 1))
    assert len(append(data)) == 46
    elsewhere = shutil.copytree(data, data.parent / "elsewhere")
    (data / "m.jsonl").rename(data / "renamed.jsonl")
    write(data / "a.jsonl", records("a"))
    assert append([data, elsewhere]).column("id").tolist()[46:] == ids("a")
    shutil.copy(data / "a.jsonl", data / "copy.jsonl")
    with pytest.warns(UserWarning, match=r"not added again: \S+copy.jsonl equals \S+a.jsonl"):
        assert len(append(data)) == 86


@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_rotated_log_is_known_by_its_records(append, tmp_path, has_checksums):
    log = write(tmp_path / "logs/log.jsonl", records("log"))
    store = append(log)
    if not has_checksums:
        without_checksums(store.path)
    log.unlink()
    zipped = write(tmp_path / "logs/monday.jsonl.gz", gzip.compress(jsonl(records("log"))))
    assert append(zipped).column("id").tolist() == ids("log")
    for name, pack in (("grown.jsonl", bytes), ("grown.jsonl.gz", gzip.compress)):
        grown = write(tmp_path / name, pack(jsonl(records("log", 50))))
        with pytest.raises(
            tokpack.MismatchError, match=r"all the records of \S+log.jsonl in its first 40 lines or rows, and then"
        ):
            append(grown)
    rest = write(tmp_path / "rest.jsonl", records("log", 50)[40:])
    assert append([zipped, rest]).column("id").tolist() == [record["id"] for record in records("log", 50)]


@pytest.mark.filterwarnings("ignore:.*copies of others")
def test_a_file_that_comes_twice_in_one_append_is_added_once(append, tmp_path):
    for name in "ab":
        path = write(tmp_path / f"{name}.jsonl", records(name))
        copy = write(tmp_path / f"copy-of-{name}.jsonl.gz", gzip.compress(path.read_bytes()))
        alike = write(tmp_path / f"like-{name}.jsonl", records(name, 1) + records(name.upper()))
        store = append([path, path, copy, alike])
    assert store.column("id").tolist() == [*ids("a"), "a-0", *ids("A"), *ids("b"), "b-0", *ids("B")]


def test_an_append_of_no_records_adds_nothing(first, append, tmp_path):
    before = tree(first.path)
    for empty in (write(tmp_path / "empty.jsonl", b""), write(tmp_path / "blank.jsonl", b"\n\n"), []):
        assert tree(append(empty).path) == before


def test_an_overwrite_that_was_stopped_does_not_stand_in_the_way_of_an_append(first, append, data, tokenize):
    tokenize(data, first.path, overwrite=True, eos=False, task=(0, 2), **OPTIONS)
    assert list(first.path.glob("unfinished/*/0*.json"))
    store = append(write(data.parent / "z.jsonl", records("z")))
    assert store.column("id").tolist() == first.column("id").tolist() + ids("z")


def test_no_advice_replaces_a_store_with_appends(first, append, data, tokenize):
    with pytest.raises(tokpack.MismatchError, match="to replace its 46 documents, pass overwrite=True"):
        tokenize(data, first.path)
    append(records("later"))
    refused_calls = [
        lambda: tokenize(data, first.path),
        lambda: tokenize(data, first.path, **OPTIONS),
        lambda: tokenize(records("other")).save(first.path),
    ]
    for call in refused_calls:
        with pytest.raises(tokpack.MismatchError, match=r"another folder$"):
            call()


def test_a_compressed_input_is_not_added_again_and_a_grown_one_is_refused_after_a_move(first, append, data):
    for name in ("m", "n"):
        plain = data / f"{name}.jsonl"
        write(data / f"{name}.jsonl.gz", gzip.compress(plain.read_bytes()))
        plain.unlink()
    assert len(append(data)) == 46
    moved = data.rename(data.parent / "moved")
    write(moved / "o.jsonl", records("o", 5))
    with pytest.raises(tokpack.MismatchError, match=r"moved/o.jsonl has all the records of \S+data/o.jsonl"):
        append(moved)
    write(moved / "o.jsonl", records("other", 5))
    assert len(append(moved)) == 51


def test_of_two_appends_at_once_the_later_is_refused_and_can_be_run_again(first, append):
    def overtaken():
        yield from records("slow", 20_000)
        append(records("fast"))

    with pytest.raises(tokpack.MismatchError, match="Run this append again"):
        append(overtaken(), unit_bytes=100_000)
    assert tokpack.open(first.path).verify()["documents"] == 86
    assert len(append(records("slow", 20_000), unit_bytes=100_000)) == 20_086


@pytest.mark.parametrize("last_options", [{}, {"on_error": "skip"}])
def test_racing_appends_are_each_stored_or_refused(first, tokenize, tmp_path, last_options):
    paths = {name: write(tmp_path / f"{name}.jsonl", records(name)) for name in "abc"}

    def is_stored(name, output):
        try:
            tokenize(paths[name], output, append=True, **OPTIONS, **(last_options if name == "c" else {}))
        except tokpack.MismatchError:
            return False
        return True

    for trial in range(40):
        output = shutil.copytree(first.path, tmp_path / f"trial-{trial}")
        with ThreadPoolExecutor(len(paths)) as pool:
            outcomes = {name: pool.submit(is_stored, name, output) for name in paths}
        stored = ids(*(name for name, outcome in outcomes.items() if outcome.result()))
        store = tokpack.open(output)
        assert store.verify()["documents"] == len(store)
        assert set(stored) <= set(store.column("id").tolist())


def test_small_files_without_hashes_of_their_own_are_known_only_in_their_place(first, append, data):
    manifest = without_checksums(first.path)
    assert [unit.pop("part_inputs") for unit in manifest["units"] if "part_inputs" in unit]
    (first.path / "manifest.json").write_text(json.dumps(manifest))
    assert len(append(data)) == 46
    with pytest.raises(tokpack.MismatchError, match=r"may be \S+m.jsonl moved"):
        append(shutil.copytree(data, data.parent / "moved"))
    write(data / "n.jsonl", (data / "n.jsonl").read_bytes().replace(b"1", b"2"))
    with pytest.raises(tokpack.MismatchError, match=r"n.jsonl"):
        append(data)


def test_a_stream_is_appended_once_and_a_repeated_start_is_refused(append):
    append(records("a"))
    store = append(records("b"))
    before = tree(store.path)
    with pytest.warns(UserWarning, match="nothing is appended"):
        assert append(records("b")).column("id").tolist() == ids("a", "b")
    assert tree(store.path) == before
    with pytest.raises(tokpack.MismatchError, match="already has the first 40 of these 80"):
        append(records("a") + records("c"))
    assert append(records("c")).column("id").tolist() == ids("a", "b", "c")


def test_a_bad_record_leaves_the_store_whole_and_can_then_be_skipped(first, append, data):
    path = write(data / "a.jsonl", [*records("a"), {"text": "a number", "id": 7}, {"text": ""}])
    with pytest.raises(tokpack.InputError, match=r"a.jsonl, line 41: .*an integer.*a string"):
        append(data)
    assert tokpack.open(first.path).counts == first.counts
    with pytest.warns(tokpack.TokenLossWarning):
        store = append(data, on_error="skip")
    assert store.skipped() == [(str(path), 41, "bad_column")] and store.revisions[0].skipped() == []
    assert (store.counts["records"], len(store), store.counts["dropped"]) == (88, 86, {"bad_column": 1, "empty": 1})


def test_what_cannot_be_appended_is_refused(first, append, data, tokenize, tmp_path):
    write(data / "a.jsonl", records("a"))
    with pytest.raises(tokpack.MismatchError, match="append=True"):
        tokenize(data, first.path, **OPTIONS)
    with pytest.raises(tokpack.MismatchError, match="eos was true and is now false"):
        append(data, eos=False)
    with pytest.raises(tokpack.MismatchError, match="keep was"):
        append(data, keep=None)
    with pytest.raises(ValueError, match="no overwrite"):
        append(data, overwrite=True)
    with pytest.raises(tokpack.MismatchError, match="saved from other documents"):
        tokenize(data, first.save(tmp_path / "saved").path, append=True)
    with pytest.raises(tokpack.MismatchError, match="max_tokens"):
        tokenize(data, tokenize(data, max_tokens=50).path, append=True)


def test_a_released_store_of_text_takes_an_append_and_one_of_chats_does_not(tmp_path):
    folder = shutil.copytree(GOLDEN, tmp_path / "jobs")
    old = tokpack.open(GOLDEN / "gpt2-text/finished")
    source, options = released.arguments(folder, "gpt2-text")
    new = write(tmp_path / "new.jsonl", ["one more"])
    store = tokpack.tokenize([source, new], folder / "gpt2-text/finished", append=True, **options)
    assert len(store) == len(old) + 1 and store.revisions[0].fingerprint == old.fingerprint
    with pytest.raises(tokpack.MismatchError, match="rules for chats have changed"):
        released.tokenize(folder, "qwen3.5-chat", "finished", append=True)


def test_equal_documents_with_other_kept_values_are_appended(tokenize, tmp_path):
    for score in (1, 2):
        store = tokenize([{"text": "a", "score": score}], tmp_path / "scores", keep=["score"], append=True)
    assert store.column("score").tolist() == [1, 2]


def test_appended_chats_see_the_stores_date(tokenize, tmp_path, monkeypatch):
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}
    options = {"chat_template": "{{ strftime_now('%Y') }}" + PLAIN}
    store = tokenize([chat], **options)
    monkeypatch.setattr("tokpack._tokenize.records.wall_clock_seconds", lambda date: 0)
    other = {"messages": [*chat["messages"]] * 2}
    grown = tokenize([other], store.path, append=True, **options)
    assert grown.decode(1)[:4] == grown.decode(0)[:4] != "1970"
    assert tokenize([chat], store.path, overwrite=True, **options).decode(0).startswith("1970")


def test_a_job_array_appends_the_same_bytes(first, append, data, tokenize, tmp_path):
    write(data / "a.jsonl", records("a", 200))
    alone = tokenize(data, shutil.copytree(first.path, tmp_path / "alone"), append=True, **OPTIONS)
    for task in (2, 0, 0):
        append(data, task=(task, 3))
    assert tokpack.open(first.path).column_files == first.column_files
    assert b"append or overwrite is unfinished" in run_cli("info", first.path).stdout
    assert tree(append(data).path) == tree(alone.path)
    append(data, task=(1, 3))
    assert tree(first.path) == tree(alone.path)


def test_after_a_kill_the_store_is_the_old_or_the_new_and_the_rerun_gives_the_same_bytes(first, data, byte_tokenizer):
    write(data / "a.jsonl", records("a", 3000))
    flags = ["tokenize", data, "--tokenizer", byte_tokenizer, "--append", "--keep", "id", "--unit-bytes", 2000]

    def start(name):
        output = shutil.copytree(first.path, data.parent / name)
        process = subprocess.Popen([*TOKPACK, *map(str, flags), "--quiet", "--output", output])
        while process.poll() is None and not (output / "unfinished").exists():
            time.sleep(0.001)
        return output, process

    unbroken, process = start("unbroken")
    began = time.monotonic()
    assert process.wait() == 0
    seconds = time.monotonic() - began
    generator = random.Random(0)
    sizes = []
    for attempt in range(20):
        output, process = start(f"killed-{attempt}")
        time.sleep(seconds * generator.uniform(0, 1.1))
        process.kill()
        process.wait()
        sizes.append(tokpack.open(output).verify()["documents"])
        run_cli(*flags, "--output", output)
        assert tree(output) == tree(unbroken)
    assert 46 in sizes and set(sizes) <= {46, 3046}
    print("documents after each kill:", sizes)


def test_overwrite_keeps_only_the_units_whose_input_options_and_checksums_hold(tokenize, tmp_path, byte_tokenizer):
    def overwrite(*flags):
        command = "tokenize", paths, "--tokenizer", byte_tokenizer, "--output", store.path, "--unit-bytes", 2000
        done = json.loads(run_cli(*command, "--keep", "id", "--overwrite", "--json", *flags).stdout)
        return done["units_written"], done["units_reused"]

    paths = tmp_path / "data"
    paths.mkdir()
    for name in "bcde":
        write(paths / f"{name}.jsonl", records(name, 30))
    store = tokenize(paths, **OPTIONS)
    sound = tree(store.path)
    assert overwrite() == (0, 4)
    for pattern in ("tokens/000000-*.bin", "tokens/000001-*.idx", "columns/000002-*"):
        [file] = store.path.glob(pattern)
        file.write_bytes(file.read_bytes()[:60] + b"\x01\x01" + file.read_bytes()[62:])
    assert overwrite() == (3, 1)
    assert tree(store.path) == sound

    write(paths / "a.jsonl", records("a", 30))
    write(paths / "c.jsonl", records("x", 30))
    assert overwrite() == (2, 3)
    assert tree(store.path) == tree(tokenize(paths, **OPTIONS).path)
    assert overwrite("--no-eos") == (5, 0)


def test_a_file_that_was_saved_again_with_other_line_ends_is_not_added_twice(tokenize, tmp_path):
    store = tokenize(write(tmp_path / "a.jsonl", b'{"text":"a"}\n{"text":"b"}\n'))
    again = write(tmp_path / "b.jsonl", b'\xef\xbb\xbf{"text": "a"}\r\n\r\n{"text": "b"}\r\n')
    with pytest.warns(UserWarning, match="exactly these records already"):
        assert len(tokenize(again, store.path, append=True)) == 2


def test_a_file_and_its_grown_copy_are_not_added_together(tokenize, tmp_path):
    store = tokenize(write(tmp_path / "a.jsonl", jsonl(["a"])))
    short, grown = write(tmp_path / "b.jsonl", jsonl(["b", "c"])), write(tmp_path / "c.jsonl", jsonl(["b", "c", "d"]))
    with pytest.raises(tokpack.MismatchError, match=r"c.jsonl has all the records of \S+b.jsonl.* the shorter file"):
        tokenize([short, grown], store.path, append=True)
    assert len(tokenize(grown, store.path, append=True)) == 4
