"""The ModelOpt drop-in beside ModelOpt on all cores. Imports are counted on neither side."""

import argparse
import contextlib
import io
import json
import os
import shutil
import tempfile
from pathlib import Path

from measure import GPT2, check, median_seconds, print_table, seconds_of


def compare(path: Path, rounds: int, **options: object) -> list[str]:
    from modelopt.torch.utils.plugins.megatron_preprocess_data import megatron_preprocess_data as original
    from tokpack.compat.modelopt import megatron_preprocess_data as ours
    from transformers import AutoTokenizer

    def seconds(function: object, source: Path) -> float:
        shutil.rmtree(out := path.parent / function.__module__, ignore_errors=True)
        with contextlib.redirect_stdout(io.StringIO()):
            return seconds_of(lambda: function(jsonl_paths=source, output_dir=out, workers=os.cpu_count(), **options))

    # A first, tiny run makes the imports, those of ModelOpt's fork server included.
    (tiny := path.with_name("tiny.jsonl")).write_bytes(path.read_bytes().partition(b"\n")[0])
    times = [[seconds(function, source) for function in (ours, original)] for source in [tiny] + [path] * rounds]
    mine, theirs = (sorted(each)[rounds // 2] for each in zip(*times[1:], strict=True))
    written = [
        {file.name: file.read_bytes() for file in (path.parent / each.__module__).iterdir()}
        for each in (ours, original)
    ]
    check(written[0] == written[1], "the bytes")
    loading = median_seconds({"load": lambda: AutoTokenizer.from_pretrained(options["tokenizer_name_or_path"])}, 5)
    return [
        f"{path.stem}, {path.stat().st_size / 1e6:.0f} MB",
        f"{mine:.2f} s",
        f"{theirs:.1f} s",
        f"{theirs / mine:.1f}x",
        f"{loading['load']:.2f} s",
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
            compare(prose, arguments.rounds, tokenizer_name_or_path=GPT2, append_eod=True),
            compare(
                chats,
                arguments.rounds,
                tokenizer_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct",
                json_keys="messages",
            ),
        ]
    print_table(["Input", "tokpack", "ModelOpt", "Ratio", "`AutoTokenizer` alone, which both call"], rows)
