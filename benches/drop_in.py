"""The ModelOpt drop-in and `tokpack.tokenize` beside ModelOpt on all cores. Imports are counted on neither side."""

import argparse
import contextlib
import functools
import io
import json
import os
import shutil
import statistics
import tempfile
from pathlib import Path

import tokpack
from measure import GPT2, check, in_turn, print_table, seconds_of


def compare(path: Path, rounds: int, tokenizer: str, **options: object) -> list[str]:
    from modelopt.torch.utils.plugins.megatron_preprocess_data import megatron_preprocess_data as original
    from tokpack.compat.modelopt import megatron_preprocess_data as drop_in
    from transformers import AutoTokenizer

    options |= {"tokenizer_name_or_path": tokenizer, "workers": os.cpu_count()}
    jobs = {
        "theirs": lambda source, out: original(jsonl_paths=source, output_dir=out, **options),
        "drop-in": lambda source, out: drop_in(jsonl_paths=source, output_dir=out, **options),
        "loading": lambda *_: AutoTokenizer.from_pretrained(tokenizer),
    }
    # AutoTokenizer changes SmolLM2's ids, so only on text would the answers be the same.
    if tokenizer == GPT2:
        jobs["own"] = lambda source, out: tokpack.tokenize(source, out, tokenizer=tokenizer)

    def seconds(name: str, source: Path) -> float:
        shutil.rmtree(out := path.parent / name, ignore_errors=True)
        with contextlib.redirect_stdout(io.StringIO()):
            return seconds_of(lambda: jobs[name](source, out))

    # A first, tiny run makes the imports, those of ModelOpt's fork server included.
    (tiny := path.with_name("tiny.jsonl")).write_bytes(path.read_bytes().partition(b"\n")[0])
    for name in jobs:
        seconds(name, tiny)
    times = in_turn({name: functools.partial(seconds, name, path) for name in jobs}, rounds)
    theirs, ours, loading, *own = map(statistics.median, times.values())
    written = [
        {file.name: file.read_bytes() for file in (path.parent / name).iterdir()} for name in ("theirs", "drop-in")
    ]
    check(written[0] == written[1], "the bytes")
    if own:
        pair, store = tokpack.open(path.parent / f"theirs/{path.stem}_text"), tokpack.open(path.parent / "own")
        check(pair.fingerprint == store.fingerprint, "the ids of tokpack.tokenize")
    return [
        f"{path.stem}, {path.stat().st_size / 1e6:.0f} MB",
        f"{theirs:.1f} s",
        f"{ours:.2f} s, {theirs / ours:.1f}x",
        f"{loading:.2f} s",
        f"{own[0]:.2f} s, {theirs / own[0]:.1f}x" if own else "",
    ]


if __name__ == "__main__":
    from chat import write_chats

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSONL of prose")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with arguments.file.open() as lines, tempfile.TemporaryDirectory() as scratch:
        chats = write_chats(
            "".join(json.loads(line)["text"] for line in lines)[:50_000_000], Path(scratch, "chat.jsonl"), 3
        )
        prose = Path(shutil.copy(arguments.file, scratch))
        rows = [
            compare(prose, arguments.rounds, GPT2, append_eod=True),
            compare(chats, arguments.rounds, "HuggingFaceTB/SmolLM2-135M-Instruct", json_keys="messages"),
        ]
    print_table(["Input", "ModelOpt", "The drop-in", "`AutoTokenizer` alone", "`tokpack.tokenize`"], rows)
