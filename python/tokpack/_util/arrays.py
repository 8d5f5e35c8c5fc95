"""Integer arrays from whatever callers pass."""

import functools
import itertools
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..errors import ArgumentError, ArgumentTypeError
from .arguments import random_seed
from .tensors import is_tensor

Int64Array = NDArray[np.int64]


def integers(name: str, values: Any) -> NDArray[np.integer[Any]]:
    """One dimension of native, aligned, contiguous integers, in their own type."""
    array = np.asarray(values)
    if array.ndim != 1:
        raise ArgumentError(f"{name} must have one dimension, not the shape {array.shape}")
    if array.dtype.kind not in "iu":
        if array.size:
            raise ArgumentTypeError(f"{name} must be integers, not {array.dtype}")
        return np.empty(0, np.int64)
    if array.dtype.isnative and array.flags.c_contiguous and array.flags.aligned:
        return array
    return np.array(array, array.dtype.newbyteorder("="))


@functools.cache
def name_of(dtype: np.dtype[Any]) -> str:
    """Returns `dtype.name`, which NumPy takes microseconds to put together."""
    return dtype.name


def int64(name: str, values: Any) -> Int64Array:
    array = integers(name, values)
    if array.dtype == np.uint64 and array.size and array.max() >= 2**63:
        raise ArgumentError(f"{name} must be below 2^63")
    return array.astype(np.int64, copy=False)


def dtype_of(given: Any) -> np.dtype[Any]:
    try:
        return np.dtype(given)  # type: ignore[no-any-return, unused-ignore]
    except (TypeError, ValueError, SyntaxError):
        raise ArgumentTypeError(f"dtype must name a type such as 'uint16', not {given!r}") from None


class Flattened(NamedTuple):
    """Sequences back to back."""

    values: NDArray[Any]
    offsets: Int64Array
    has_only_ids: bool = False
    """Whether it is already known that each value is from 0 to 2^31 - 1."""


def flatten(name: str, sequences: Any, takes_booleans: bool = False) -> Flattened:
    """Returns ragged sequences as one array, and their offsets. It is a new array unless they have two dimensions."""
    if getattr(sequences, "ndim", None) == 2:
        rows = np.asarray(sequences)
        return Flattened(rows.reshape(-1), np.arange(len(rows) + 1, dtype=np.int64) * rows.shape[1])
    sequences = list(sequences)
    if sequences and is_tensor(sequences[0]):
        tensor = type(sequences[0])
        sequences = [each.cpu().numpy() if type(each) is tensor else each for each in sequences]
    try:
        lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
    except TypeError:
        raise ArgumentTypeError(f"{name} must hold a sequence for each document; for flat ones, pass offsets") from None
    offsets = np.zeros(len(sequences) + 1, np.int64)
    lengths.cumsum(out=offsets[1:])
    if sequences and type(sequences[0]) is list:
        flat = _native.flatten_lists(sequences, int(offsets[-1]), takes_booleans)
    else:
        flat = _native.flatten_arrays(sequences)
    if flat is not None:
        return Flattened(flat, offsets, has_only_ids=True)
    # An empty list would count as floats.
    filled = sequences if lengths.all() else [sequence for sequence in sequences if len(sequence)]
    return Flattened(_concatenated(name, filled) if filled else np.empty(0, np.int64), offsets)


def _concatenated(name: str, sequences: list[Any]) -> NDArray[Any]:
    """Returns what `np.concatenate` does, but integers stay so even if NumPy has no one type for them all."""
    if any(isinstance(sequence, str | bytes) for sequence in sequences):
        raise ArgumentTypeError(f"{name} must hold numbers, not text. To make ids of text, use tokpack.tokenize")
    flat: NDArray[Any] = np.concatenate(sequences)
    if flat.dtype.kind not in "fO":
        return flat
    try:
        return np.fromiter(map(operator.index, itertools.chain.from_iterable(sequences)), np.int64)
    except OverflowError:
        raise ArgumentError(f"{name} hold a number of over 63 bits. Check where they come from") from None
    except TypeError:
        return flat


def permutation(count: int, seed: int, *purpose: int) -> Int64Array:
    """Returns the numbers below `count`, in an order that the seed and the `purpose` decide."""
    # NumPy promises never to change this generator's stream, and makes no such promise for the newer ones.
    return np.random.RandomState([*divmod(random_seed(seed), 2**32), *purpose]).permutation(count)
