"""Long commands show their progress, stop on Ctrl-C, and leave nothing behind for good."""

import os
import pty
import select
import signal
import subprocess

import numpy as np
import pytest
import tokpack
from common import TOKPACK, documents, hear_ctrl_c, random_store, run_cli, start, wait_until, write
from tokpack import _native

COMMANDS = {
    "verify": ("verifying", []),
    "report": ("reporting", ["--output", "out.html"]),
    "filter": ("finding duplicates", ["--duplicates", "--output", "out"]),
    "filter similar": ("finding", ["--similarity", "0.8", "--output", "out"]),
    "split": ("finding near duplicates", ["--similarity", "0.8", "--fractions", "0.5", "0.5", "-o", "a", "b"]),
    "pack": ("packing", ["--seq-len", "512", "--window", "1000", "--output", "out.plan"]),
    **{
        f"export {format}": ("exporting", ["--format", format, "--output-dtype", "uint16", "--output", "out"])
        for format in ("megatron", "olmo")
    },
    "export parquet": ("exporting", ["--format", "parquet", "--output", "out.parquet"]),
}


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """A Megatron pair of a terabyte, which takes no room on the disk. No command gets through it."""
    prefix, lengths = tmp_path_factory.mktemp("endless") / "pair", np.full(1_000_000, 500_000)
    _native.write_index(f"{prefix}.idx", "uint16", lengths, None)
    os.truncate(write(prefix.with_suffix(".bin"), b""), 2 * int(lengths.sum()))
    return prefix


def read_until(terminal, text):
    shown = b""
    while text.encode() not in shown:
        assert select.select([terminal], [], [], 20)[0], shown
        shown += os.read(terminal, 4096)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_shows_a_bar_and_stops_with_a_true_message(endless, tmp_path, name):
    label, flags = COMMANDS[name]
    ours, theirs = pty.openpty()
    command, variables = [*TOKPACK, name.split()[0], endless, *flags], {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stderr=theirs, cwd=tmp_path, env=variables, preexec_fn=hear_ctrl_c) as process:
        try:
            read_until(ours, label)
            process.send_signal(signal.SIGINT)
            read_until(ours, "stopped. The same command starts again from the beginning")
            assert process.wait(20) == 128 + signal.SIGINT
        finally:
            process.kill()
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "call",
    [
        lambda store, path: store.save(path),
        lambda store, path: store.fingerprint,
        lambda store, path: store.clusters(),
        lambda store, path: store.save_signatures(path),
        lambda store, path: store.to_hf(path),
    ],
)
def test_a_signal_reaches_python_during_a_call(endless, tmp_path, call):
    store = tokpack.open(endless, eos_id=0)
    store.select([0]).to_hf()  # So that the signal does not come during an import.
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    with pytest.raises(KeyboardInterrupt):
        call(store, tmp_path / "out")
    signal.signal(signal.SIGALRM, previous)
    assert not (tmp_path / "out/manifest.json").exists()


@pytest.mark.parametrize("name", ["export megatron", "export olmo", "export parquet"])
def test_the_next_run_clears_a_killed_ones_draft_but_not_a_live_ones(endless, tmp_path, name):
    small = random_store(10).save(tmp_path / "small").path
    (folder := tmp_path / "folder").mkdir()
    flags = COMMANDS[name][1]
    drafts = lambda: list(folder.glob(".*/lock"))  # noqa: E731
    with start("export", endless, *flags, cwd=folder) as process:
        try:
            wait_until(drafts, process)
            process.send_signal(signal.SIGSTOP)
            run_cli("export", small, *flags, cwd=folder)
            assert drafts()
        finally:
            process.kill()
    run_cli("export", small, *flags, "--overwrite", cwd=folder)
    assert not list(folder.glob(".*"))


@pytest.mark.parametrize("format", ["megatron", "olmo"])
def test_of_two_exports_that_race_one_stands_whole(tmp_path, format):
    stores = [random_store(200, seed=seed).save(tmp_path / f"{seed}") for seed in range(2)]
    for _ in range(10):
        runs = [
            start("export", each.path, "--format", format, "-o", tmp_path / "out", "--overwrite") for each in stores
        ]
        results = [(process.communicate(timeout=60)[1], process.returncode) for process in runs]
        assert [status for _, status in results] == [0, 0], results
        assert documents(tokpack.open(tmp_path / "out")) in map(documents, stores)


def test_of_two_overwrites_that_race_one_wins(tmp_path, byte_tokenizer):
    inputs = [write(tmp_path / f"{name}.jsonl", [name * 100] * 5000) for name in "abc"]
    flags = ["-t", byte_tokenizer, "--unit-bytes", 50_000, "--overwrite", "-o", tmp_path / "out"]
    for _ in range(15):
        run_cli("tokenize", inputs[2], *flags)
        runs = [start("tokenize", inputs[0], *flags), start("tokenize", inputs[1], *flags, "--no-eos")]
        results = [(process.communicate(timeout=60)[1], process.returncode) for process in runs]
        winners = ["ab"[number] for number, (_, status) in enumerate(results) if status == 0]
        store = tokpack.open(tmp_path / "out")
        assert store.verify()["documents"] == 5000 and store.decode(0)[0] in winners, results
