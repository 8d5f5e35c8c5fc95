"""Stores and packed rows as objects of the `datasets` library."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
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
        fingerprint = _fingerprint(held[0].schema, [_hash(batch) for batch in held])
        return datasets.Dataset(pyarrow.Table.from_batches(held), fingerprint=fingerprint)
    file = on_disk("an Arrow file", destination("an Arrow file", path))
    for_a_file(file, overwrite=True, magic=ARROW_MAGIC)
    first = next(batches)
    with atomic_write(file) as draft, pyarrow.ipc.new_stream(str(draft), first.schema) as writer:
        for batch in itertools.chain([first], batches):
            writer.write_batch(batch)
    return datasets.Dataset.from_file(str(file))


def save_to_disk(folder: Path, first: Any, rest: Iterator[Any]) -> None:
    """Writes record batches as `datasets.load_from_disk` reads them.

    The library's own `save_to_disk` would write them twice, and names types that its older releases do not know.
    """
    name = "data-00000-of-00001.arrow"
    hashes = []
    with require("pyarrow", "hf").ipc.new_stream(str(folder / name), first.schema) as writer:
        for batch in itertools.chain([first], rest):
            writer.write_batch(batch)
            hashes.append(_hash(batch))
    state: dict[str, Any] = {
        "_data_files": [{"filename": name}],
        "_fingerprint": _fingerprint(first.schema, hashes),
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": None,
    }
    (folder / "state.json").write_text(json.dumps(state, indent=2))
    (folder / "dataset_info.json").write_text("{}")


def _hash(batch: Any) -> str:
    return _native.fingerprint(memoryview(batch.serialize()).tobytes())


def _fingerprint(schema: Any, hashes: list[str]) -> str:
    """Returns a hash of all that a table's record batches hold, since `datasets` names its caches by it."""
    return _native.fingerprint(f"{schema} {hashes}".encode())[:16]
