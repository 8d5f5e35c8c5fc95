"""Checks of arguments, shared by all public functions."""

import operator
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any, get_args

from ..errors import ArgumentError, ArgumentIndexError, ArgumentTypeError
from ..options import MAX_SEED
from .text import suggestion


def integer(name: str, value: Any, minimum: int = 0, maximum: int = 2**63 - 1) -> int:
    """Returns `value` as an int, if it is an integer within the range."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ArgumentTypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if number < minimum:
        raise ArgumentError(f"{name} must be at least {minimum}, not {number}")
    if number > maximum:
        raise ArgumentError(f"{name} must be at most {maximum}, not {number}")
    return number


def optional_integer(name: str, value: Any, minimum: int = 0, maximum: int = 2**63 - 1) -> int | None:
    return None if value is None else integer(name, value, minimum, maximum)


def boolean(name: str, value: Any) -> bool:
    """Returns `value` as a bool, if it is one or is 0 or 1. None and strings such as `"n"` are refused."""
    if isinstance(value, str) or value not in (True, False):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def random_seed(value: Any) -> int:
    return integer("seed", value, maximum=MAX_SEED)


def choice(name: str, value: Any, literal: Any) -> str:
    """Returns `value`, if it is one of the strings of a `Literal` type."""
    choices = get_args(literal)
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ArgumentError(f"{name} must be one of {listed}, not {value!r}{suggestion(str(value), choices)}")
    return value


def unicode_text(name: str, value: str) -> str:
    """Returns `value`, unless it holds bytes that a shell passed on and that are no UTF-8."""
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ArgumentError(f"{name} must be valid Unicode, not {value!r}") from None
    return value


def normalize_index(index: Any, count: int, noun: str, advise: Callable[[Any], str | None] | None = None) -> int:
    """Returns an index from 0, given one that may count from the end.

    For an index that is no integer, `advise` may name the call that was meant.
    """
    try:
        number = operator.index(index)
    except TypeError:
        problem = f"the index of a {noun} must be one integer, not {type(index).__name__}"
        advice = advise and advise(index)
        raise ArgumentTypeError(f"{problem}. {advice}" if advice else problem) from None
    if not -count <= number < count:
        raise ArgumentIndexError(f"there is no {noun} {number} among {count}")
    return number % count


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional package, or says which of tokpack's extras brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {error.name}. Run: pip install 'tokpack[{extra}]'", name=error.name
        ) from error
