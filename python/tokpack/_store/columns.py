"""The fields that `keep` stored or `with_column` added, as arrays."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._util.arguments import unicode_text
from .._util.tensors import as_array, is_tensor
from .._util.text import suggestion
from ..errors import ArgumentError, ArgumentTypeError

Column: TypeAlias = "np.ma.MaskedArray[Any, Any]"


def check_name(name: str, names: Sequence[str]) -> None:
    """Raises `ValueError` unless `name` is among the columns' `names`."""
    if name not in names:
        known = f"its columns are {list(names)}" if names else "it has none. Pass keep=[...] when you tokenize"
        raise ArgumentError(f"the data has no column {name!r}: {known}{suggestion(str(name), names)}")


def read_column(documents: _native.Documents, name: str) -> Column:
    check_name(name, documents.column_names)
    values, is_null = _native.column(documents, name)
    # Functions such as `np.digitize` ignore the mask, and must not take a null for a score of 0.
    if values.dtype.kind in "fi":
        values[is_null] = np.nan if values.dtype.kind == "f" else np.iinfo(np.int64).min
    return np.ma.MaskedArray(values, is_null)


def checked_values(values: Any, count: int) -> Column:
    """Returns a copy of a value for each of `count` documents, as `read_column` would give them. None is null."""
    # A pandas Series would be read by position, whatever its index says.
    if not getattr(getattr(values, "index", None), "is_monotonic_increasing", True):
        raise ArgumentError("the values' index is not in order. Pass values.sort_index() or values.to_numpy()")
    if is_tensor(values):
        values = as_array(values.double() if values.is_floating_point() else values)
    # NumPy would make strings of the numbers in a list that has both.
    column: Column = np.ma.array(values, object if isinstance(values, list | tuple) else None, copy=True)
    if column.shape != (count,):
        raise ArgumentError(
            f"values must have one for each of the {count:,} documents, not the shape {column.shape}. "
            "For a value for each token, use with_token_column"
        )
    is_null = np.ma.getmaskarray(column)
    data = column.data
    if data.dtype.kind == "M":
        # As `keep` has them. NaT becomes None.
        times = data if data.dtype == "datetime64[D]" else data.astype("datetime64[us]")
        data = np.array([time and time.isoformat() for time in times.tolist()], object)
    if data.dtype.kind in "OU":
        is_null = is_null | np.array([value is None for value in data], bool)
        # A list may have tensors of one number each.
        present = [value.item() if getattr(value, "ndim", 1) == 0 else value for value in data[~is_null].tolist()]
        if any(isinstance(value, str) for value in present):
            if not all(isinstance(value, str) for value in present):
                raise ArgumentTypeError("values must be all strings, all numbers or all booleans, apart from None")
            for value in itertools.filterfalse(str.isascii, present):
                unicode_text("values", value)
            return np.ma.MaskedArray(np.where(is_null, "", data).astype(object), is_null)
        numbers = np.array(present, None if all(map(np.isscalar, present)) else object)
        data = np.zeros(count, numbers.dtype)
        data[~is_null] = numbers
    if data.dtype.kind not in "biuf" or (data.dtype == np.uint64 and data.max(initial=0) >= 2**63):
        raise ArgumentTypeError("values must be booleans, strings, floats or integers of up to 64 signed bits")
    return np.ma.MaskedArray(data.astype({"b": bool, "f": np.float64}.get(data.dtype.kind, np.int64)), is_null)


def added_column(documents: _native.Documents, name: str, column: Column) -> _native.Documents:
    """Returns the documents with those values, which `checked_values` has made."""
    return _native.with_column(documents, name, *native_values(column))


def native_values(column: Column) -> tuple[NDArray[Any] | list[str], NDArray[np.bool_]]:
    """Returns what `checked_values` has made as the core takes it: the values, and whether each is null."""
    return column.data.tolist() if column.dtype == object else column.data, np.ma.getmaskarray(column)


def check_new_name(name: Any, of_the_other_kind: Sequence[str]) -> None:
    if not isinstance(name, str) or not name:
        raise ArgumentTypeError(f"a column's name must be a string, not {name!r}")
    if name in of_the_other_kind:
        raise ArgumentError(f"{name!r} cannot have both a value for each document and one for each token. Rename it")


def rows_of(documents: _native.Documents, indices: Sequence[int]) -> list[dict[str, Any]]:
    """Returns the values of some documents, each by its column's name."""
    chosen = documents.select(np.array(indices, np.int64))
    columns = {name: read_column(chosen, name).tolist() for name in chosen.column_names}
    return [{name: values[row] for name, values in columns.items()} for row in range(len(indices))]
