"""A job survives anything, redoes nothing, and notices every change."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
import tokpack
from common import (
    TOKPACK,
    as_records,
    hear_ctrl_c,
    jsonl,
    mixed_texts,
    receipts,
    run_cli,
    start,
    tree,
    wait_until,
    write,
)

TEXTS = mixed_texts(2000)


@pytest.fixture
def job(tmp_path, byte_tokenizer):
    """The arguments of a command, but for its output folder."""

    def arguments(texts, units):
        path = write(tmp_path / "data.jsonl", texts)
        return [
            "tokenize",
            path,
            "-t",
            byte_tokenizer,
            "--unit-bytes",
            path.stat().st_size // units + 1,
            "--json",
            "-o",
        ]

    return arguments


def finish_and_compare(command, output, unbroken, units):
    done = units if (output / "manifest.json").exists() else receipts(output)
    result = json.loads(run_cli(*command, output).stdout)
    assert (result["units_reused"], result["units_written"]) == (done, units - done)
    assert tree(output) == unbroken
    return done


def test_threads_do_not_change_a_byte(tokenize, tmp_path):
    inputs = [write(tmp_path / "large.jsonl", TEXTS * 20), write(tmp_path / "small.jsonl", TEXTS)]
    first, *others = (tree(tokenize(inputs, threads=threads, unit_bytes=5_000_000).path) for threads in (1, 2, 7))
    assert len([name for name in first if name.endswith(".bin")]) > 2
    assert others == [first, first]


def test_kill_at_random_moments(job, tmp_path):
    command, generator, found = job(TEXTS * 10, 24), random.Random(0), set()
    run_cli(*command, tmp_path / "unbroken")
    unbroken = tree(tmp_path / "unbroken")
    for attempt in range(50):
        output, awaited = tmp_path / f"out-{attempt}", generator.randrange(25)
        with start(*command, output) as process:
            wait_until(lambda: output.exists() and receipts(output) >= awaited, process)  # noqa: B023
            time.sleep(generator.random() * 0.003)
            process.kill()
        found.add(finish_and_compare(command, output, unbroken, 24))
        shutil.rmtree(output)
    assert len(found) > 3


def test_a_write_failure_at_each_step(job, tmp_path, failing_at):
    command = job(TEXTS, 20)
    run_cli(*command, tmp_path / "unbroken")
    unbroken, failed_calls = tree(tmp_path / "unbroken"), set()

    def fails_at(step):
        output = tmp_path / f"out-{step}"
        with start(*command, output, "--threads", 1, env=failing_at(step)) as process:
            errors = process.communicate(timeout=60)[1].decode()
        if "injected" in errors:
            assert process.returncode == 1 and "Free some space" in errors and "Traceback" not in errors
            failed_calls.add(errors.split()[2])
            finish_and_compare(command, output, unbroken, 20)
        return "injected" in errors

    # Every step of the job's start and its first units, a sample of the middle, and every step of its end.
    assert all(map(fails_at, range(1, 60)))
    beyond = next(step for step in range(60, 1000, 20) if not fails_at(step))
    assert not all(map(fails_at, range(beyond - 40, beyond + 1)))
    assert failed_calls >= {"write", "pwrite64", "fsync"}


def test_a_sync_that_fails_while_a_shard_is_written_fails_the_job(tmp_path, byte_tokenizer, failing_at):
    source = tmp_path / "large.jsonl"
    source.write_text((json.dumps({"text": "word " * 2000}) + "\n") * 1000)
    command = ["tokenize", source, "--tokenizer", byte_tokenizer, "--output", tmp_path / "out"]
    with start(*command, env=failing_at(1) | {"FAIL_IN": "fdatasync"}) as process:
        errors = process.communicate(timeout=60)[1].decode()
    assert process.returncode == 1 and "injected in fdatasync" in errors and "Free some space" in errors
    assert not list((tmp_path / "out").glob("tokens/*"))
    run_cli(*command)
    assert len(tokpack.open(tmp_path / "out")) == 1000


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("from_python", [False, True])
def test_a_signal_ends_a_job_that_waits_for_input(tmp_path, byte_tokenizer, stop, from_python):
    output, data = tmp_path / "out", jsonl(TEXTS)
    arguments = ["tokenize", "-", "-t", byte_tokenizer, "--unit-bytes", 50_000, "--json", "-o", output]
    call = (
        f"import tokpack; tokpack.tokenize('-', {str(output)!r}, tokenizer={str(byte_tokenizer)!r}, unit_bytes=50_000)"
    )
    command = [sys.executable, "-c", call] if from_python else [*TOKPACK, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, preexec_fn=hear_ctrl_c) as process:
        process.stdin.write(data[:-10_000])
        process.stdin.flush()
        wait_until(lambda: receipts(output) >= 3, process)
        process.send_signal(stop)
        assert process.wait(timeout=30) in (-stop, 128 + stop)
    assert json.loads(run_cli(*arguments, input=data).stdout)["units_reused"] >= 3
    run_cli(*arguments[:-1], tmp_path / "unbroken", input=data)
    assert tree(output) == tree(tmp_path / "unbroken")


@pytest.mark.parametrize("other_options", [[], ["--no-eos"], ["--no-eos", "--overwrite"]])
def test_two_runs_into_one_folder(job, tmp_path, other_options):
    command = job(TEXTS * 5, 20)
    for attempt in range(5):
        output = tmp_path / f"out-{attempt}"
        runs = [start(*command, output), start(*command, output, *other_options)]
        results = [(*process.communicate(timeout=60), process.returncode) for process in runs]
        assert all(b"Traceback" not in errors for _, errors, _ in results)
        assert other_options or [status for *_, status in results] == [0, 0], results
        if any(status == 0 for *_, status in results) or (output / "manifest.json").exists():
            assert tokpack.open(output).verify()["documents"] == len(TEXTS) * 5


def edit_in_place(path, old, new):
    """Keeps the size and the modification time."""
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_changes_are_named(tokenize, tmp_path, byte_tokenizer):
    inputs, output = [write(tmp_path / name, [name]) for name in ("a.jsonl", "b.jsonl")], tmp_path / "out"
    before = tree(tokenize(inputs, output).path)
    other = shutil.copytree(byte_tokenizer, tmp_path / "other")
    edit_in_place(other / "tokenizer.json", b'"trim_offsets": false', b'"trim_offsets":  true')
    for message, changed, options in [
        ("strip_newlines was false and is now true", inputs, {"strip_newlines": True}),
        ("unit_bytes was 256000000 and is now 5", inputs, {"unit_bytes": 5}),
        ("tokenizer was", inputs, {"tokenizer": other}),
        ("b.jsonl is no longer an input", inputs[:1], {}),
        ("another order", inputs[::-1], {}),
        ("<records> gives other records", [{"text": "x"}], {}),
    ]:
        with pytest.raises(tokpack.MismatchError, match=f"{message}.*overwrite"):
            tokenize(changed, output, **options)
    edit_in_place(inputs[1], b"b.", b"B.")
    with pytest.raises(tokpack.MismatchError, match=r"the contents of \S*/b.jsonl have changed. Pass"):
        tokenize(inputs, output)
    assert tree(output) == before
    assert tree(tokenize(inputs, output, overwrite=True).path) == tree(tokenize(inputs).path)


def test_moving_and_touching_are_not_changes(job, tmp_path):
    command = job(TEXTS, 4)
    run_cli(*command, tmp_path / "out")
    (tmp_path / "out").rename(tmp_path / "moved")
    command[1] = shutil.move(command[1], tmp_path / "renamed.jsonl")
    assert json.loads(run_cli(*command, tmp_path / "moved", "--threads", 3).stdout)["units_written"] == 0
    assert tokpack.open(tmp_path / "moved").origin(-1) == (str(command[1]), len(TEXTS))


def test_a_mended_input_redoes_only_its_own_unit(tmp_path, byte_tokenizer):
    for number in range(1, 6):
        write(tmp_path / f"in/{number}.jsonl", [f"file {number}"] if number < 5 else b"broken, and more bytes\n")
    command = ["tokenize", tmp_path / "in", "-t", byte_tokenizer, "--unit-bytes", 30, "--threads", 1, "--json", "-o"]
    run_cli(*command, tmp_path / "out", status=1)
    done = receipts(tmp_path / "out")
    assert json.loads(run_cli("info", tmp_path / "out", "--json").stdout)["units_done"] == done == 4
    write(tmp_path / "in/5.jsonl", ["mended"])
    write(tmp_path / "in/0.jsonl", ["a new first"])
    edit_in_place(tmp_path / "in/2.jsonl", b"file", b"FILE")
    assert json.loads(run_cli(*command, tmp_path / "out").stdout)["units_reused"] == 3
    run_cli(*command, tmp_path / "unbroken")
    assert tree(tmp_path / "out") == tree(tmp_path / "unbroken")


def test_overwrite_keeps_the_old_store_until_the_new_is_whole(tokenize, tmp_path):
    old = tokenize(as_records(["old"]))
    with pytest.raises(tokpack.InputError):
        tokenize(
            write(tmp_path / "bad.jsonl", jsonl(TEXTS) + b"broken\n"), old.path, overwrite=True, unit_bytes=100_000
        )
    assert tokpack.open(old.path).decode(0) == "old<eos>"
    assert tokpack.open(old.path).verify()["checksums"] == 1


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "tokens/mine.bin"])
def test_overwrite_replaces_only_a_store(tokenize, tmp_path, name):
    write(tmp_path / "mine" / name, b"{}")
    with pytest.raises(tokpack.StoreError, match=r"not (a tokpack store|written by tokpack)"):
        tokenize(as_records(["x"]), tmp_path / "mine", overwrite=True)
    assert tree(tmp_path / "mine") == {name: b"{}"}


def test_many_files_and_shards_with_few_descriptors(tmp_path, byte_tokenizer):
    for number in range(1000):
        write(tmp_path / f"in/{number:04}.jsonl", [f"{number:04}"])
    few = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))}
    run_cli(
        "tokenize",
        tmp_path / "in",
        "-t",
        byte_tokenizer,
        "-o",
        tmp_path / "out",
        "--unit-bytes",
        40,
        "--threads",
        64,
        **few,
    )
    assert json.loads(run_cli("verify", tmp_path / "out", "--json", **few).stdout)["checksums"] == 500


@pytest.mark.parametrize("eos", [True, False])
def test_reusing_a_store_leaves_a_running_overwrite_alone(tokenize, tmp_path, eos):
    path, output = write(tmp_path / "a.jsonl", ["old"]), tmp_path / "out"
    tokenize(path, output)

    def records():
        while not list(output.glob("unfinished/*/job.json")):
            yield {"text": "new" * 100_000}
        path.touch()
        assert tokenize(path, output).decode(0) == "old<eos>"

    time.sleep(0.02)  # File times advance in ticks.
    assert tokenize(records(), output, overwrite=True, eos=eos).decode(0).startswith("new")


def test_tasks_at_once_and_twice_write_one_runs_bytes(job, tmp_path):
    command, output = job(TEXTS * 5, 24), tmp_path / "out"
    run_cli(*command, tmp_path / "unbroken")
    runs = [start(*command, output, "--task", f"{index}/3") for index in (2, 0, 0)]
    assert [json.loads(process.communicate(timeout=60)[0])["finished"] for process in runs] == [False] * 3
    left = json.loads(run_cli("info", output, "--json").stdout)
    assert (left["units_done"], len(left["missing_units"])) == (16, 8)
    assert left["bytes_left"] == pytest.approx(command[1].stat().st_size / 3, rel=0.01)
    assert json.loads(run_cli(*command, output, "--task", "1/3").stdout)["units_written"] == 8
    finish_and_compare(command, output, tree(tmp_path / "unbroken"), 24)


def test_a_task_needs_files(tokenize):
    with pytest.raises(ValueError, match="share out files"):
        tokenize([{"text": "a"}], task=(0, 2))
