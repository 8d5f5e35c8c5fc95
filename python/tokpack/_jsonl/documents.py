"""The documents of a `JsonlDataset`, which are a store in its cache."""

import functools
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import _native
from .._store.store import TokenStore
from .._tokenize.inputs import JobInput
from .._tokenize.records import encoding_of
from .._tokenize.running import run_job
from .._tokenize.sources import Sources, remap_error_locations
from .._tokenize.tokenizer import Tokenizer
from .._util.progress import progress_bar
from ..errors import MismatchError, StoreError

# A job that begins just as another rank's ends is told to run again, and then finds the finished store.
MAX_RETRIES = 3


class JsonlDocuments(TokenStore):
    """What `JsonlDataset` gives with a tokenizer: the documents that `tokenize` would, wherever a store serves.

    Attributes:
        paths: The files.
        cache_dir: Where their store is kept.
    """

    def __init__(
        self,
        paths: list[str],
        cache_dir: str,
        tokenizer: Tokenizer | None,
        options: Mapping[str, Any],
        sources: Sources | None,
    ) -> None:
        self.paths = paths
        self.cache_dir = cache_dir
        with remap_error_locations(paths[0], sources), progress_bar("indexing"):
            contents = [_native.index_lines(path, cache_dir).name for path in paths]
            recipe = encoding_of(tokenizer, options).cache_key(paths)
        # A store names its origins, so the key has the paths too.
        origins = sources and (sources.files, _native.fingerprint(sources.runs.tobytes()))
        root = Path(cache_dir, "stores", _native.fingerprint(json.dumps([contents, recipe, paths, origins]).encode()))

        for retries_left in reversed(range(MAX_RETRIES + 1)):
            try:
                run_job(JobInput("files", paths, sources=sources), root, tokenizer=tokenizer, **options)
                break
            except MismatchError as error:
                if error.reason != "changed" or not retries_left:
                    raise
            except StoreError as error:
                if error.reason != "damaged" or not retries_left:
                    raise
                shutil.rmtree(root, ignore_errors=True)
        remake = functools.partial(JsonlDocuments, paths, cache_dir, tokenizer, dict(options), sources)
        super().__init__(_native.Documents.open_cache(root), (remake, ()), tokenizer=tokenizer)
