"""Time and memory on extreme inputs, how fast refusals come and signals work, and the memory of each kind of work."""

import argparse
import base64
import gzip
import itertools
import random
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import orjson
import tokpack
import zstandard
from measure import BENCHES, GPT2, SMOLLM3, TOKPACK, check, print_table, python_of, run_process
from tokenizers import Tokenizer

FEW_FILES = ["prlimit", "--nofile=256"]
TWO_GIGABYTES = ["prlimit", "--as=2000000000"]


def line(text: str) -> bytes:
    return orjson.dumps({"text": text}) + b"\n"


def command(source: Path, out: Path, tokenizer: str = GPT2) -> list[object]:
    shutil.rmtree(out, ignore_errors=True)
    return [*TOKPACK, "tokenize", source, "--tokenizer", tokenizer, "--output", out]


def sizes(prose: str, scratch: Path) -> Iterator[list[str]]:
    def row(name: str, source: Path, documents: int) -> list[str]:
        run = run_process([*FEW_FILES, *command(source, scratch / "out")])
        check(len(tokpack.open(scratch / "out")) == documents, name)
        return [name, f"{run.seconds:.2f} s", f"{run.megabytes:.0f} MB"]

    path = scratch / "data.jsonl"
    for count in (1_000_000, 10_000_000):
        with path.open("wb") as out:
            out.writelines(line(prose[at * 5 : at * 5 + 45]) for at in range(count))
        yield row(f"{count:,} records of 45 characters", path, count)
    for count in (1_000, 10_000):
        (folder := scratch / str(count)).mkdir()
        for at in range(count):
            (folder / f"{at}.jsonl").write_bytes(line(prose[at * 2000 : (at + 1) * 2000]))
        yield row(f"{count:,} files of 2 KB", folder, count)
    for name, text in {
        "spaces": " " * 5_000_000,
        "`^`": "^" * 1_000_000,
        "characters of prose": prose[:50_000_000],
    }.items():
        for part in (text[: len(text) // 5], text):
            path.write_bytes(line(part))
            yield row(f"One record of {len(part):,} {name}", path, 1)
        store = tokpack.open(scratch / "out")
        theirs = Tokenizer.from_file(str(store.tokenizer_path / "tokenizer.json")).compile().encode(text)
        check(np.array_equal(store[0][:-1], np.from_dlpack(theirs.ids_dlpack)), name)
    path.write_bytes(line((prose * 2)[:100_000_000]))
    yield row("One record of 100,000,000 characters of prose", path, 1)


def one_record(prose: str, scratch: Path) -> Iterator[list[str]]:
    size, path = 20_000_000, scratch / "data.jsonl"
    noise = base64.b64encode(random.Random(0).randbytes(size * 3 // 4)).decode()
    for name, text in {"Prose": prose[:size], "Spaces": " " * size, "Base64": noise}.items():
        path.write_bytes(line(text))
        runs = [run_process(command(path, scratch / "out", tokenizer)) for tokenizer in (GPT2, SMOLLM3)]
        yield [name, *(f"{run.megabytes * 1e6 / size:.0f}x" for run in runs)]


def refusals(scratch: Path) -> Iterator[list[str]]:
    start, filler = b'{"text": "', b"a" * 10_000_000
    inputs = {
        "10 GB line in gzip": ("bomb.jsonl.gz", [gzip.compress(start), *[gzip.compress(filler)] * 1000]),
        "10 GB line in zstd": ("bomb.jsonl.zst", [zstandard.compress(start), *[zstandard.compress(filler)] * 1000]),
        "10 GB element of an array in zstd": (
            "bomb.json.zst",
            [zstandard.compress(b"[" + start), *[zstandard.compress(filler)] * 1000],
        ),
        "10 GB text file in zstd": ("bomb.txt.zst", [zstandard.compress(filler)] * 1000),
        "1 GB line": ("long.jsonl", [start, *[filler] * 100]),
        "Nesting 10 million deep": ("deep.jsonl", [b'{"text": "a", "b": ', b"[" * 10_000_000]),
    }
    for name, (file, parts) in inputs.items():
        with (scratch / file).open("wb") as out:
            out.writelines(parts)
        run = run_process([*TWO_GIGABYTES, *command(scratch / file, scratch / "out")], status=1)
        check("Raise max_" in run.output, f"{name}: {run.output}")
        yield [name, f"{run.seconds:.2f} s", f"{run.megabytes:.0f} MB"]


def stops(path: Path, scratch: Path) -> Iterator[list[str]]:
    for stop, is_python in itertools.product((signal.SIGINT, signal.SIGTERM), (False, True)):
        job = command(path, scratch / "out")
        job[5:5] = [path] * 30
        call = f"import tokpack; tokpack.tokenize([{str(path)!r}] * 30, {str(scratch / 'out')!r}, tokenizer={GPT2!r})"
        handled = ["env", "--default-signal=INT", *([TOKPACK[0], "-c", call] if is_python else job)]
        with subprocess.Popen(handled, stderr=subprocess.DEVNULL) as process:
            time.sleep(1.5)
            start = time.perf_counter()
            process.send_signal(stop)
            check(process.wait() in (-stop, 128 + stop), f"the status after {stop.name}")
        yield [stop.name, "Python" if is_python else "command", f"{time.perf_counter() - start:.2f} s"]


def other_stops(scratch: Path) -> Iterator[list[str]]:
    """Each command is stopped in a Megatron pair of 200 GB, which takes no room on the disk."""
    lengths = np.full(10_000_000, 10_000)
    tokpack._native.write_index(scratch / "pair.idx", "uint16", lengths, None)
    with (scratch / "pair.bin").open("wb") as file:
        file.truncate(2 * lengths.sum())
    for name, flags in {
        "verify": [],
        "report": ["-o", "a.html"],
        "filter": ["--duplicates", "-o", "filtered"],
        "pack": ["--seq-len", "512", "-o", "a.plan"],
        "export": ["--format", "megatron", "--output-dtype", "uint16", "-o", "exported"],
    }.items():
        handled = ["env", "--default-signal=INT", *TOKPACK, name, "pair", *flags]
        with subprocess.Popen(handled, stderr=subprocess.DEVNULL, cwd=scratch) as process:
            time.sleep(2)
            start = time.perf_counter()
            process.send_signal(signal.SIGINT)
            check(process.wait() == 128 + signal.SIGINT, f"the status of {name}")
        yield ["SIGINT", f"`tokpack {name}`", f"{time.perf_counter() - start:.2f} s"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSONL with over 50 MB of prose")
    source = parser.parse_args().file
    with source.open("rb") as lines, tempfile.TemporaryDirectory() as folder:
        all_prose = "".join(orjson.loads(each)["text"] for each in lines)
        print_table(["Input, with 256 open files at most", "Time", "Memory"], sizes(all_prose, Path(folder)))
        header = ["One record of 20 MB: memory over its size", "gpt2", "SmolLM3"]
        print_table(header, one_record(all_prose, Path(folder)))
        print_table(["Refused, under a cap of 2 GB", "Time", "Memory"], refusals(Path(folder)))
        rows = itertools.chain(stops(source, Path(folder)), other_stops(Path(folder)))
        print_table(["Signal", "Caller", "Until the process has ended"], rows)
    subprocess.run([python_of("trainers"), BENCHES / "memory.py", source], check=True)
    subprocess.run([python_of("trainers"), BENCHES / "growth.py"], check=True)
