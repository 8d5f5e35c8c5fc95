"""Stores and packed rows as objects of the `datasets` library."""

import itertools
from collections.abc import Iterator
from typing import Any

from .. import _native
from .._pack.dataset import PackedDataset
from .._store.pairs import bad_answers
from .._store.store import TokenStore
from .._util.arguments import require
from .._util.atomic import atomic_write
from .._util.storage import destination, on_disk
from ..errors import ArgumentError
from ..options import StrPath
from . import arrow
from .places import ARROW_MAGIC, for_a_file


def of_rows(dataset: PackedDataset, path: StrPath | None) -> Any:
    if not len(dataset):
        raise ArgumentError("the dataset has no rows")
    if bad := bad_answers(dataset.documents._native):
        raise ArgumentError(
            f"these rows are for SFTTrainer, which would train on {bad}. "
            "Use a Loader with tokpack.hf.Trainer, or store.to_hf() for a table that tells them apart"
        )
    dataset.documents._native.check_older_shards()
    table = _dataset(arrow.packed_batches(dataset), path)
    # Only now is the library that it extends known to be there.
    from .packed_table import PackedTable

    return PackedTable.of(table, dataset._describe_rows()._replace(format="trl"))


def of_store(store: TokenStore, path: StrPath | None) -> Any:
    if not len(store):
        raise ArgumentError("there are no documents")
    store._native.check_older_shards()
    return _dataset(arrow.pair_batches(store) if store.has_pairs else arrow.document_batches(store), path)


def _dataset(batches: Iterator[Any], path: StrPath | None) -> Any:
    datasets = require("datasets", "hf")
    pyarrow = require("pyarrow", "hf")
    if path is None:
        held = list(batches)
        # Left to find a fingerprint itself, `datasets` pickles the table, and holds five times its size meanwhile.
        return datasets.Dataset(pyarrow.Table.from_batches(held), fingerprint=_fingerprint(held))
    file = on_disk("an Arrow file", destination("an Arrow file", path))
    for_a_file(file, overwrite=True, magic=ARROW_MAGIC)
    first = next(batches)
    with atomic_write(file) as draft, pyarrow.ipc.new_stream(str(draft), first.schema) as writer:
        for batch in itertools.chain([first], batches):
            writer.write_batch(batch)
    return datasets.Dataset.from_file(str(file))


def _fingerprint(batches: list[Any]) -> str:
    """Returns a hash of all that the record batches hold, since `datasets` names its caches by it."""
    hashes = [_native.fingerprint(memoryview(batch.serialize()).tobytes()) for batch in batches]
    return _native.fingerprint(f"{batches[0].schema} {hashes}".encode())[:16]
