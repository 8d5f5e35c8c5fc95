"""JSONL to `.bin` and `.idx`: the whole tokpack process beside three peer pipelines, and beside copying the file."""

import argparse
import functools
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tokpack
from forms import FORMS
from measure import (
    BENCHES,
    GPT2,
    SMOLLM3,
    TOKPACK,
    CommandFailed,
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
from peer_pipeline import ENGINES

# A peer that takes this many times as long as the fastest peer is timed only once.
CONTENDER_RATIO = 1.4


def compare(path: Path, tokenizer: str, scratch: Path, rounds: int) -> dict[str, list[Run] | str]:
    """Returns each pipeline's runs or, for a peer that is left out, the reason."""
    # The peers make tokens of the control strings in a text.
    store = tokpack.tokenize(path, scratch / "expected", tokenizer=tokenizer, overwrite=True, special_tokens="match")
    out = scratch / "out"

    def fresh(*command: object) -> Run:
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        return run_process(command)

    dtype = "uint16" if store.vocab_size < 65_500 else "int32"
    settings = [path, store.tokenizer_path / "tokenizer.json", store.eos_id, dtype, out / "peer"]
    peers = {name: [sys.executable, BENCHES / "peer_pipeline.py", name, *settings] for name in ENGINES}
    first_runs, left_out = {}, {}
    for name, command in peers.items():
        try:
            run = fresh(*command)
        except CommandFailed:
            left_out[name] = "fails"
            continue
        if tokpack.open(out / "peer").fingerprint == store.fingerprint:
            first_runs[name] = run
        else:
            left_out[name] = "other ids"
    check("tokenizers" in first_runs, f"tokenizers with {tokenizer} on {path}: {left_out}")

    fastest = min(run.seconds for run in first_runs.values())
    commands = {name: peers[name] for name, run in first_runs.items() if run.seconds < CONTENDER_RATIO * fastest}
    commands["tokpack"] = [*TOKPACK, "tokenize", path, "--tokenizer", tokenizer, "--output", out]
    commands["copy"] = ["dd", f"if={path}", f"of={out}/copy", "bs=1M", "conv=fsync"]
    runs = {name: [first_runs.get(name) or fresh(*command)] for name, command in commands.items()}
    later = in_turn({name: functools.partial(fresh, *command) for name, command in commands.items()}, rounds - 1)
    return (
        {name: [run] for name, run in first_runs.items()} | {name: runs[name] + later[name] for name in runs} | left_out
    )


def described(runs: list[Run] | str) -> str:
    if isinstance(runs, str):
        return runs
    run = median_run(runs)
    return f"{run.seconds:.2f} s, {run.megabytes:.0f} MB"


def draw_chart(rates: dict[str, dict[str, float]], path: Path) -> None:
    """`rates` has each pipeline's megabytes a second, for each case."""
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
    names = list(next(iter(rates.values())))
    axes.set_prop_cycle(color=["#d1495b", "#30638e", "#6c9bb8", "#b3c9d8", "#8d99ae"])
    for place, name in enumerate(names):
        positions = [case + (place - (len(names) - 1) / 2) * 0.17 for case in range(len(rates))]
        axes.bar_label(
            axes.bar(positions, [each[name] for each in rates.values()], 0.16, label=name), fmt="%.0f", fontsize=7
        )
    axes.set_xticks(range(len(rates)), list(rates), parse_math=False)
    axes.set_ylabel("MB of input a second, whole process")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="JSONL with a `text` field, and no repeated text")
    parser.add_argument(
        "--tokenizer", action="append", help="one that adds no tokens itself (default: gpt2 and SmolLM3)"
    )
    parser.add_argument("--as", dest="form", choices=FORMS, help="first cut into short records, or convert")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="also draw the rates into this .svg or .png")
    arguments = parser.parse_args()
    ratios, rates, pipelines = [], {}, ("tokpack", *ENGINES)

    def rows(scratch: Path) -> Iterator[list[str]]:
        for path in arguments.files:
            if arguments.form:
                path = FORMS[arguments.form](path, scratch)
            megabytes = path.stat().st_size / 1e6
            for tokenizer in arguments.tokenizer or (GPT2, SMOLLM3):
                runs = compare(path.absolute(), tokenizer, scratch, arguments.rounds)
                seconds = {name: median_run(each).seconds for name, each in runs.items() if not isinstance(each, str)}
                contenders = [name for name in ENGINES if name in seconds and len(runs[name]) == arguments.rounds]
                fastest = min(contenders, key=seconds.__getitem__)
                ratios.append(Ratio.of(seconds_in(runs[fastest]), seconds_in(runs["tokpack"])))
                case = [f"{path.name}, {megabytes:.0f} MB", os.path.basename(tokenizer)]
                rates[f"{path.stem}\n{case[1]}"] = {name: megabytes / seconds.get(name, math.inf) for name in pipelines}
                over_copy = f"{seconds['tokpack'] / seconds['copy']:.1f}x of {seconds['copy']:.2f} s"
                yield [*case, *(described(runs[name]) for name in pipelines), ratios[-1], over_copy]

    with tempfile.TemporaryDirectory() as scratch:
        print_table(["Input", "Tokenizer", *pipelines, "Over the fastest", "Beside a copy"], rows(Path(scratch)))
    print_summary(ratios)
    if arguments.chart:
        draw_chart(rates, arguments.chart)


if __name__ == "__main__":
    main()
