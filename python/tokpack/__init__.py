"""Turns text and chat data into training batches for language models."""

from typing import TYPE_CHECKING

from ._native import VERSION as __version__
from ._util.lazy import lazy_getattr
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
    from . import adapters as adapters
    from . import hf, reference
    from . import lightning as lightning
    from . import options as options
    from . import results as results
    from . import titan as titan
    from ._jsonl.dataset import JsonlDataset
    from ._load.batch import Batch
    from ._load.loader import Loader
    from ._pack.dataset import PackedDataset, pack_tokens
    from ._pack.packing import pack
    from ._pack.plan import PackPlan
    from ._pack.stats import PackStats
    from ._run.run import Run
    from ._run.stage import Stage
    from ._store.opening import open
    from ._store.scan import scan_boundaries
    from ._store.store import TokenStore
    from ._stream.dataset import StreamingDataset
    from ._tokenize.api import tokenize
    from ._tokenize.tables import HubDataset

# Imported on first use, since loading NumPy takes as long as tokenizing tens of megabytes.
_HOMES = {
    "Batch": "_load.batch",
    "HubDataset": "_tokenize.tables",
    "JsonlDataset": "_jsonl.dataset",
    "Loader": "_load.loader",
    "PackPlan": "_pack.plan",
    "PackStats": "_pack.stats",
    "PackedDataset": "_pack.dataset",
    "Run": "_run.run",
    "Stage": "_run.stage",
    "StreamingDataset": "_stream.dataset",
    "TokenStore": "_store.store",
    "open": "_store.opening",
    "pack": "_pack.packing",
    "pack_tokens": "_pack.dataset",
    "scan_boundaries": "_store.scan",
    "tokenize": "_tokenize.api",
}
_SUBMODULES = ("adapters", "hf", "lightning", "options", "reference", "results", "titan")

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
    "Run",
    "Stage",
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
    __getattr__ = lazy_getattr(__name__, _HOMES | {name: name for name in _SUBMODULES})

    def __dir__() -> list[str]:
        return sorted({*__all__, *_SUBMODULES})
