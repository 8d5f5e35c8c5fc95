"""Boundaries for tokens that have none stored."""

from typing import Any

import numpy as np

from . import _native
from ._arguments import integer, optional_integer
from ._arrays import Int64Array, integers


def scan_boundaries(tokens: Any, eos_id: int, bos_id: int | None = None) -> Int64Array:
    """Offsets from 0 to `len(tokens)`, between which the documents lie.

    A document ends after each EOS or, with `bos_id`, after each EOS that BOS follows.
    An unterminated tail is a document.
    """
    ids = integers("tokens", tokens)
    eos, bos = integer("eos_id", eos_id), optional_integer("bos_id", bos_id)
    return _native.scan_boundaries(ids.view(np.uint8), ids.dtype.name, eos, bos)
