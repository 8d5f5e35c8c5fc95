"""The fields that `keep` stored, as arrays."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from .. import _native
from .._util.text import suggestion
from ..errors import ArgumentError

Column: TypeAlias = "np.ma.MaskedArray[Any, Any]"


def check_name(name: str, names: Sequence[str]) -> None:
    """Raises `ValueError` unless `name` is among the columns' `names`."""
    if name not in names:
        known = f"its columns are {list(names)}" if names else "it has none. Pass keep=[...] when you tokenize"
        raise ArgumentError(f"the data has no column {name!r}: {known}{suggestion(str(name), names)}")


def read_column(documents: _native.Documents, name: str) -> Column:
    check_name(name, documents.column_names)
    values, is_null = _native.column(documents, name)
    if isinstance(values, list):
        return np.ma.MaskedArray(np.array(values, object), is_null)
    # Functions such as `np.digitize` ignore the mask, and must not take a null for a score of 0.
    if values.dtype.kind in "fi":
        values[is_null] = np.nan if values.dtype.kind == "f" else np.iinfo(np.int64).min
    return np.ma.MaskedArray(values, is_null)


def rows_of(documents: _native.Documents, indices: Sequence[int]) -> list[dict[str, Any]]:
    """Returns the values of some documents, each by its column's name."""
    chosen = documents.select(np.array(indices, np.int64))
    columns = {name: read_column(chosen, name).tolist() for name in chosen.column_names}
    return [{name: values[row] for name, values in columns.items()} for row in range(len(indices))]
