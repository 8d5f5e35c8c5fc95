"""Turns text and chat data into training batches for language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._native import VERSION as __version__
from .errors import (
    FileError,
    InputError,
    MismatchError,
    PlanError,
    StoreError,
    TokenizerError,
    TokenLossWarning,
    TokpackError,
    WorkerError,
)

if TYPE_CHECKING:
    from . import hf, reference
    from ._batch import Batch
    from ._dataset import PackedDataset, pack_tokens
    from ._jsonl import JsonlDataset
    from ._loader import Loader
    from ._opening import open
    from ._plan import PackPlan, PackStats, pack
    from ._scan import scan_boundaries
    from ._store import TokenStore
    from ._streaming import StreamingDataset
    from ._tables import HubDataset
    from ._tokenize import tokenize

# Imported on first use, since loading NumPy takes as long as tokenizing tens of megabytes.
_HOMES = {
    "Batch": "_batch",
    "JsonlDataset": "_jsonl",
    "StreamingDataset": "_streaming",
    "Loader": "_loader",
    "HubDataset": "_tables",
    "PackPlan": "_plan",
    "PackStats": "_plan",
    "PackedDataset": "_dataset",
    "TokenStore": "_store",
    "open": "_opening",
    "pack": "_plan",
    "pack_tokens": "_dataset",
    "scan_boundaries": "_scan",
    "tokenize": "_tokenize",
}
_SUBMODULES = ("hf", "reference")

__all__ = [
    "Batch",
    "FileError",
    "HubDataset",
    "InputError",
    "JsonlDataset",
    "Loader",
    "MismatchError",
    "PackPlan",
    "PackStats",
    "PackedDataset",
    "PlanError",
    "StoreError",
    "StreamingDataset",
    "TokenLossWarning",
    "TokenStore",
    "TokenizerError",
    "TokpackError",
    "WorkerError",
    "__version__",
    "hf",
    "open",
    "pack",
    "pack_tokens",
    "reference",
    "scan_boundaries",
    "tokenize",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
