"""NVIDIA ModelOpt's `megatron_preprocess_data`, with the same options, names and bytes."""

import argparse
import itertools
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from .. import _native
from .._tokenize.inputs import JobInput
from .._tokenize.tables import reading_dataset, split_tables
from .._util.arguments import optional_integer, require
from .._util.keywords import checked_kwargs
from .._util.notices import warn
from ..cli.failures import add_traceback, run_command
from ..errors import ArgumentError
from ..options import ReasoningContent, StrPath
from ._pairs import load_tokenizer, write_pairs

__all__ = ["megatron_preprocess_data"]

SHUFFLE_SEED = 42


@checked_kwargs()
def megatron_preprocess_data(
    *,
    input_dir: StrPath | None = None,
    jsonl_paths: StrPath | Sequence[StrPath] | None = None,
    hf_dataset: str | None = None,
    hf_name: str | None = None,
    hf_split: str | None = None,
    hf_max_samples_per_split: int | None = None,
    hf_streaming: bool = False,
    max_tokens: int | None = None,
    output_dir: StrPath,
    tokenizer_name_or_path: str,
    json_keys: str | Sequence[str] = ("text",),
    append_eod: bool = False,
    max_sequence_length: int | None = None,
    workers: int = 1,
    log_interval: int = 100_000,
    reasoning_content: ReasoningContent = "strip",
    strip_newlines: bool = False,
) -> list[str]:
    """Writes a `.bin` and an `.idx` for each input and key, and returns their prefixes.

    It runs on all cores whatever `workers` is, and shows progress by time rather than every `log_interval` records.
    It raises what `tokpack.tokenize` does.
    """
    if sum(source is not None for source in (input_dir, jsonl_paths, hf_dataset)) != 1:
        raise ArgumentError("pass exactly one of input_dir, jsonl_paths and hf_dataset")
    if hf_streaming and hf_max_samples_per_split is None and max_tokens is None:
        warn("hf_streaming without a cap downloads the whole data set on every run, and caches none of it")
    keys = [json_keys] if isinstance(json_keys, str) else list(json_keys)
    if not keys:
        raise ArgumentError("json_keys is empty")
    if hf_dataset is None:
        inputs = _files(input_dir, jsonl_paths)
    else:
        inputs = _splits(hf_dataset, hf_name, hf_split, hf_streaming, hf_max_samples_per_split, max_tokens is not None)
    auto, tokenizer = load_tokenizer(tokenizer_name_or_path, append_eod)
    sequences = {
        "keys": keys,
        "eod": auto.eos_token_id if append_eod else None,
        "add_special_tokens": True,
        "max_sequence_length": optional_integer("max_sequence_length", max_sequence_length, minimum=1),
        "lists_are_chats": True,
    }
    options = {
        "tokenizer": tokenizer,
        "on_error": "skip",
        "reasoning_content": reasoning_content,
        "strip_newlines": strip_newlines,
    }
    tokens = 0
    prefixes = []
    for stem, cap, source in inputs:
        left = None if max_tokens is None else max_tokens - tokens
        suffix = cap if left is None else f"{cap}_tokens{left}"
        own = [f"{Path(output_dir, stem)}_{key}{suffix}" for key in keys]
        tokens += write_pairs(
            source,
            own,
            _native.dtype_for_vocabulary(auto.vocab_size),
            sequences,
            max_tokens=left,
            progress=True,
            **options,
        )
        prefixes += own
        if max_tokens is not None and tokens >= max_tokens:
            break
    print(f"{tokens:,} tokens in all. The prefixes for Megatron's --data-path:", *prefixes, sep="\n\t")
    return prefixes


def _files(folder: StrPath | None, paths: Any) -> Iterator[tuple[str, str, Any]]:
    if folder is not None:
        paths = sorted(itertools.chain(Path(folder).glob("*.jsonl"), Path(folder).glob("*.jsonl.gz")))
        if not paths:
            raise ArgumentError(f"{folder} holds no .jsonl or .jsonl.gz files")
    files = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    stems = [Path(file.removesuffix(".gz")).stem for file in files]
    if shared := [stem for stem, count in Counter(stems).items() if count > 1]:
        raise ArgumentError(f"several inputs have the stem {shared[0]!r}, and would overwrite each other. Rename them")
    return ((stem, "", [file]) for stem, file in zip(stems, files, strict=True))


def _splits(
    name: str, config: str | None, split: str | None, streaming: bool, max_samples: int | None, is_capped: bool
) -> Iterator[tuple[str, str, Any]]:
    datasets = require("datasets", "hf")
    with reading_dataset(name):
        for each in [config] if config else datasets.get_dataset_config_names(name):
            for part in [split] if split else datasets.get_dataset_split_names(name, each):
                rows = datasets.load_dataset(name, each, split=part, streaming=streaming)
                if is_capped or max_samples is not None:
                    rows = rows.shuffle(seed=SHUFFLE_SEED)
                if max_samples is not None:
                    rows = rows.take(max_samples if streaming else min(max_samples, len(rows)))
                stem = f"{name.replace('/', '--')}_{each}_{part}"
                yield (
                    stem,
                    "" if max_samples is None else f"_max{max_samples}",
                    JobInput("fed", [stem], split_tables(rows)),
                )


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the script, and returns its exit status."""
    parser = argparse.ArgumentParser(
        "python -m tokpack.compat.modelopt", description=__doc__, argument_default=argparse.SUPPRESS
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--input_dir")
    source.add_argument("--jsonl_paths", nargs="+")
    source.add_argument("--hf_dataset")
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--tokenizer", dest="tokenizer_name_or_path", required=True)
    parser.add_argument("--json_keys", nargs="+")
    parser.add_argument("--reasoning_content", choices=sorted(get_args(ReasoningContent)))
    for flag in ("--hf_name", "--hf_split"):
        parser.add_argument(flag)
    for flag in ("--hf_max_samples_per_split", "--max_sequence_length", "--max_tokens", "--workers", "--log_interval"):
        parser.add_argument(flag, type=int)
    for flag in ("--hf_streaming", "--append_eod", "--strip_newlines"):
        parser.add_argument(flag, action="store_true")
    add_traceback(parser)
    options = vars(parser.parse_args(argv))
    show_traceback = options.pop("traceback")
    return run_command(lambda: megatron_preprocess_data(**options), show_traceback)


if __name__ == "__main__":
    sys.exit(main())
