"""How tokenizing scales with cores, and how much of its work only one thread can do."""

import argparse
import json
import shutil
import statistics
import tempfile
from pathlib import Path

from measure import GPT2, SMOLLM3, TOKPACK, Run, in_turn, print_table, run_process


def compare(path: Path, tokenizer: str, scratch: Path) -> list[str]:
    (scratch / "tiny.jsonl").write_text('{"text": "a"}')

    def job(cores: str, source: Path) -> Run:
        shutil.rmtree(scratch / "out", ignore_errors=True)
        return run_process(
            ["taskset", "-c", cores, *TOKPACK, "tokenize", source, "-t", tokenizer, "-o", scratch / "out", "--json"]
        )

    cases = {
        (cores, source): lambda case=(cores, source): job(*case)
        for cores in ("0", "0,1")
        for source in (path, scratch / "tiny.jsonl")
    }
    runs = in_turn(cases, 7)
    seconds = {case: statistics.median(run.seconds for run in each) for case, each in runs.items()}
    one, two = (seconds[cores, path] - seconds[cores, scratch / "tiny.jsonl"] for cores in ("0", "0,1"))
    reports = [json.loads(run.output) for run in runs["0,1", path]]
    work_per_serial = statistics.median(report["work_seconds"] / report["serial_seconds"] for report in reports)
    start_up = seconds["0,1", scratch / "tiny.jsonl"]
    return [
        tokenizer,
        f"{start_up:.2f} s",
        f"{one:.2f} s",
        f"{two:.2f} s",
        f"{one / two:.2f}x",
        f"1/{work_per_serial:,.0f}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    path = parser.parse_args().file
    with tempfile.TemporaryDirectory() as scratch:
        header = ["Tokenizer", "Start-up", "One core, after it", "Two cores", "Ratio", "Serial share of the work"]
        print_table(header, (compare(path, tokenizer, Path(scratch)) for tokenizer in (GPT2, SMOLLM3)))
