"""Errors tell code what went wrong and where, and the command line tells a bug from a mistake."""

import ast
import errno
import gzip
import json
import os
import pickle
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import get_args

import pytest
import tokpack
from common import jsonl, run_cli, write
from tokpack._tokenize.tokenizer import Tokenizer
from tokpack.errors import Reason, RecordReason

ROOT = Path(__file__).parents[2]
BAD_LINES = {
    "invalid_json": b'{"text": ',
    "invalid_utf8": b'{"text": "\xff"}',
    "missing_field": b'{"title": "a"}',
    "null": b'{"text": null}',
    "not_text": b'{"text": 7}',
    "too_large": json.dumps({"text": "a" * 200}).encode(),
    "too_deep": b'{"text": "a", "b": [[[[[[1]]]]]]}',
}
LIMITS = {"max_record_bytes": 100, "max_depth": 4}


def fields(function, *arguments, **options):
    """Returns the class, path, line and reason of what a call raises, as they arrive from another process."""
    with pytest.raises(tokpack.TokpackError) as raised:
        function(*arguments, **options)
    error = pickle.loads(pickle.dumps(raised.value))
    assert str(error) == str(raised.value)
    return type(error), error.path, error.line, error.reason


@pytest.mark.parametrize("reason", BAD_LINES)
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_bad_record(tokenize, byte_tokenizer, tmp_path, reason, name):
    content = jsonl(["a", "b"]) + b"\n" + BAD_LINES[reason] + b"\n" + jsonl(["c"])
    path = write(tmp_path / name, gzip.compress(content) if name.endswith(".gz") else content)
    expected = tokpack.InputError, str(path), 4, reason
    assert fields(tokenize, path, **LIMITS) == expected
    assert (
        fields(lambda: list(tokpack.StreamingDataset(path, tokenizer=byte_tokenizer, seq_len=8, **LIMITS))) == expected
    )
    if name == "a.jsonl":
        assert fields(tokpack.JsonlDataset, path, tokenizer=byte_tokenizer, cache_dir=tmp_path, **LIMITS) == expected
    with pytest.warns(tokpack.TokenLossWarning):
        assert tokenize(path, on_error="skip", **LIMITS).skipped() == [expected[1:]]


def test_inputs_and_tokenizers(tokenize, tmp_path):
    missing = tmp_path / "missing.jsonl"
    assert fields(tokenize, missing) == (tokpack.InputError, str(missing), None, "not_found")
    assert fields(tokenize, [{"text": "a"}, {}]) == (tokpack.InputError, "<records>", 2, "missing_field")
    path = write(tmp_path / "a.jsonl", ["a"])
    assert fields(tokenize, path, tokenizer=missing) == (tokpack.TokenizerError, str(missing), None, "not_found")
    chat = write(tmp_path / "chat.jsonl", [{"messages": [{"role": "user", "content": "a"}]}])
    assert fields(tokenize, chat)[::3] == (tokpack.TokenizerError, "no_chat_template")


def test_stores_and_plans(tokenize, tmp_path):
    path = write(tmp_path / "a.jsonl", ["abc", "de"])
    store = tokenize(path)
    assert fields(tokenize, path, store.path, eos=False) == (
        tokpack.MismatchError,
        str(store.path),
        None,
        "other_options",
    )
    assert fields(tokpack.pack, store, 2, overflow="error")[::3] == (tokpack.PlanError, "too_long")
    assert fields(tokpack.PackedDataset, store, 8, plan=tokpack.pack([1], 8))[::3] == (
        tokpack.MismatchError,
        "other_data",
    )
    assert fields(store.export, path, "parquet") == (tokpack.StoreError, str(path), None, "exists")
    assert fields(tokpack.PackPlan.load, path) == (tokpack.PlanError, str(path), None, "unsupported")
    index = write(Path(store.prefixes[0] + ".idx"), b"junk")
    assert fields(lambda: tokpack.open(store.path).verify()) == (tokpack.StoreError, str(index), None, "damaged")


def test_a_function_that_raises(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"n": 1}, {"n": 0}])
    records = tokpack.JsonlDataset(path, cache_dir=tmp_path / "cache")
    expected = tokpack.WorkerError, str(path), 2, "function_raised"
    assert fields(records.filter, lambda record: 1 / record["n"], 1) == expected


@pytest.mark.parametrize("action", ["tokenize", "save", "plan", "export"])
def test_a_file_error_has_the_systems_number(tokenize, tmp_path, action):
    store = tokenize([{"text": "a"}])
    target = write(tmp_path / "file", b"") / "below"
    actions = {
        "tokenize": lambda: tokenize([{"text": "a"}], target),
        "save": lambda: store.save(target),
        "plan": lambda: tokpack.pack(store, 8).save(target / "plan"),
        "export": lambda: store.export(target / "out", "olmo"),
    }
    with pytest.raises(tokpack.FileError) as raised:
        actions[action]()
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.errno, error.reason) == (errno.ENOTDIR, "os_error") and error.path.startswith(str(target))


def test_a_broken_line_is_not_blamed_on_the_function(tmp_path):
    records = tokpack.JsonlDataset(write(tmp_path / "a.jsonl", b"{}\n{oops\n"), cache_dir=tmp_path / "cache")
    with pytest.raises(tokpack.InputError) as caught:
        records.map(lambda record: record, workers=1)
    assert (caught.value.line, caught.value.reason) == (2, "invalid_json")


def test_the_first_fault_is_reported_on_a_busy_machine(tmp_path, byte_tokenizer):
    tokenizer = Tokenizer(byte_tokenizer)
    spin = [sys.executable, "-c", "while True: pass"]
    load = [subprocess.Popen(spin) for _ in range(os.cpu_count())]
    reasons = Counter()
    try:
        for _ in range(10_000):
            with pytest.raises(tokpack.InputError) as caught:
                tokpack.tokenize([{"text": "fine"}, {"text": None}], tmp_path / "out", tokenizer=tokenizer, threads=1)
            reasons[caught.value.reason, caught.value.line] += 1
    finally:
        for process in load:
            process.kill()
            process.wait()
    assert reasons == {("null", 2): 10_000}


def test_options_that_would_be_misread(tokenize, tmp_path):
    store = tokenize([{"text": "a"}])
    with pytest.raises(TypeError, match="overwrite must be True or False"):
        tokenize([{"text": "b"}], store.path, overwrite="false")
    with pytest.raises(TypeError, match="task must be a pair"):
        tokenize([{"text": "b"}], task="0/2")
    with pytest.warns(UserWarning, match="the ordinary word '7'"):
        tokenize([{"text": "a"}], eos="7")
    with pytest.warns(UserWarning, match="is a store of uint16.*--output-dtype"):
        tokpack.open(store.path, dtype="int32")


def test_every_error_in_python_is_given_a_reason():
    classes = {cls.__name__ for cls in tokpack.TokpackError.__subclasses__()}
    calls = [
        (path.name, node.lineno, [keyword.arg for keyword in node.keywords])
        for path in Path(tokpack.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in classes
    ]
    assert len(calls) > 50 and [call for call in calls if "reason" not in call[2]] == []


def test_the_reasons_are_those_of_the_core_and_the_manual():
    variants = (ROOT / "rust/tokpack-io/src/error.rs").read_text().partition("enum Reason {")[2].partition("}")[0]
    in_core = {re.sub(r"\B(?=[A-Z])", "_", name).lower() for name in re.findall(r"^ +(\w+),$", variants, re.MULTILINE)}
    assert in_core | {"function_raised", "worker_died", "not_separated", "too_many_repeats"} == set(
        get_args(Reason)
    ) - set(get_args(RecordReason))
    section = (ROOT / "docs/errors.md").read_text().partition("## Reasons")[2]
    first_cells = "".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) == {"reason", *get_args(Reason)}


@pytest.mark.parametrize("kind", ["ValueError", "TypeError", "IndexError", "KeyError", "BaseException"])
def test_an_internal_error_is_reported_as_a_bug(kind):
    """A panic in the core is a `BaseException`."""
    script = (
        "import sys, tokpack.cli.info\n"
        f"def broken_command(arguments): raise {kind}('inner')\n"
        "tokpack.cli.info.run = broken_command\n"
        "sys.exit(tokpack.cli.main())"
    )
    for flags in [], ["--traceback"]:
        done = subprocess.run([sys.executable, "-c", script, "info", "x", *flags], capture_output=True, text=True)
        assert done.returncode == 70 and f"internal error: {kind}" in done.stderr and "bug in tokpack" in done.stderr
        assert ("in broken_command" in done.stderr) == bool(flags)


def test_traceback_keeps_the_status_of_an_ordinary_error(tmp_path):
    assert b"bug" not in run_cli("info", tmp_path / "missing", status=1).stderr
    command = [sys.executable, "-m", "tokpack", "info", tmp_path / "missing", "--traceback"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" in done.stderr and "tokpack: error:" in done.stderr
