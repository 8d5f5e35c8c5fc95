"""Checks of arguments, shared by all public functions."""

import operator
import os
from collections.abc import Collection
from importlib import import_module
from types import ModuleType
from typing import Any

StrPath = str | os.PathLike[str]

MOST_LENGTH = 2**31 - 1


def integer(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if not least <= number <= most:
        raise ValueError(f"{name} must be {f'at least {least}' if number < least else f'at most {most}'}, not {number}")
    return number


def optional_integer(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int | None:
    return None if value is None else integer(name, value, least, most)


def random_seed(value: Any) -> int:
    return integer("seed", value, most=2**64 - 1)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def position(index: Any, count: int, noun: str) -> int:
    """An index that may count from the end, as one that does not."""
    number = operator.index(index)
    if not -count <= number < count:
        raise IndexError(f"there is no {noun} {number} among {count}")
    return number % count


def require(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {error.name}. Run: pip install 'tokpack[{extra}]'", name=error.name
        ) from error
