"""Write a store in another tool's format

examples:
  tokpack export out/web --format megatron --output merged/web
  tokpack export out/chat --format bridge --seq-len 4096 --output chat.idx.parquet
  tokpack export out/chat --format axolotl --seq-len 4096 --output out/axolotl
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import get_args

from .._export.places import SETTINGS_FILE
from .._util.definitions import definitions
from ..options import ExportFormat, PackOptions, WriteOptions
from .flags import add_options, add_store, flag_settings, given_options, open_store
from .output import printable, report


def add(parser: ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("--format", required=True, choices=get_args(ExportFormat))
    parser.add_argument("--output", "-o", required=True, metavar="PATH", help="a prefix, folder or file, by the format")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    # --dtype is that of the files which are read.
    parser.add_argument("--output-dtype", metavar="DTYPE", **flag_settings(definitions(WriteOptions)["dtype"]))
    add_options(parser, WriteOptions, without=["dtype"])
    add_options(parser.add_argument_group("packing, with --seq-len"), PackOptions)


def run(arguments: Namespace) -> None:
    options = given_options(arguments, WriteOptions) | given_options(arguments, PackOptions)
    options.pop("dtype", None)
    if "output_dtype" in arguments:
        options["dtype"] = arguments.output_dtype
    files = open_store(arguments).export(
        arguments.output, arguments.format, overwrite=arguments.overwrite, progress=not arguments.quiet, **options
    )
    report(arguments, {"files": files}, [("wrote", file) for file in files])
    if arguments.format in ("llamafactory", "axolotl") and not (arguments.json or arguments.quiet):
        [settings] = [Path(file) for file in files if Path(file).name == SETTINGS_FILE]
        print("\nPut these lines in the YAML that you train with:\n")
        print(printable(settings.read_text("utf-8")), end="")
