"""`run.yaml`, the commands that read it, and counts such as 900B."""

import itertools
import json
import os
import re

import numpy as np
import pytest
import tokpack
from common import run_cli, write
from distinct_runs import steps_of
from tokpack import Loader, Run, Stage

FILE = """\
sources:
  web: web
  no: {path: [flat.bin], dtype: uint16, eos_id: 256}
stages:
  - &main
    tokens: 1e3
    seq_len: 032
    global_batch_size: 4
    weights: {web: 9e-1, no: 0.1}
  - {<<: *main, tokens: 1.5K, seq_len: 64}
seed: 3
max_repeats: {no: 50}
strategy: next-fit
"""


@pytest.fixture
def path(tmp_path, tokenize):
    tokenize(write(tmp_path / "web.jsonl", ["word " * count for count in range(1, 40)]), tmp_path / "web")
    np.array([5, 6, 256, 7, 256] * 20, np.uint16).tofile(tmp_path / "flat.bin")
    return write(tmp_path / "run.yaml", FILE.encode())


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_gives_the_run_that_python_does(path, encoding, newline):
    sources = {"web": path.parent / "web", "no": tokpack.open(path.parent / "flat.bin", dtype="uint16", eos_id=256)}
    stages = [Stage(1000, seq_len=32, global_batch_size=4, weights={"web": 0.9, "no": 0.1}), Stage(1500, seq_len=64)]
    expected = Run(sources, stages, seed=3, strategy="next-fit")
    loaded = Run.load(write(path, FILE.replace("\n", newline).encode(encoding)))
    assert loaded.stages == expected.stages and steps_of(loaded) == steps_of(expected)


@pytest.mark.parametrize(
    "old, new, line, message",
    [
        ("seed:", "sead:", 11, "a run has no key 'sead'. Did you mean 'seed'?"),
        ("seq_len: 032", "seqlen: 32", 7, "Did you mean 'seq_len'?"),
        ("dtype", "dtpye", 3, "Did you mean 'dtype'?"),
        ("{web: 9e-1", "{wbe: 9e-1", 9, "there is no source 'wbe' in this run. Did you mean 'web'?"),
        ("{no: 50}", "{code: 50}", 12, "no source 'code'"),
        ("{no: 50}", "0", 12, "above 0"),
        ("9e-1", "90%", 9, "a number is needed"),
        ("9e-1", "-1", 9, "from 0 up"),
        ("seq_len: 032", "seq_len: 4k", 7, "Did you mean 4096?"),
        ("seq_len: 032", "seq_len:", 7, "needs a value"),
        ("seq_len: 64", "seq_len: null", 10, "needs a value"),
        ("1e3", "10GB", 6, "900B"),
        ("1e3", "2026-13-45", 6, "month"),
        ("    seq_len: 032\n", "", 5, "this stage needs seq_len"),
        ("next-fit", "nextfit", 13, "Did you mean 'next-fit'?"),
        ("seed: 3", "seed: 3\nseed: 4", 12, "'seed' is given twice"),
        ("seed: 3", "seed: [3]", 11, "a single value"),
        ("web: web", "web:", 2, "must be a path"),
        ("  web: web", "\tweb: web", 2, "cannot start any token"),
        ("seed: 3", "seed: !!python/name:os.getpid ''", 11, "could not determine a constructor"),
        ("seed: 3", "seed: !!python/object/apply:os.getpid []", 11, "a single value"),
    ],
)
def test_a_fault_is_named_with_its_line(path, old, new, line, message):
    with pytest.raises(tokpack.InputError, match=f"run.yaml, line {line}: .*{re.escape(message)}") as caught:
        Run.load(write(path, FILE.replace(old, new).encode()))
    assert (caught.value.path, caught.value.line) == (str(path), line)


@pytest.mark.parametrize("content", [b"", b"- 1", b"\xff\xff", b"[" * 100_000, b"sources: &a {web: *a}\nstages: *a"])
def test_a_file_that_is_no_run_is_refused(tmp_path, content):
    with pytest.raises(tokpack.InputError, match=r"run\.yaml"):
        Run.load(write(tmp_path / "run.yaml", content))


def test_a_missing_file_or_store_is_named(path):
    with pytest.raises(tokpack.InputError, match="cannot read"):
        Run.load(path.parent / "other.yaml")
    with pytest.raises(tokpack.StoreError, match=r"run\.yaml, line 2: .*gone"):
        Run.load(write(path, FILE.replace("web: web", "web: gone").encode()))


def test_forecast_prints_a_table_or_json_and_writes_a_page(path):
    name = "<script>\x1b[31m"
    write(path, FILE.replace("no:", json.dumps(name) + ":").encode())
    forecast = Run.load(path).forecast()
    printed = run_cli("forecast", path, "--report", path.with_suffix(".html")).stdout.decode()
    assert printed == f"{forecast}\n" and f"{forecast.rows[1]['tokens']:,}" in printed and "\x1b" not in printed
    assert json.loads(run_cli("forecast", path, "--json").stdout)["rows"] == forecast.rows
    page = path.with_suffix(".html").read_text()
    assert page.count("<img") == 2 and "&lt;script&gt;" in page and "<script" not in page


def test_trace_names_a_steps_pieces_and_follows_a_states_skips(path):
    def traced(*arguments):
        done = run_cli("trace", path, 9, "--json", *arguments, env={**os.environ, "WORLD_SIZE": "8"})
        return json.loads(done.stdout)["pieces"]

    def plain(pieces):
        return json.loads(json.dumps(pieces))

    loader = Loader(Run.load(path))
    assert traced() == plain(loader.trace(9))
    assert traced("--dp-rank", 1, "--dp-world-size", 2) == plain(loader.trace(9, 1, 2))
    list(itertools.islice(loader, 3))
    loader.skip(2)
    for state in loader.state_dict(), loader.stateful().state_dict():
        assert traced("--state", write(path.parent / "state.json", json.dumps(state).encode())) == plain(
            loader.trace(9)
        )
    assert plain(loader.trace(9)) != traced()
    assert b"web.jsonl, line " in run_cli("trace", path, 0).stdout
    assert b"no step 99" in run_cli("trace", path, 99, status=2).stderr
    assert b"is not JSON" in run_cli("trace", path, 0, "--state", path, status=1).stderr


@pytest.mark.parametrize(
    "written, count",
    [
        (7, 7),
        (1e9, 10**9),
        (1e16, 10**16),
        ("1e9", 10**9),
        ("900B", 900 * 10**9),
        ("1.5T", 15 * 10**11),
        ("256m", 256 * 10**6),
        ("1.001 B", 1_001_000_000),
        ("1_000", 1000),
    ],
)
def test_counts_of_tokens(written, count):
    assert Stage(written).tokens == count


@pytest.mark.parametrize(
    "written", [0, -1e9, 1.5, "1.0005K", "1,5B", "10GB", "B", "", "1e999", "9" * 5000, float("nan"), True, "٣"]
)
def test_what_is_no_count_is_refused(written):
    with pytest.raises((ValueError, TypeError), match=r"^tokens must"):
        Stage(written)


def test_options_and_flags_take_counts(tokenize, tmp_path, byte_tokenizer):
    texts = write(tmp_path / "texts.jsonl", ["a" * 99] * 100)
    store = tokenize(texts, max_tokens="5K", unit_bytes="2KB", drop_longer_than=1e3)
    assert store.counts["tokens"] == 5000 and len(store.prefixes) > 1
    flags = "--max-tokens", "5K", "--unit-bytes", "2KB", "--drop-longer-than", "1e3"
    run_cli("tokenize", texts, "--tokenizer", byte_tokenizer, "--output", tmp_path / "other", *flags)
    assert len(tokpack.open(tmp_path / "other", cache_bytes="10GB").prefixes) == len(store.prefixes)
    assert len(store.save(tmp_path / "saved", unit_bytes="1KB").prefixes) > 5
    with pytest.raises(ValueError, match="256MB or 10GB, not '10B'"):
        tokenize(texts, unit_bytes="10B")
    with pytest.raises(ValueError, match=r"Did you mean 4096\?"):
        tokpack.PackedDataset(store, "4k")
    assert b"Did you mean 4096?" in run_cli("pack", store.path, "--seq-len", "4k", status=2).stderr
