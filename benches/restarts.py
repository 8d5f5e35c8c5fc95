"""What a rerun does again, after a job on one compressed file or one row group is killed at 80% of its tokens."""

import argparse
import contextlib
import filecmp
import gzip
import itertools
import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.parquet
import zstandard
from measure import GPT2, TOKPACK, check, print_table, run_process

KILLED_AT = 0.8
DRAFTS_TOO = "tokens/*.bin", "unfinished/*/.draft-*"


def copies(source: Path, scratch: Path) -> Iterator[Path]:
    (path := scratch / "data.jsonl.gz").write_bytes(gzip.compress(source.read_bytes(), 1))
    yield path
    (path := scratch / "data.jsonl.zst").write_bytes(zstandard.compress(source.read_bytes()))
    yield path
    table = pyarrow.table({"text": [json.loads(line)["text"] for line in source.read_bytes().splitlines()]})
    pyarrow.parquet.write_table(table, path := scratch / "data.parquet", row_group_size=len(table))
    check(pyarrow.parquet.read_metadata(path).num_row_groups == 1, "the row groups")
    yield path


def token_bytes(output: Path, *patterns: str) -> int:
    total = 0
    for path in itertools.chain.from_iterable(map(output.glob, patterns)):
        # A draft may be renamed meanwhile.
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def are_equal(one: Path, other: Path) -> bool:
    names = [{path.relative_to(root) for path in root.rglob("*") if path.is_file()} for root in (one, other)]
    return names[0] == names[1] and all(filecmp.cmp(one / name, other / name, shallow=False) for name in names[0])


def row(path: Path, unit_bytes: int, scratch: Path) -> list[str]:
    unbroken, output = scratch / "unbroken", scratch / "killed"
    command = [*TOKPACK, "tokenize", path, "-t", GPT2, "--unit-bytes", str(unit_bytes), "--json", "-o"]
    whole = run_process([*command, unbroken])
    total = token_bytes(unbroken, "tokens/*.bin")
    with subprocess.Popen([*command, output], stdout=subprocess.DEVNULL) as job:
        while token_bytes(output, *DRAFTS_TOO) < KILLED_AT * total and job.poll() is None:
            time.sleep(0.001)
        job.kill()
    done = token_bytes(output, *DRAFTS_TOO) / total
    rerun = run_process([*command, output])
    check(are_equal(output, unbroken), f"the bytes after a rerun on {path.name}")
    units = json.loads((output / "manifest.json").read_text())["units"]
    kept = sum(unit["counts"]["tokens"] for unit in units[: json.loads(rerun.output)["units_reused"]])
    kept /= sum(unit["counts"]["tokens"] for unit in units)
    for folder in (unbroken, output):
        shutil.rmtree(folder)
    shares = done, done - kept, 1 - kept, rerun.seconds / whole.seconds
    return [f"`{path.suffix}`", f"{unit_bytes / 1e6:.0f} MB", *(f"{share:.0%}" for share in shares)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSONL of about 400 MB")
    corpus = parser.parse_args().file
    header = ["File", "`unit_bytes`", "Killed at", "Tokenized twice", "Tokenized by the rerun", "Its time"]
    with tempfile.TemporaryDirectory() as name:
        sizes = 256_000_000, 16_000_000
        print_table(header, (row(path, size, Path(name)) for path in copies(corpus, Path(name)) for size in sizes))
