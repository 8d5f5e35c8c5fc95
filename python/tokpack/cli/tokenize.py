"""Tokenize text or chat data into a store

examples:
  tokpack tokenize data/ --tokenizer openai-community/gpt2 --output out/web
  zcat dump.jsonl.gz | tokpack tokenize - --field content --tokenizer ./my-model --output out/dump
  tokpack tokenize data/ --tokenizer openai-community/gpt2 --output out/web --append

The same command again finishes an interrupted job, and reuses a finished one.
"""

import time
from argparse import SUPPRESS, ArgumentParser, Namespace

from .. import _native
from .._tokenize.running import run_job
from .._tokenize.tables import HubDataset
from .._util.storage import locate
from ..errors import ArgumentError
from ..options import ChatOptions, FileOptions, JobOptions, KeepOptions, ReadOptions, TokenizeOptions
from .flags import add_options, count, given_options, share
from .output import account_rows, report, skipped_rows

HUB_ARGUMENTS = ("config", "split", "streaming", "max_records", "seed", "revision", "data_files")
MAX_SKIPPED_SHOWN = 10


def add(parser: ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help="a file, folder, glob or URL; - is standard input")
    parser.add_argument(
        "--tokenizer",
        "-t",
        metavar="NAME",
        help="a Hub name, a folder, or a tokenizer.json, tokenizer.model or tekken.json; --shape tokens needs none",
    )
    parser.add_argument("--tokenizer-revision", metavar="REVISION", help="for a Hub name: a branch, tag or commit")
    parser.add_argument("--output", "-o", required=True, metavar="DIR", help="the store's folder")
    parser.add_argument("--task", type=share, metavar="I/N", help="do share I, from 0, of N; then run without it")
    add_options(parser, JobOptions, without=["progress"])
    parser.set_defaults(resumes=True)

    add_options(parser.add_argument_group("files"), FileOptions)
    records = parser.add_argument_group("records")
    add_options(records, ReadOptions)
    add_options(records, KeepOptions)
    records.add_argument("--no-bos", dest="bos", action="store_false", default=SUPPRESS, help="put no BOS before text")
    records.add_argument("--no-eos", dest="eos", action="store_false", default=SUPPRESS, help="append no EOS to text")
    add_options(parser.add_argument_group("chat"), ChatOptions)

    hub = parser.add_argument_group("a data set on the Hugging Face Hub, in place of INPUT")
    hub.add_argument("--hf-dataset", metavar="NAME")
    hub.add_argument("--hf-config", dest="config", metavar="NAME", help="default: all")
    hub.add_argument("--hf-split", dest="split", metavar="NAME", help="default: all, unless one is held out")
    hub.add_argument(
        "--hf-streaming", dest="streaming", action="store_const", const=True, help="do not download it first"
    )
    hub.add_argument("--hf-revision", dest="revision", metavar="REVISION", help="a branch, tag or commit")
    hub.add_argument("--hf-data-files", dest="data_files", nargs="+", metavar="PATTERN", help="only these of its files")
    hub.add_argument("--max-records", type=count, metavar="N", help="take N records, drawn by --seed")
    hub.add_argument("--seed", type=int)


def run(arguments: Namespace) -> None:
    hub_options = {name: value for name in HUB_ARGUMENTS if (value := getattr(arguments, name)) is not None}
    if bool(arguments.inputs) == bool(arguments.hf_dataset):
        raise ArgumentError("pass either INPUT or --hf-dataset")
    if hub_options and arguments.inputs:
        raise ArgumentError("--max-records, --seed and the flags that begin with --hf- need --hf-dataset")
    inputs = arguments.inputs or HubDataset(arguments.hf_dataset, **hub_options)
    start = time.monotonic()
    outcome = run_job(
        inputs,
        arguments.output,
        tokenizer=arguments.tokenizer,
        tokenizer_revision=arguments.tokenizer_revision,
        task=arguments.task,
        progress=not arguments.quiet,
        **given_options(arguments, TokenizeOptions),
    )
    seconds = time.monotonic() - start
    done = outcome["progress"]
    # Not `tokpack.open`, which imports NumPy.
    store = _native.Documents.open_store(locate(arguments.output), (False, "", 0)) if outcome["is_finished"] else None
    skipped = [] if store is None else store.skipped(MAX_SKIPPED_SHOWN)
    shards = None if store is None or store.has_masks else store.megatron_prefixes
    result = {
        "output": arguments.output,
        "counts": outcome["counts"],
        "finished": store is not None,
        "fingerprint": None if store is None else store.known_fingerprint,
        "prefixes": None if shards is None else [prefix for prefix, _, _ in shards],
        "skipped": skipped,
        "seconds": seconds,
        **{name: done[name] for name in ("units_written", "units_reused")},
        **{f"{name}_seconds": done[f"{name}_ns"] / 1e9 for name in ("work", "serial")},
    }
    rate = f" ({done['bytes'] / 1e6 / seconds:,.0f} MB/s)" if not done["units_reused"] else ""
    rows = [
        (
            "store",
            arguments.output + ("" if outcome["is_finished"] else "; once all tasks are done, run without --task"),
        ),
        *account_rows(outcome["counts"]),
        *skipped_rows(skipped),
        ("units", f"{done['units_written']:,} written, {done['units_reused']:,} reused"),
        ("time", f"{seconds:.2f} s{rate}"),
    ]
    report(arguments, result, rows)
