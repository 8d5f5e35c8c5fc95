"""Ray and S3 on loopback beside a local run, and a store of 100,000 shards."""

import argparse
import functools
import itertools
import json
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tokpack
from measure import (
    BENCHES,
    GPT2,
    TOKPACK,
    Run,
    check,
    in_turn,
    median_seconds,
    print_table,
    run_process,
)

sys.path.insert(0, str(BENCHES.parent / "tests/interop"))
from servers import ray_cluster, s3_variables, seaweedfs


def on_ray(files: list[Path], scratch: Path) -> Iterator[list[str]]:
    def job(executor: str) -> str:
        shutil.rmtree(scratch / executor, ignore_errors=True)
        return tokpack.tokenize(files, scratch / executor, tokenizer=GPT2, executor=executor).fingerprint

    with ray_cluster(scratch, [os.cpu_count()]):
        check(job("ray") == job("threads"), "Ray's tokens")
        seconds = median_seconds({executor: functools.partial(job, executor) for executor in ("ray", "threads")}, 5)
    yield [
        "Ray, once started",
        f"{seconds['ray']:.2f} s",
        f"{seconds['threads'] / seconds['ray']:.0%} of the local throughput",
    ]


def on_s3(files: list[Path], scratch: Path) -> Iterator[list[str]]:
    """The server gets half of the cores and tokpack the rest, so that neither empties the other's caches."""
    numbers, cores = itertools.count(), sorted(os.sched_getaffinity(0))
    ours = ["taskset", "--cpu-list", ",".join(map(str, cores[: len(cores) // 2]))]

    def job(inputs: list[object], output: object) -> Run:
        command = [*TOKPACK, "tokenize", *inputs, "-t", GPT2, "-o", f"{output}/out-{next(numbers)}", "--json"]
        return run_process([*ours, *command])

    (scratch / "s3").mkdir()
    os.sched_setaffinity(0, cores[len(cores) // 2 :])
    with seaweedfs(scratch / "s3") as (port, client):
        os.sched_setaffinity(0, cores)
        os.environ.update(s3_variables(port))
        for file in files:
            client.upload_file(str(file), "data", file.name)
        urls = [f"s3://data/{file.name}" for file in files]
        runs = in_turn({"local": lambda: job(files, scratch), "s3": lambda: job(urls, "s3://data")}, 5)
    fingerprints = {json.loads(run.output)["fingerprint"] for each in runs.values() for run in each}
    check(len(fingerprints) == 1, "the tokens from S3")
    for name, measure in (("CPU time", "cpu_seconds"), ("wall time", "seconds")):
        local, remote = (statistics.median(getattr(run, measure) for run in each) for each in runs.values())
        yield [f"S3 to S3, {name}", f"{remote:.2f} s", f"{remote / local:.2f}x a local run's"]


def many_shards(_: list[Path], scratch: Path) -> Iterator[list[str]]:
    (path := scratch / "lines.jsonl").write_text("".join(f'{{"text": "{number:06}"}}\n' for number in range(100_000)))
    written = run_process([*TOKPACK, "tokenize", path, "-t", GPT2, "-o", scratch / "shards", "--unit-bytes", 19, "-q"])
    opened = run_process(
        [
            sys.executable,
            "-c",
            "import sys, tokpack; print(len(tokpack.open(sys.argv[1]).prefixes))",
            scratch / "shards",
        ]
    )
    check(opened.output == "100000", "the shards")
    manifest = (scratch / "shards/manifest.json").stat().st_size
    yield ["Writing 100,000 shards", f"{written.seconds:.0f} s", f"a manifest of {manifest / 1e6:.0f} MB"]
    yield ["Opening them in a new process", f"{opened.seconds:.2f} s", f"{opened.megabytes:.0f} MB"]


PARTS = {"ray": on_ray, "s3": on_s3, "shards": many_shards}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for name in arguments.only for row in PARTS[name](arguments.files, Path(folder))]
    print_table(["Job", "Time", "Beside"], rows)
