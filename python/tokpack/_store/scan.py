"""Boundaries for tokens that have none stored."""

from typing import Any

import numpy as np

from .. import _native
from .._util.arguments import integer, optional_integer
from .._util.arrays import Int64Array, integers, name_of
from .._util.keywords import checked_kwargs


@checked_kwargs()
def scan_boundaries(tokens: Any, eos_id: int, bos_id: int | None = None) -> Int64Array:
    """Returns offsets from 0 to `len(tokens)`, between which the documents lie.

    A document ends after each EOS or, with `bos_id`, after each EOS that BOS follows.
    An unterminated tail is a document. Raises `ValueError` if an id does not fit in the type of `tokens`.

    >>> tokpack.scan_boundaries([5, 6, 0, 7, 0, 8], eos_id=0).tolist()
    [0, 3, 5, 6]
    """
    ids = integers("tokens", tokens)
    eos = integer("eos_id", eos_id)
    bos = optional_integer("bos_id", bos_id)
    return _native.scan_boundaries(ids.view(np.uint8), name_of(ids.dtype), eos, bos)
