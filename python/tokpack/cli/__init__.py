"""The `tokpack` command. Each subcommand's module declares its flags in `add` and does its work in `run`."""

import argparse
import atexit
import functools
import gc
import os
import sys
from collections.abc import Container, Sequence
from importlib import import_module
from typing import Any, NoReturn

from .._native import VERSION as __version__
from .._util.notices import configure_log
from .._util.text import suggestion
from .failures import BAD_ARGUMENTS, add_traceback, run_command
from .output import printable

# Each is the first line of its module's docstring. They stand here so that only the command in use is imported.
COMMANDS = {
    "tokenize": "Tokenize text or chat data into a store",
    "filter": "Save stores without their duplicates, or without what overlaps other texts",
    "split": "Split stores into parts, such as one to train on and one to validate with",
    "pack": "Pack a store's documents into rows, and print the accounts",
    "forecast": "Print exactly what each stage of a run will take of each source",
    "trace": "Name the documents in one step of a run",
    "info": "Describe stores, or say what is left of an unfinished one",
    "verify": "Check every byte of a store, and compare its boundaries with a scan for EOS",
    "show": "Print a document or a sample of them, each with its origin and its trained tokens",
    "report": "Write one HTML page that shows a store's data",
    "export": "Write a store in another tool's format",
    "completion": "Print the code that makes a shell complete tokpack's commands",
}

LAYOUT = argparse.RawDescriptionHelpFormatter
EXAMPLES = """examples:
  tokpack tokenize data/*.jsonl.zst --tokenizer openai-community/gpt2 --output out/web
  tokpack pack out/web --seq-len 4096 --output out/web-4096.plan
  tokpack show out/web 0
"""


class Parser(argparse.ArgumentParser):
    """Reports a wrong argument in one line, without the usage."""

    def __init__(self, **keywords: Any) -> None:
        # argparse makes a formatter for every flag, and one without a width imports shutil, which is slow.
        super().__init__(formatter_class=functools.partial(LAYOUT, width=80), **keywords)

    def format_help(self) -> str:
        self.formatter_class = LAYOUT
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        end = "" if message.endswith("?") else f". See {self.prog} --help"
        self.exit(BAD_ARGUMENTS, f"tokpack: error: {printable(message)}{end}\n")


def build_parser(wanted: Container[str] = COMMANDS) -> argparse.ArgumentParser:
    """Returns the parser. It lists all commands, and has the flags of those that are `wanted`."""
    description = "Turns text and chat data into training batches for language models."
    parser = Parser(prog="tokpack", description=description, epilog=EXAMPLES)
    parser.add_argument("--version", action="version", version=f"tokpack {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        # An abbreviated flag would stop working as soon as a new one shared its start.
        command = commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=False, add_help=name in wanted
        )
        if name in wanted:
            _add_flags(command, name)
    return parser


def _add_flags(command: argparse.ArgumentParser, name: str) -> None:
    module = import_module(f"{__name__}.{name}")
    command.epilog = (module.__doc__ or "").partition("\n\n")[2]
    module.add(command)
    command.add_argument("--json", action="store_true", help="print the result as JSON")
    command.add_argument("--quiet", "-q", action="store_true", help="print only errors, and the JSON if asked for")
    add_traceback(command)
    command.set_defaults(run=module.run, parser=command)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete

        argcomplete.autocomplete(build_parser())
    # Python would search all objects for cycles as it exits, which takes a tenth of a small job.
    atexit.register(gc.freeze)
    words = sys.argv[1:] if argv is None else argv
    parser = build_parser([word for word in words if word in COMMANDS][:1])
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        _refuse(arguments.parser, unknown)
    configure_log(format="%(name)s: %(message)s", level="ERROR" if arguments.quiet else "WARNING")
    return run_command(lambda: arguments.run(arguments), arguments.traceback, "resumes" in arguments)


def _refuse(command: argparse.ArgumentParser, unknown: list[str]) -> None:
    flags = [flag for action in command._actions for flag in action.option_strings]
    first = unknown[0].partition("=")[0]
    offer = suggestion(first, flags) if first.startswith("-") else ""
    command.error(f"unrecognized arguments: {' '.join(unknown)}{offer}")
