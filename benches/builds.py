"""The tokenizing job of this build beside that of another, such as an earlier release."""

import argparse
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tokpack
from measure import (
    GPT2,
    SMOLLM3,
    Ratio,
    Run,
    check,
    in_turn,
    median_run,
    print_summary,
    print_table,
    run_process,
    seconds_in,
)


def job(python: str, path: Path, tokenizer: str, out: Path) -> Run:
    shutil.rmtree(out, ignore_errors=True)
    return run_process([python, "-m", "tokpack", "tokenize", path, "--tokenizer", tokenizer, "--output", out])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has the other build installed")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--tokenizer", action="append", help="default: gpt2 and SmolLM3")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    pythons, ratios = {"this": sys.executable, "other": arguments.python}, []

    def rows(scratch: Path) -> Iterator[list[str]]:
        for path in arguments.files:
            for tokenizer in arguments.tokenizer or (GPT2, SMOLLM3):
                jobs = {
                    name: functools.partial(job, pythons[name], path, tokenizer, scratch / name) for name in pythons
                }
                this, other = in_turn(jobs, arguments.rounds).values()
                fingerprints = {tokpack.open(scratch / name).fingerprint for name in pythons}
                check(len(fingerprints) == 1, f"{tokenizer} on {path}")
                ratios.append(Ratio.of(seconds_in(other), seconds_in(this)))
                times = (f"{run.seconds:.2f} s, {run.megabytes:.0f} MB" for run in map(median_run, (this, other)))
                yield [path.name, os.path.basename(tokenizer), *times, ratios[-1]]

    with tempfile.TemporaryDirectory() as scratch:
        print_table(["Input", "Tokenizer", "This build", "The other", "Speed-up"], rows(Path(scratch)))
    print_summary(ratios)


if __name__ == "__main__":
    main()
