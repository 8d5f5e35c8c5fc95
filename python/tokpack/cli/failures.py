"""Turns whatever ends a command into one message and an exit status."""

import os
import signal
import sys
import warnings
from argparse import ArgumentParser
from collections.abc import Callable
from typing import NoReturn

from .. import _native
from .._util.notices import log
from ..errors import ArgumentError, ArgumentIndexError, ArgumentTypeError, TokpackError
from .output import printable, printable_line

BAD_DATA = 1
BAD_ARGUMENTS = 2
# EX_SOFTWARE, from sysexits.h.
BUG = 70

ARGUMENT_ERRORS = (ArgumentError, ArgumentTypeError, ArgumentIndexError)
# A warning is raised only where the user has asked for that.
OTHER_EXPECTED_ERRORS = (TokpackError, OSError, MemoryError, ModuleNotFoundError, Warning)


class Terminated(BaseException):
    """SIGTERM, raised so that a job can remove its drafts."""


def add_traceback(parser: ArgumentParser) -> None:
    parser.add_argument("--traceback", action="store_true", default=False, help="show where an error was raised")


def run_command(work: Callable[[], object], show_traceback: bool = False, resumes: bool = True) -> int:
    """Does a command's work, and returns its exit status. `resumes` says whether a stop keeps what is done."""
    previous = signal.signal(signal.SIGTERM, _terminate)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _log_warning
            work()
        sys.stdout.flush()
    except BrokenPipeError:
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (KeyboardInterrupt, Terminated) as stop:
        rerun = "continues from the units that are done" if resumes else "starts again from the beginning"
        print(f"tokpack: stopped. The same command {rerun}", file=sys.stderr)
        return 128 + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT)
    except SystemExit:
        raise
    except BaseException as error:  # A panic in the core is not an `Exception`.
        return _report(error, show_traceback)
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _report(error: BaseException, show_traceback: bool) -> int:
    if show_traceback:
        import traceback

        print(printable("".join(traceback.format_exception(error))), end="", file=sys.stderr)
    if isinstance(error, ARGUMENT_ERRORS + OTHER_EXPECTED_ERRORS):
        print(f"tokpack: error: {printable_line(str(error))}", file=sys.stderr)
        return BAD_ARGUMENTS if isinstance(error, ARGUMENT_ERRORS) else BAD_DATA
    details = "the traceback above" if show_traceback else "what the same command prints with --traceback"
    print(
        f"tokpack: internal error: {type(error).__name__}: {printable_line(str(error))}\n"
        f"This is a bug in tokpack {_native.VERSION}. Please report it, with {details}",
        file=sys.stderr,
    )
    return BUG


def _terminate(*_: object) -> NoReturn:
    raise Terminated


def _log_warning(message: Warning | str, *_: object, **__: object) -> None:
    log(f"warning: {printable_line(str(message))}")
