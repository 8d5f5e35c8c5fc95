"""Tokenize text or chat data into a store

examples:
  tokpack tokenize data/ --tokenizer openai-community/gpt2 --output out/web
  zcat dump.jsonl.gz | tokpack tokenize - --field content --tokenizer ./my-model --output out/dump

The same command again finishes an interrupted job, and reuses a finished one.
"""

import json
import time
from argparse import ArgumentParser, Namespace

from .. import _native
from .._files import absolute
from .._records import MAX_DEPTH, MAX_RECORD_BYTES, SHAPES
from .._tables import HubDataset
from .._tokenize import UNIT_BYTES, run_job
from .flags import given
from .output import account_rows, report, skipped_rows

JOB_FLAGS = ("tokenizer", "tokenizer_revision", "threads", "overwrite", "max_tokens", "unit_bytes", "task", "executor")
RECORD_FLAGS = (
    *("field", "eos", "drop_shorter_than", "drop_longer_than", "on_error", "special_tokens", "strip_newlines"),
    *("max_record_bytes", "max_depth", "shape", "chat_template", "template_vars", "train_on", "reasoning_content"),
    *("split_turns", "reply_header", "reply_terminator", "date"),
)
MOST_SKIPPED_SHOWN = 10


def share(text: str) -> tuple[int, int]:
    index, count = text.split("/")
    return int(index), int(count)


def json_object(text: str) -> dict[str, object]:
    return {**json.loads(text)}


def escaped_text(text: str) -> str:
    return text.replace("\\n", "\n")


def add(parser: ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help="a file, folder, glob or URL; - is standard input")
    parser.add_argument(
        "--tokenizer",
        "-t",
        required=True,
        metavar="NAME",
        help="a Hub name, a folder, or a tokenizer.json, tokenizer.model or tekken.json",
    )
    parser.add_argument("--tokenizer-revision", metavar="REVISION", help="for a Hub name: a branch, tag or commit")
    parser.add_argument("--output", "-o", required=True, metavar="DIR", help="the store's folder")
    parser.add_argument("--overwrite", action="store_true", help="replace a store made from other inputs or options")
    parser.add_argument("--threads", type=int, metavar="N", help="default: all cores")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="stop with the record that reaches N tokens")
    parser.add_argument("--unit-bytes", type=int, metavar="N", help=f"input per shard (default: {UNIT_BYTES:,})")
    parser.add_argument("--task", type=share, metavar="I/N", help="do share I, from 0, of N; then run without it")
    parser.add_argument("--executor", choices=("threads", "ray"), help="default: threads")

    records = parser.add_argument_group("records")
    records.add_argument("--field", help="dots reach into objects (default: text, or a chat shape)")
    records.add_argument("--shape", choices=SHAPES, help="default: that of the first record")
    records.add_argument("--eos", nargs="?", const=True, metavar="TOKEN", help="default: the tokenizer's own")
    records.add_argument("--no-eos", dest="eos", action="store_const", const=False, help="append no EOS to text")
    records.add_argument("--drop-shorter-than", type=int, metavar="TOKENS", help="default: 1")
    records.add_argument("--drop-longer-than", type=int, metavar="TOKENS")
    records.add_argument("--on-error", choices=("raise", "skip"), help="skip counts and lists bad records")
    records.add_argument(
        "--special-tokens",
        choices=("match", "text"),
        help="text encodes control strings as plain text (default: as the tokenizer's own library)",
    )
    records.add_argument("--strip-newlines", action="store_true", help="turn each newline of a text into a space")
    records.add_argument("--max-record-bytes", type=int, metavar="N", help=f"default: {MAX_RECORD_BYTES:,}")
    records.add_argument("--max-depth", type=int, metavar="N", help=f"the deepest nesting (default: {MAX_DEPTH:,})")

    chat = parser.add_argument_group("chat")
    chat.add_argument("--chat-template", metavar="TEMPLATE", help="a name, a file or a text (default: the tokenizer's)")
    chat.add_argument(
        "--template-vars", type=json_object, metavar="JSON", help="""such as '{"enable_thinking": false}'"""
    )
    chat.add_argument("--train-on", choices=("assistant", "last", "all"), help="default: assistant")
    chat.add_argument("--reasoning-content", choices=("native", "inline", "strip"), help="default: native")
    chat.add_argument("--split-turns", action="store_true", help="make one document for each reply")
    chat.add_argument(
        "--reply-header", type=escaped_text, metavar="TEXT", help=r"what a reply follows; \n is a newline"
    )
    chat.add_argument("--reply-terminator", type=escaped_text, metavar="TEXT", help="what ends a reply, and is trained")
    chat.add_argument("--date", metavar="YYYY-MM-DD", help="the date that the template sees (default: the job's start)")

    hub = parser.add_argument_group("a data set on the Hugging Face Hub, in place of INPUT")
    hub.add_argument("--hf-dataset", metavar="NAME")
    hub.add_argument("--hf-config", dest="config", metavar="NAME", help="default: all")
    hub.add_argument("--hf-split", dest="split", metavar="NAME", help="default: all")
    hub.add_argument(
        "--hf-streaming", dest="streaming", action="store_const", const=True, help="do not download it first"
    )
    hub.add_argument("--max-records", type=int, metavar="N", help="take N records, drawn by --seed")
    hub.add_argument("--seed", type=int)


def run(arguments: Namespace) -> None:
    hub_options = given(arguments, "config", "split", "streaming", "max_records", "seed")
    if bool(arguments.inputs) == bool(arguments.hf_dataset):
        raise ValueError("pass either INPUT or --hf-dataset")
    if hub_options and arguments.inputs:
        raise ValueError("--hf-config, --hf-split, --hf-streaming, --max-records and --seed need --hf-dataset")
    inputs = arguments.inputs or HubDataset(arguments.hf_dataset, **hub_options)
    start = time.monotonic()
    outcome = run_job(
        inputs, arguments.output, progress=not arguments.quiet, **given(arguments, *JOB_FLAGS, *RECORD_FLAGS)
    )
    seconds, done = time.monotonic() - start, outcome["progress"]
    store = _native.Documents.open_store(absolute(arguments.output), False, ("", 0)) if outcome["is_finished"] else None
    skipped = [] if store is None else store.skipped(MOST_SKIPPED_SHOWN)
    result = {
        "output": arguments.output,
        "counts": outcome["counts"],
        "finished": store is not None,
        "fingerprint": None if store is None else store.known_fingerprint,
        "prefixes": None if store is None else store.prefixes,
        "skipped": skipped,
        "seconds": seconds,
        **{name: done[name] for name in ("units_written", "units_reused", "work_seconds", "serial_seconds")},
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
