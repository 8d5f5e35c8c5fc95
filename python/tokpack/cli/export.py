"""Write a store in another tool's format

examples:
  tokpack export out/web --format megatron --output merged/web
  tokpack export out/chat --format bridge --seq-len 4096 --output chat.idx.parquet
"""

from argparse import ArgumentParser, Namespace

from .flags import add_packing, add_store, given, open_store, packing
from .output import report


def add(parser: ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("--format", required=True, choices=("megatron", "olmo", "datatrove", "parquet", "bridge"))
    parser.add_argument("--output", "-o", required=True, metavar="PATH", help="a prefix, folder or file, by the format")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    parser.add_argument("--output-dtype", metavar="DTYPE", help="default: what the format's reader expects")
    parser.add_argument("--part-bytes", type=int, metavar="N", help="for olmo and datatrove (default: 1 GiB)")
    parser.add_argument("--tokenizer-name", metavar="NAME", help="for datatrove: what nanotron will load")
    parser.add_argument("--seq-len", type=int, metavar="N", help="pack the rows of parquet and bridge")
    add_packing(parser)


def run(arguments: Namespace) -> None:
    options = given(arguments, "overwrite", "part_bytes", "tokenizer_name", "seq_len") | packing(arguments)
    if arguments.output_dtype:
        options["dtype"] = arguments.output_dtype
    files = open_store(arguments).export(arguments.output, arguments.format, **options)
    report(arguments, {"files": files}, [("wrote", file) for file in files])
