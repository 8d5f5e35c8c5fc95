"""JSONL as documents that are tokenized when they are read."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from .. import _native
from .._store.store import TokenStore
from .._tokenize.losses import warn_of_losses
from .._tokenize.records import encoding_of
from .._tokenize.sources import Sources, errors_traced_back, for_the_core
from .._tokenize.tokenizer import Tokenizer
from .._util.arguments import optional_integer
from .._util.keywords import takes
from .._util.notices import warn
from .._util.progress import showing
from ..errors import ArgumentTypeError
from ..results import Counts


class JsonlDocuments(TokenStore):
    """What `JsonlDataset` gives with a tokenizer: the documents that `tokenize` would, wherever a store serves.

    Attributes:
        paths: The files.
        cache_dir: Where their index is kept.
    """

    def __init__(
        self,
        paths: list[str],
        cache_dir: str,
        tokenizer: Tokenizer | None,
        options: Mapping[str, Any],
        sources: Sources | None = None,
    ) -> None:
        self.paths = paths
        self.cache_dir = cache_dir
        encoding = encoding_of(tokenizer, options)
        with errors_traced_back(paths[0], sources), showing("indexing"):
            native, self._counts, self._skipped = _native.open_jsonl(paths, cache_dir, encoding, for_the_core(sources))
        remake = functools.partial(JsonlDocuments, paths, cache_dir, tokenizer, dict(options), sources)
        super().__init__(native, (remake, ()), tokenizer=tokenizer)
        warn_of_losses(self.counts)
        for name in native.empty_columns:
            warn(f"no record has a value for the kept field {name!r}. Check its spelling")

    @property
    def counts(self) -> Counts:
        """The accounts: `records`, `documents`, `tokens`, and `dropped` by reason."""
        counts: Counts = json.loads(self._counts)
        return counts

    @takes()
    def skipped(self, limit: int | None = None) -> list[tuple[str, int, str]]:
        """Returns the file, line and reason of each bad record that `on_error="skip"` left out."""
        return self._skipped[: optional_integer("limit", limit)]

    @takes()
    def filter(self, mask: Any, reason: str | None = None) -> TokenStore:
        """Returns a view of the documents where `mask` is true. Raises `TypeError` for a function."""
        if callable(mask):
            raise ArgumentTypeError(
                "filter the records first: JsonlDataset(JsonlDataset(paths).filter(fn), tokenizer=...)"
            )
        return super().filter(mask, reason)
