"""One large compressed file or row group is published shard by shard, and a rerun keeps those."""

import gzip
import io
import json
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokpack
import zstandard
from common import jsonl, mixed_texts, receipts, run_cli, start, tree, wait_until, write

TEXTS = [f"{number} {text}" for number, text in enumerate(mixed_texts(2000) * 40)]
UNIT_BYTES = 1_000_000


def parquet(texts):
    file = io.BytesIO()
    pq.write_table(pa.table({"text": texts}), file, row_group_size=len(texts))
    return file.getvalue()


FORMATS = {
    "jsonl.gz": lambda texts: gzip.compress(jsonl(texts), 1),
    "jsonl.zst": lambda texts: zstandard.compress(jsonl(texts)),
    "json.zst": lambda texts: zstandard.compress(json.dumps([{"text": text} for text in texts]).encode()),
    "parquet": parquet,
}


@pytest.fixture(params=FORMATS)
def large(request, tmp_path):
    return write(tmp_path / f"large.{request.param}", FORMATS[request.param](TEXTS))


@pytest.fixture
def command(byte_tokenizer):
    """The arguments of a command, but for its output folder."""
    return lambda *more: ["tokenize", *more, "-t", byte_tokenizer, "--unit-bytes", UNIT_BYTES, "--json", "-o"]


def kill_after(shards, command, output):
    with start(*command, output) as process:
        wait_until(lambda: output.exists() and receipts(output) >= shards, process)
        process.kill()


def inodes(output):
    """They stay the same unless a shard is written again."""
    return {path.name: path.stat().st_ino for path in output.glob("tokens/*.bin")}


def test_shards_change_no_document_and_no_origin(large, tokenize):
    whole, sharded = tokenize(large), tokenize(large, unit_bytes=UNIT_BYTES)
    assert len(whole.prefixes) == 1 < 5 < len(sharded.prefixes)
    assert (sharded.fingerprint, sharded.counts) == (whole.fingerprint, whole.counts)
    assert all(sharded.origin(at) == whole.origin(at) for at in range(0, len(TEXTS), 97))
    assert tree(tokenize(large, unit_bytes=UNIT_BYTES, threads=7).path) == tree(sharded.path)


def test_a_rerun_keeps_the_finished_shards(large, command, tmp_path):
    run_cli(*command(large), tmp_path / "unbroken")
    shards, generator, kept_counts = len(inodes(tmp_path / "unbroken")), random.Random(0), set()
    for attempt in range(5):
        output = tmp_path / f"out-{attempt}"
        kill_after(generator.randrange(1, shards), command(large), output)
        kept = shards if (output / "manifest.json").exists() else receipts(output)
        before = inodes(output)
        result = json.loads(run_cli(*command(large), output).stdout)
        assert (result["units_reused"], result["units_written"]) == (kept, shards - kept)
        assert len(before.items() & inodes(output).items()) >= kept
        assert tree(output) == tree(tmp_path / "unbroken")
        kept_counts.add(kept)
    assert min(kept_counts) < shards


def test_a_missing_shard_in_the_middle_is_made_again(command, tmp_path):
    inputs = [write(tmp_path / "a.jsonl.gz", FORMATS["jsonl.gz"](TEXTS)), write(tmp_path / "b.jsonl", b"broken\n")]
    output = tmp_path / "out"
    run_cli(*command(*inputs), output, "--threads", 1, status=1)
    sorted(output.glob("unfinished/*/0*.json"))[2].unlink()
    write(inputs[1], ["mended"])
    assert receipts(output) == 2
    assert json.loads(run_cli(*command(*inputs), output).stdout)["units_reused"] == 2
    run_cli(*command(*inputs), tmp_path / "unbroken")
    assert tree(output) == tree(tmp_path / "unbroken")


def test_the_shards_of_a_file_that_has_changed_are_not_kept(command, tmp_path):
    path, output = tmp_path / "a.jsonl.gz", tmp_path / "out"
    write(path, gzip.compress(jsonl(TEXTS) + b"broken\n", 1))
    errors = run_cli(*command(path), output, status=1).stderr
    assert f"line {len(TEXTS) + 1}".encode() in errors.replace(b",", b"") and receipts(output) > 5
    assert f"line {len(TEXTS) + 1}".encode() in run_cli(*command(path), output, status=1).stderr.replace(b",", b"")
    write(path, FORMATS["jsonl.gz"](["changed", *TEXTS[1:]]))
    run_cli(*command(path), output)
    run_cli(*command(path), tmp_path / "unbroken")
    assert tree(output) == tree(tmp_path / "unbroken")


@pytest.mark.parametrize("options", [["--max-tokens", 5_000_000], ["--on-error", "skip"], ["--keep", "id"]])
def test_a_rerun_with_limits_skipped_lines_and_columns(command, tmp_path, options):
    lines = [jsonl([{"text": text, "id": id}]) for id, text in enumerate(TEXTS)]
    if "skip" in options:
        lines[::1000] = [b"broken\n\n"] * len(lines[::1000])
    job = command(write(tmp_path / "a.jsonl.zst", zstandard.compress(b"".join(lines))), *options)
    kill_after(3, job, tmp_path / "out")
    assert json.loads(run_cli(*job, tmp_path / "out").stdout)["units_reused"] >= 3
    run_cli(*job, tmp_path / "unbroken")
    assert tree(tmp_path / "out") == tree(tmp_path / "unbroken")


def test_an_append_and_tasks(command, tmp_path):
    first, second = (write(tmp_path / f"{step}.jsonl.gz", FORMATS["jsonl.gz"](TEXTS[::step])) for step in (2, -1))
    run_cli(*command(first, "--task", "0/2"), tmp_path / "out")
    run_cli(*command(first), tmp_path / "out")
    shutil.copytree(tmp_path / "out", tmp_path / "unbroken")
    kill_after(3, command(first, second, "--append"), tmp_path / "out")
    for name in ("out", "unbroken"):
        run_cli(*command(first, second, "--append"), tmp_path / name)
    assert tree(tmp_path / "out") == tree(tmp_path / "unbroken")
    assert len(tokpack.open(tmp_path / "out")) == len(TEXTS) * 3 // 2
