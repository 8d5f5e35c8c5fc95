"""Reads counts of tokens and of bytes as people write them, such as `900B` and `10GB`. The units are decimal."""

import re
from typing import Any

from ..errors import ArgumentError
from ..options import MAX_LENGTH
from .arguments import integer

COUNT = re.compile(r"(?P<number>\d+(_\d+)*(\.\d+)?(e\+?\d{1,2})?) ?(?P<unit>[a-z]*)", re.IGNORECASE | re.ASCII)
TOKEN_UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
BYTE_UNITS = {"": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
# A number of more digits is no count, and Python refuses to read a very long one.
MAX_CHARACTERS = 40


def token_count(name: str, value: Any, minimum: int = 0, maximum: int = 2**63 - 1) -> int:
    """Returns an integer, or a count such as `1e9` or `"1.5T"`, as an int."""
    return integer(name, _whole(name, value, TOKEN_UNITS, "1e9, 256M, 900B or 1.5T"), minimum, maximum)


def byte_count(name: str, value: Any, minimum: int = 0, maximum: int = 2**63 - 1) -> int:
    """Returns an integer, or a size such as `"256MB"`, as an int. A bare B is refused, as it may mean billions."""
    return integer(name, _whole(name, value, BYTE_UNITS, "1e9, 256MB or 10GB"), minimum, maximum)


def row_length(value: Any) -> int:
    """Returns `seq_len` as an int. It takes no unit, since 4k is 4,000 tokens to some and 4,096 to others."""
    if isinstance(value, str) and (written := re.fullmatch(r"(\d{1,6}) ?k", value, re.IGNORECASE)):
        raise ArgumentError(f"seq_len must be written out, not as {value!r}. Did you mean {int(written[1]) * 1024}?")
    return integer("seq_len", value, 1, MAX_LENGTH)


def _whole(name: str, value: Any, units: dict[str, int], examples: str) -> Any:
    """Returns a string or a float as an int, and anything else as it is."""
    if not isinstance(value, str | float):
        return value
    # Most commands have no use for this module, which is slow to import.
    from fractions import Fraction

    text = str(value).strip()
    written = COUNT.fullmatch(text) if len(text) <= MAX_CHARACTERS else None
    if not written or written["unit"].upper() not in units:
        raise ArgumentError(f"{name} must be a number such as {examples}, not {value!r}")
    count = Fraction(written["number"].replace("_", "")) * units[written["unit"].upper()]
    if count.denominator > 1:
        raise ArgumentError(f"{name} must be a whole number, not {value!r}")
    return int(count)
