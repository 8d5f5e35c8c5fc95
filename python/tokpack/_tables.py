"""Arrow tables from `datasets` objects and from data sets on the Hub."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ._arguments import integer, random_seed, require
from .errors import InputError

BATCH_ROWS = 500


class HubDataset(NamedTuple):
    """A data set on the Hugging Face Hub, or a local folder that `datasets` can load.

    Without `config` or `split`, all of them are read, one after another. `max_records` takes that many
    records from all of them together, drawn by `seed`. When streaming, the draw is a buffered shuffle,
    and the splits take turns.
    """

    name: str
    config: str | None = None
    split: str | None = None
    streaming: bool = False
    max_records: int | None = None
    seed: int = 0


class Tables(NamedTuple):
    name: str
    tables: Iterator[Any]


def tables_of(source: Any) -> Iterator[Any] | None:
    """The source's rows as small tables, if it is of a kind that has tables."""
    if isinstance(source, Tables):
        return source.tables
    if isinstance(source, HubDataset):
        return _hub_tables(source)
    if datasets := sys.modules.get("datasets"):
        if isinstance(source, datasets.DatasetDict | datasets.IterableDatasetDict):
            return itertools.chain.from_iterable(map(split_tables, source.values()))
        if isinstance(source, datasets.Dataset | datasets.IterableDataset):
            return split_tables(source)
    if hasattr(source, "__arrow_c_stream__"):
        return itertools.chain(require("pyarrow", "hf").RecordBatchReader.from_stream(source))
    return None


def split_tables(split: Any) -> Iterator[Any]:
    if getattr(split, "format", {}).get("type") == "custom":
        raise ValueError("a dataset's transform is not applied to its tables. Use map() instead, or pass iter(dataset)")
    return itertools.chain(split.with_format("arrow").iter(batch_size=BATCH_ROWS))


def _hub_tables(hub: HubDataset) -> Iterator[Any]:
    datasets = require("datasets", "hf")
    most = None if hub.max_records is None else integer("max_records", hub.max_records, least=1)
    seed = random_seed(hub.seed)
    try:
        splits: list[Any] = []
        for config in [hub.config] if hub.config else datasets.get_dataset_config_names(hub.name):
            loaded = datasets.load_dataset(hub.name, config, split=hub.split, streaming=hub.streaming)
            splits += [loaded] if hub.split else loaded.values()
        if most is None:
            yield from itertools.chain.from_iterable(map(split_tables, splits))
        else:
            yield from (_take_turns if hub.streaming else _draw)(splits, most, seed)
    except Exception as error:  # `datasets` passes on the errors of every library beneath it.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"the data set {hub.name!r} cannot be read: {cause}. Check its name, config and split"
        ) from error


def _draw(splits: list[Any], most: int, seed: int) -> Iterator[Any]:
    import numpy as np

    drawn = np.random.RandomState(divmod(seed, 2**32)).permutation(sum(map(len, splits)))[:most]
    for split in splits:
        yield from split_tables(split.select(drawn[(drawn >= 0) & (drawn < len(split))]))
        drawn = drawn - len(split)


def _take_turns(splits: list[Any], most: int, seed: int) -> Iterator[Any]:
    rows = min(BATCH_ROWS, -(-most // len(splits)))
    streams = [split.shuffle(seed=seed).with_format("arrow").iter(batch_size=rows) for split in splits]
    for table in itertools.chain.from_iterable(itertools.zip_longest(*streams)):
        if table is not None:
            yield table.slice(0, most)
            if (most := most - len(table)) <= 0:
                return
