"""`JsonlDataset`: by index, with `map` and `filter`."""

import gzip
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokpack
from common import documents, jsonl, mixed_texts, write
from small_chats import PLAIN, chat
from tokpack import JsonlDataset

RECORDS = [{"n": number, "text": f"record {number}"} for number in range(300)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def dataset(tmp_path):
    write(tmp_path / "data/a.jsonl", b"\xef\xbb\xbf" + jsonl(RECORDS[:100]).replace(b"\n", b"\r\n\n"))
    write(tmp_path / "data/b.jsonl", b"")
    write(tmp_path / "data/c.jsonl", jsonl(RECORDS[100:])[:-1])
    return JsonlDataset(tmp_path / "data")


def test_records_views_and_origins(dataset, tmp_path):
    assert isinstance(dataset, JsonlDataset) and list(dataset) == RECORDS == [dataset[at] for at in range(-300, 0)]
    assert [dataset.origin(at) for at in (2, 100)] == [(f"{tmp_path}/data/a.jsonl", 5), (f"{tmp_path}/data/c.jsonl", 1)]
    view = dataset.sample(1.5, seed=1).select([449, 0, -1])
    assert list(view) == list(pickle.loads(pickle.dumps(view))) == [view[0], RECORDS[0], view[0]]
    assert len(pickle.dumps(dataset)) < 2000


CHATS = [chat(*mixed_texts(6, seed)) for seed in range(60)]


@pytest.mark.parametrize(
    ("records", "options"),
    [
        ([*mixed_texts(5000), "", "long " * 9000], {"drop_shorter_than": 3}),
        (CHATS, {"chat_template": PLAIN}),
        (CHATS, {"chat_template": PLAIN, "split_turns": True}),
    ],
    ids=["text", "chat", "turns"],
)
def test_rows_equal_those_of_a_store(tokenize, byte_tokenizer, tmp_path, records, options):
    paths = [write(tmp_path / "a.jsonl", b"\n" + jsonl(records)), write(tmp_path / "b.jsonl", records[:9])]
    store, direct = tokenize(paths, **options), JsonlDataset(paths, tokenizer=byte_tokenizer, **options)
    assert (direct.counts, direct.fingerprint, direct.decode(-1)) == (store.counts, store.fingerprint, store.decode(-1))
    assert [*map(direct.origin, range(len(store)))] == [*map(store.origin, range(len(store)))]
    assert direct.verify()["tokens"] == store.counts["tokens"] and direct.save(tmp_path / "saved").decode(
        0
    ) == store.decode(0)
    packed = [tokpack.PackedDataset(each.filter(each.lengths > 40).sample(0.9), 2048) for each in (store, direct)]
    np.testing.assert_equal(
        *(each.rows(range(len(each))) for each in (packed[0], pickle.loads(pickle.dumps(packed[1]))))
    )


def test_the_cache_is_keyed_by_content_and_recipe(tmp_path, cache, byte_tokenizer):
    def token_files():
        return {path: path.stat().st_ino for path in cache.rglob("*.bin")}

    path = write(tmp_path / "data/a.jsonl", ["one", "two"])
    JsonlDataset(path, tokenizer=byte_tokenizer)
    before = token_files()
    JsonlDataset(write(path, ["one", "two"]), tokenizer=byte_tokenizer)
    assert token_files() == before and len(before) == 1 and os.listdir(tmp_path / "data") == ["a.jsonl"]
    assert documents(JsonlDataset(path, tokenizer=byte_tokenizer, eos=False)) == [[*b"one"], [*b"two"]]
    moved = path.rename(tmp_path / "data/moved.jsonl")
    assert JsonlDataset(moved, tokenizer=byte_tokenizer).origin(1) == (str(moved), 2)
    assert JsonlDataset(write(moved, ["four", "to"]), tokenizer=byte_tokenizer).lengths.tolist() == [5, 3]


def sides(parts, key):
    return [{record[key] for record in part} for part in parts]


@pytest.mark.parametrize(
    ("key", "other_fields"),
    [("text", lambda at: {"id": at}), ("prompt", lambda at: {"chosen": f"a{at}", "rejected": "b"})],
)
def test_records_with_one_content_go_to_one_side_and_stay_there(tmp_path, key, other_fields):
    records = [{key: f"text {at % 100}", **other_fields(at)} for at in range(300)]
    train, test = sides(JsonlDataset(write(tmp_path / "a.jsonl", records)).split([0.8, 0.2]), key)
    assert not train & test and len(train | test) == 100 and 8 < len(test) < 35
    later = JsonlDataset(write(tmp_path / "b.jsonl", records[:0:-1])).split([0.8, 0.2])
    assert sides(pickle.loads(pickle.dumps(later)), key) == [train, test]


def test_records_are_split_by_a_field_or_by_position(tmp_path):
    records = JsonlDataset(write(tmp_path / "a.jsonl", [{"text": str(at), "site": at % 20} for at in range(200)]))
    one, other = sides(records.split([0.5, 0.5], by="site"), "site")
    assert not one & other and len(one | other) == 20
    dealt = np.random.RandomState([0, 0, 1]).permutation(200)
    assert [int(record["text"]) for record in records.split([0.9, 0.1], by="index")[1]] == sorted(dealt[180:])
    with pytest.raises(ValueError, match="record 0 has no field 'url'"):
        records.split([0.5, 0.5], by="url")


def fingerprint(path, tokenizer):
    return JsonlDataset(path, tokenizer=tokenizer).select(range(0, 20_000, 7)).fingerprint


def test_ranks_start_at_once(tmp_path, cache, byte_tokenizer):
    path = write(tmp_path / "a.jsonl", mixed_texts(2000) * 10)
    with multiprocessing.get_context("fork").Pool(8) as pool:
        assert len(set(pool.starmap(fingerprint, [(path, byte_tokenizer)] * 8, 1))) == 1
    assert not list(cache.rglob(".draft*"))


def test_bad_input(tmp_path, byte_tokenizer):
    with pytest.raises(tokpack.InputError, match=r"compressed.*tokpack.tokenize.*StreamingDataset"):
        JsonlDataset(write(tmp_path / "a.jsonl.gz", gzip.compress(jsonl(RECORDS))))
    path = write(tmp_path / "bad.jsonl", jsonl(RECORDS) + b"\n{broken\n")
    for read in (lambda: JsonlDataset(path)[-1], lambda: JsonlDataset(path, tokenizer=byte_tokenizer)):
        with pytest.raises(tokpack.InputError, match=r"bad.jsonl, line 302: broken JSON"):
            read()
    with pytest.warns(tokpack.TokenLossWarning):
        assert JsonlDataset(path, tokenizer=byte_tokenizer, on_error="skip").skipped() == [
            (str(path), 302, "invalid_json")
        ]


def workers():
    """This process's children, but for the helpers that `multiprocessing` and loky keep for all pools."""
    children = (pid for task in Path("/proc/self/task").iterdir() for pid in (task / "children").read_text().split())
    return [pid for pid in children if b"resource_tracker" not in Path(f"/proc/{pid}/cmdline").read_bytes()]


def test_map_and_filter(dataset, tokenize, byte_tokenizer, cache):
    step = 3
    mapped = dataset.map(lambda record: record | {"text": record["text"].upper()}, workers=3)
    kept = mapped.filter(lambda record: record["n"] % step == 0).filter(lambda record: record["n"] > 90, workers=1)
    expected = [f"RECORD {number}" for number in range(93, 300, 3)]
    assert [record["text"] for record in kept] == expected and kept.paths == mapped.paths
    for result in (tokenize(kept), JsonlDataset(kept, tokenizer=byte_tokenizer), tokenize(kept.map(dict))):
        assert documents(result) == [[*text.encode(), 256] for text in expected]
    assert len(dataset.filter(lambda record: False).map(dict)) == 0
    assert not workers() and not list(cache.rglob(".*"))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: sys.exit(0), "SystemExit"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "the worker died"),
        (lambda: None, "must return a dict"),
    ],
)
def test_a_failing_worker_ends_the_call_with_its_record(dataset, cache, fault, message):
    def function(record):
        if record["n"] == 0:
            signal.pause()
        return fault() if record["n"] == 150 else record

    with pytest.raises(tokpack.WorkerError, match=f"c.jsonl, line 51: .*{message}"):
        dataset.map(function, workers=2)
    assert not workers() and not list(cache.rglob(".*"))


def test_chains_finish_under_a_sigterm_handler_with_no_main_guard(dataset, tmp_path):
    script = f"""
import gc, signal, sys, tokpack
signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
gc.disable()
for _ in range(3):
    mapped = tokpack.JsonlDataset({dataset.paths}).map(lambda r: r)
    print(len(mapped.filter(lambda r: r["n"] % 2).filter(lambda r: r["n"] % 3)))
"""
    done = subprocess.run(
        [sys.executable, write(tmp_path / "script.py", script.encode())], capture_output=True, timeout=120
    )
    assert (done.stdout.split(), done.stderr, done.returncode) == ([b"100"] * 3, b"", 0)


@pytest.mark.parametrize("is_tokenized_on_demand", [False, True])
def test_origins_are_the_users_file_and_line(dataset, tokenize, byte_tokenizer, tmp_path, is_tokenized_on_demand):
    odd = dataset.filter(lambda record: record["n"] % 2, 1)
    views = {
        "filtered": odd,
        "mapped": dataset.map(lambda record: record, 1),
        "chained": odd.select(np.arange(150)[::-3]).map(lambda record: record, 1).select([7, 40, 7]),
    }
    for name, view in views.items():
        expected = [dataset.origin(record["n"]) for record in view]
        if is_tokenized_on_demand:
            store = pickle.loads(pickle.dumps(JsonlDataset(view, tokenizer=byte_tokenizer)))
        else:
            store = tokenize(view, unit_bytes=2000)
        for each in (view, store, store.save(tmp_path / name)):
            assert [each.origin(at) for at in range(len(each))] == expected, (name, each)


def test_an_error_names_the_users_file_and_line(dataset, tokenize, tmp_path):
    broken = dataset.map(lambda record: {} if record["n"] == 120 else record, 1)
    for view in (broken, broken.select([5, 120])):
        with pytest.raises(tokpack.InputError, match=r"data/c\.jsonl, line 21") as caught:
            tokenize(view)
        assert (str(caught.value.path), caught.value.line) == (f"{tmp_path}/data/c.jsonl", 21)


def test_a_long_chain_of_views_is_pickled(dataset):
    for _ in range(1200):
        dataset = dataset.select(np.arange(len(dataset))[::-1])
    assert list(pickle.loads(pickle.dumps(dataset))) == RECORDS


def test_a_reused_store_gets_the_lines_that_its_records_have_now(tokenize, tmp_path):
    for blank_lines in (0, 3):
        path = write(tmp_path / "a.jsonl", b"\n" * blank_lines + jsonl(RECORDS))
        store = tokenize(JsonlDataset(path).select([7, 2]), tmp_path / "out")
        assert [store.origin(at) for at in range(2)] == [(str(path), line + blank_lines) for line in (8, 3)]
    assert len(list(store.path.glob("origins/*.sources"))) == 1
