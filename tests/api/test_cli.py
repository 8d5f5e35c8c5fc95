import json
import subprocess
import sys
from importlib import import_module

import pytest
import tokpack
from common import TOKPACK, run_cli, write
from tokpack.cli import COMMANDS


@pytest.fixture
def store(tmp_path, byte_tokenizer):
    path = write(tmp_path / "da\x1b[31mta.jsonl", ["one \x1b[2J\x07 two", "", "three" * 30_000])
    printed = run_cli("tokenize", path, "--tokenizer", byte_tokenizer, "--output", tmp_path / "out").stdout.decode()
    assert [line.split() for line in printed.splitlines()[1:6]] == [
        ["records", "3"],
        ["documents", "2"],
        ["dropped", "1"],
        ["empty", "1"],
        ["tokens", "150,015"],
    ]
    return tmp_path / "out"


def result(*arguments):
    return json.loads(run_cli(*arguments, "--json").stdout)


def test_results_as_json(store, tmp_path):
    opened = tokpack.open(store)
    assert {"counts": opened.counts, "fingerprint": opened.fingerprint}.items() <= result("info", store).items()
    assert result("show", store, 0)["ids"] == opened[0].tolist()
    assert result("verify", store) == opened.verify()
    packed = result(
        "pack", store, "--seq-len", 100, "--strategy", "tight", "--seed", "none", "--output", tmp_path / "plan"
    )
    expected = tokpack.pack(opened, 100, strategy="tight", seed=None)
    assert packed["fingerprint"] == expected.fingerprint == tokpack.PackPlan.load(tmp_path / "plan").fingerprint


def test_loss_is_reported_on_standard_error(store):
    assert (
        b"149,901 of 150,015 tokens are in no pack"
        in run_cli("pack", store, "--seq-len", 100, "--overflow", "truncate").stderr
    )


def test_escape_codes_stay_text(store):
    printed = run_cli("show", store, 0).stdout
    assert b"\x1b" not in printed and b"one \\x1b[2J\\x07 two<eos>" in printed and b"da\\x1b[31mta" in printed


def test_a_failure_is_one_line(store, tmp_path, byte_tokenizer):
    for arguments, status in [
        (["show", store, 2], 2),
        (["pack", store, "--seq-len", 0], 2),
        (["info", tmp_path / "nothing"], 1),
        (["info", store, tmp_path / "nothing"], 1),
        (["info", store, tmp_path, "--weight", 1], 2),
        ([], 2),
        (["pakc", store], 2),
        (["pack", store], 2),
        (["pack", store, "--seq-len", 8, "--strategy", "best"], 2),
        (["pack", store, "--seq-len", 8, "--window", "1.5"], 2),
        (["show", store, 0, "--jsno"], 2),
        (["tokenize", tmp_path / "missing.jsonl", "-t", byte_tokenizer, "-o", tmp_path / "new"], 1),
    ]:
        done = run_cli(*arguments, status=status)
        assert done.stdout == b"" and done.stderr.startswith(b"tokpack: error: ") and done.stderr.count(b"\n") == 1


@pytest.mark.parametrize(("written", "count"), [("1M", 10**6), ("10B", 10**10), ("1e9", 10**9), ("1500", 1500)])
def test_counts_take_units(store, tmp_path, byte_tokenizer, written, count):
    assert result("pack", store, "--seq-len", 100, "--window", written)["window"] == count
    result(
        "tokenize",
        write(tmp_path / "a.jsonl", ["a"]),
        "-t",
        byte_tokenizer,
        "-o",
        tmp_path / "a",
        "--max-tokens",
        written,
    )
    assert result("info", tmp_path / "a")["recipe"]["max_tokens"] == count


def test_info_describes_several_stores_and_adds_them_up(store, tmp_path, byte_tokenizer):
    other = tokpack.TokenStore.from_tokens([[1, 2, 3]]).save(tmp_path / "other").path
    lines = run_cli("info", store, other, "--json").stdout.splitlines()
    assert list(map(json.loads, lines)) == [result("info", store), result("info", other)]
    first, second, total = run_cli("info", store, other, store).stdout.decode().split("\n\n")
    assert str(byte_tokenizer) in first and str(other) in second
    assert total.split() == ["in", "all", "2", "stores", "records", "4", "documents", "3", "tokens", "150,018"]


def test_a_closed_pipe_ends_quietly(store):
    with subprocess.Popen([*TOKPACK, "show", store, "1"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_summary_is_its_modules(name):
    assert import_module(f"tokpack.cli.{name}").__doc__.splitlines()[0] == COMMANDS[name]


def test_tokenizing_loads_no_heavy_package(tmp_path, byte_tokenizer):
    arguments = [
        "tokenize",
        str(write(tmp_path / "a.jsonl", ["a"])),
        "-t",
        str(byte_tokenizer),
        "-o",
        str(tmp_path / "out"),
    ]
    script = f"import sys, tokpack.cli; assert not tokpack.cli.main({arguments}); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "torch", "transformers", "huggingface_hub", "datasets", "logging"} & set(loaded)
