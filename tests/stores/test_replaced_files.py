"""A file that changes under its reader gives an error that says so, never other data."""

import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tokpack
from common import documents, jsonl, random_store, write
from tokpack import JsonlDataset

TEXTS = [f"the cat {number}" for number in range(300)]
TRAINING = """
import shutil, sys, time, tokpack
store, plan, other, mmap = sys.argv[1:]
rows = tokpack.PackedDataset(tokpack.open(store, mmap=mmap == "True"), 128, plan=plan)
last = rows[-1]["input_ids"]
shutil.copyfile(other, plan)
time.sleep(0.02)
try:
    print((rows[-1]["input_ids"] == last).all())
except tokpack.MismatchError as error:
    print(error)
"""


READING = """
import shutil, sys, time, tokpack
path, file, other = sys.argv[1:]
store = tokpack.open(path)
last = store[-1]
shutil.copyfile(other, file)
time.sleep(0.05)
try:
    print((store[-1] == last).all())
except tokpack.MismatchError as error:
    print(error)
"""


def rename_over(path):
    """As `sed -i` does."""
    write(path.with_name("new"), path.read_bytes().replace(b"cat", b"dog")).replace(path)


def append(path):
    with path.open("ab") as file:
        file.write(jsonl(["more"]))


CHANGES = {
    "rename": rename_over,
    "in place": lambda path: write(path, path.read_bytes().replace(b"cat", b"dog")),
    "append": append,
    "cut": lambda path: os.truncate(path, len(jsonl(TEXTS[:5]))),
}
USES = {
    "index": lambda dataset, _: dataset[-1],
    "iterate": lambda dataset, _: list(dataset),
    "pickle": lambda dataset, _: pickle.loads(pickle.dumps(dataset)),
    "tokenize": lambda dataset, tokenize: tokenize(dataset),
    "map": lambda dataset, _: dataset.map(lambda record: record, 1),
}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return write(tmp_path / "a.jsonl", TEXTS)


@pytest.mark.parametrize("change", CHANGES)
def test_a_jsonl_file_that_changes_is_refused(path, tokenize, change):
    dataset = JsonlDataset(path)
    dataset[0]
    CHANGES[change](path)
    for use in USES.values():
        with pytest.raises(tokpack.MismatchError, match="changed"):
            use(dataset, tokenize)


@pytest.mark.parametrize("change", CHANGES)
def test_tokenized_jsonl_keeps_its_documents_and_no_worker_gets_other_ones(path, byte_tokenizer, change):
    dataset = JsonlDataset(path, tokenizer=byte_tokenizer)
    CHANGES[change](path)
    assert [dataset.decode(at) for at in range(len(dataset))] == [f"{text}<eos>" for text in TEXTS]
    with pytest.raises(tokpack.MismatchError, match="changed"):
        pickle.loads(pickle.dumps(dataset))


def test_touching_and_a_copy_in_its_place_are_no_changes(path, byte_tokenizer):
    records, tokenized = JsonlDataset(path), JsonlDataset(path, tokenizer=byte_tokenizer)
    os.utime(path, (0, 0))
    assert records[5]["text"] + "<eos>" == tokenized.decode(5) == "the cat 5<eos>"
    shutil.copy(path, path.with_name("copy")).replace(path)
    assert records[6]["text"] + "<eos>" == tokenized.decode(6) == "the cat 6<eos>"


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("other_documents", [10, 20_000])
def test_a_plan_that_is_copied_over_is_an_error_or_without_mapping_no_matter(tmp_path, mmap, other_documents):
    store = random_store(20_000, (2, 60)).save(tmp_path / "store")
    tokpack.pack(store, 128, output=tmp_path / "a.plan")
    tokpack.pack(store.select(np.arange(other_documents)[::-1]), 128, output=tmp_path / "b.plan")
    # A process of its own, since the fault was a SIGBUS.
    command = [sys.executable, "-c", TRAINING, store.path, tmp_path / "a.plan", tmp_path / "b.plan", str(mmap)]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "a.plan was overwritten while it was in use" in output if mmap else output == "True\n"


@pytest.mark.parametrize("kind", ["store", "megatron"])
@pytest.mark.parametrize("extension", [".bin", ".idx"])
@pytest.mark.parametrize("other", ["shorter", "as long", "the same"])
def test_a_token_file_that_is_copied_over_is_an_error_unless_it_is_the_same(tmp_path, kind, extension, other):
    own = random_store(2000)
    others = {"shorter": own.select([0]), "as long": own.select(np.arange(2000)[::-1]), "the same": own}
    others[other].export(tmp_path / "other", "megatron")
    if kind == "store":
        path, [prefix] = tmp_path / "store", own.save(tmp_path / "store").prefixes
    else:
        path = prefix = tmp_path / "pair"
        own.export(path, "megatron")
    # A process of its own, since the fault was a SIGBUS.
    command = [sys.executable, "-c", READING, path, f"{prefix}{extension}", tmp_path / f"other{extension}"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert output == "True\n" if other == "the same" else f"{prefix}{extension} was overwritten while" in output


def test_a_plan_that_is_saved_over_stays_as_it_was_loaded(tmp_path):
    loaded = tokpack.pack([3, 2, 4], 8, output=tmp_path / "a.plan")
    tokpack.pack([1], 8, output=tmp_path / "a.plan")
    assert list(loaded) == list(tokpack.pack([3, 2, 4], 8))


@pytest.mark.parametrize("mmap", [True, False])
def test_a_store_that_is_overwritten_under_its_reader_says_so(tmp_path, mmap):
    random_store(100).save(tmp_path / "store", unit_bytes=10_000)
    opened = tokpack.open(tmp_path / "store", mmap=mmap)
    random_store(100, seed=1).save(tmp_path / "store", overwrite=True)
    for use in (documents, lambda store: store.verify()):
        with pytest.raises(tokpack.MismatchError, match="store was replaced after it was opened"):
            use(opened)


@pytest.mark.parametrize("format", ["megatron", "olmo"])
def test_a_worker_does_not_take_replaced_token_files_for_the_same(tmp_path, format):
    first, second = (tokpack.TokenStore.from_tokens([[id] * 9] * 30) for id in (1, 2))
    first.export(tmp_path / "out", format)
    pickled = pickle.dumps(tokpack.PackedDataset(tokpack.open(tmp_path / "out").select([1, 2]), 32, pad_id=0))
    first.export(tmp_path / "out", format, overwrite=True)
    assert pickle.loads(pickled)[0]["input_ids"][0] == 1
    second.export(tmp_path / "out", format, overwrite=True)
    with pytest.raises(tokpack.MismatchError, match="has changed since it was first opened"):
        pickle.loads(pickled)
