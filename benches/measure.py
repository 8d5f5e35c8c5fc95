"""Timing and tables, shared by the benchmarks."""

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

BENCHES = Path(__file__).resolve().parent
GPT2, SMOLLM3 = "openai-community/gpt2", "HuggingFaceTB/SmolLM3-3B"
TOKPACK = [sys.executable, "-m", "tokpack"]

# A child's peak memory starts from its parent's, so a fresh, small process does the measuring.
LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, usage.ru_utime + usage.ru_stime)
sys.exit(os.waitstatus_to_exitcode(status))
"""

# Prints a process's private memory, and at the end of its input the most that it has seen, looking every millisecond.
WATCHER = """
import select, sys
def look():
    with open(f"/proc/{sys.argv[1]}/status") as status:
        return 1024 * int(status.read().partition("RssAnon:")[2].split()[0])
peak = look()
print(peak, flush=True)
while not select.select([sys.stdin], [], [], 0.001)[0]:
    peak = max(peak, look())
print(max(peak, look()))
"""

T = TypeVar("T")


class Run(NamedTuple):
    seconds: float
    megabytes: float
    cpu_seconds: float
    output: str


def python_of(environment: str) -> str:
    return str(BENCHES.parent / ".envs" / environment / "bin/python")


class CommandFailed(Exception):
    pass


def run_process(command: Sequence[object], status: int = 0) -> Run:
    """The whole process's time and peak resident memory."""
    os.sync()
    done = subprocess.run([sys.executable, "-S", "-c", LAUNCHER, *map(str, command)], capture_output=True, text=True)
    if done.returncode != status:
        raise CommandFailed(f"{command} ended with {done.returncode}:\n{done.stderr}")
    output, _, figures = done.stdout.rstrip().rpartition("\n")
    seconds, megabytes, cpu_seconds = map(float, figures.split())
    return Run(seconds, megabytes, cpu_seconds, done.stderr if status else output)


def in_turn(contenders: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Runs each once in every round, so that a drift in the machine's speed falls on all alike."""
    results: dict[str, list[T]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            results[name].append(contender())
    return results


def seconds_of(work: Callable[[], object]) -> float:
    # Whatever the contender before has left unwritten would count against this one.
    os.sync()
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    del result
    return seconds


def median_seconds(contenders: Mapping[str, Callable[[], object]], rounds: int = 3) -> dict[str, float]:
    timed = {name: lambda work=work: seconds_of(work) for name, work in contenders.items()}
    return {name: statistics.median(times) for name, times in in_turn(timed, rounds).items()}


def peak_growth(work: Callable[[], object]) -> int:
    """Returns the most by which private memory grows during `work`. Mapped files are not private."""
    # Memory that was freed earlier would be used again unseen.
    ctypes.CDLL(None).malloc_trim(0)
    command = [sys.executable, "-S", "-c", WATCHER, str(os.getpid())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as watcher:
        before = int(watcher.stdout.readline())
        result = work()
        peak = int(watcher.communicate()[0])
    del result
    return peak - before


def median_run(runs: Sequence[Run]) -> Run:
    """The run of median time, with the highest memory of all."""
    return sorted(runs)[len(runs) // 2]._replace(megabytes=max(run.megabytes for run in runs))


class Ratio(NamedTuple):
    """How many times as long one contender takes as another: the ratio of medians, and the ratio in each round."""

    median: float
    rounds: list[float]

    @classmethod
    def of(cls, slower: Sequence[float], faster: Sequence[float]) -> "Ratio":
        rounds = [slow / fast for slow, fast in zip(slower, faster, strict=True)]
        return cls(statistics.median(slower) / statistics.median(faster), rounds)

    @classmethod
    def geometric_mean(cls, ratios: Sequence["Ratio"]) -> "Ratio":
        by_round = zip(*(ratio.rounds for ratio in ratios), strict=True)
        median = statistics.geometric_mean(ratio.median for ratio in ratios)
        return cls(median, [statistics.geometric_mean(each) for each in by_round])

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({min(self.rounds):.2f} to {max(self.rounds):.2f})"


def seconds_in(runs: Iterable[Run]) -> list[float]:
    return [run.seconds for run in runs]


def print_summary(ratios: Sequence[Ratio]) -> None:
    print(f"\nGeometric mean: {Ratio.geometric_mean(ratios)}. Worst case: {min(ratios)}")


def run_parts(parts: Mapping[str, Callable[[list[Path], Path], None]], description: str, files: str) -> None:
    """Runs the parts of a benchmark that the command line names, each on its files and with a new scratch folder."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("files", nargs="+", type=Path, help=files)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    for part in arguments.only:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](arguments.files, Path(scratch))


def check(condition: Any, what: str) -> None:
    if not condition:
        raise AssertionError(f"wrong answer: {what}")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
