"""The `tokpack` command. Each subcommand's module declares its flags in `add` and does its work in `run`."""

import argparse
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import NoReturn

from .. import TokpackError, __version__
from . import completion, export, info, pack, report, show, tokenize, verify
from .output import printable

COMMANDS = (tokenize, pack, info, verify, show, report, export, completion)

EXAMPLES = """examples:
  tokpack tokenize data/*.jsonl.zst --tokenizer openai-community/gpt2 --output out/web
  tokpack pack out/web --seq-len 4096 --output out/web-4096.plan
  tokpack show out/web 0
"""


def build_parser() -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    description = "Turns text and chat data into training batches for language models."
    parser = argparse.ArgumentParser("tokpack", description=description, epilog=EXAMPLES, formatter_class=layout)
    parser.add_argument("--version", action="version", version=f"tokpack {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in COMMANDS:
        summary, _, examples = (module.__doc__ or "").partition("\n\n")
        name = module.__name__.rpartition(".")[2]
        # An abbreviated flag would stop working as soon as a new one shared its start.
        command = commands.add_parser(
            name, help=summary, description=summary, epilog=examples, formatter_class=layout, allow_abbrev=False
        )
        module.add(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_argument("--quiet", "-q", action="store_true", help="print only errors, and the JSON if asked for")
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete

        argcomplete.autocomplete(parser)
    arguments = parser.parse_args(argv)
    logging.basicConfig(format="%(name)s: %(message)s", level=logging.ERROR if arguments.quiet else logging.WARNING)
    return run_command(lambda: arguments.run(arguments))


class Terminated(BaseException):
    """SIGTERM, raised so that a job can remove its drafts."""


def _terminate(*_: object) -> NoReturn:
    raise Terminated


def run_command(work: Callable[[], object]) -> int:
    """Returns the exit status. A failure is one message, with no traceback."""
    previous = signal.signal(signal.SIGTERM, _terminate)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: logging.getLogger("tokpack").warning(
                "warning: %s", printable(str(text))
            )
            work()
        sys.stdout.flush()
    except BrokenPipeError:
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (KeyboardInterrupt, Terminated) as stop:
        print("tokpack: stopped. The same command continues from the units that are done", file=sys.stderr)
        return 128 + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT)
    except (TokpackError, ValueError, TypeError, IndexError, OSError, MemoryError, ModuleNotFoundError) as error:
        print(f"tokpack: error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, ValueError | TypeError | IndexError) else 1
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
