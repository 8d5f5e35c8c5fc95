"""Write one HTML page that shows a store's data

examples:
  tokpack report out/web --output web.html
  tokpack report cache/ --eos-id 100257 --seq-len 4096 8192 --output cache.html
"""

from argparse import ArgumentParser, Namespace

from .flags import add_store, open_store, row_tokens
from .output import report


def add(parser: ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("--output", "-o", required=True, metavar="FILE.html")
    parser.add_argument(
        "--seq-len", type=row_tokens, nargs="+", metavar="N", help="default: four that suit the lengths"
    )


def run(arguments: Namespace) -> None:
    warnings = open_store(arguments).report(arguments.output, arguments.seq_len, progress=not arguments.quiet)
    rows = [("wrote", arguments.output), *(("warning", warning) for warning in warnings)]
    report(arguments, {"output": arguments.output, "warnings": warnings}, rows)
