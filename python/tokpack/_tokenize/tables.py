"""Arrow tables from `datasets` objects and from data sets on the Hub."""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._util.arguments import integer, random_seed, require
from .._util.keywords import checked_kwargs
from .._util.notices import warn
from ..errors import ArgumentError, ArgumentTypeError, InputError
from .held_out import refuse_held_out_splits
from .hub import TIMEOUT_SECONDS

BATCH_ROWS = 500


class HubDataset(NamedTuple):
    """A data set on the Hugging Face Hub, or a local folder that `datasets` can load.

    Without `config` or `split`, all of them are read, one after another. A test or validation split beside others is
    refused, and several configs get a warning. `max_records` takes that many records from all of them together, drawn
    by `seed`. When streaming, the draw sees only the first rows of a few files, and a warning says so.

    `revision` and `data_files` are as in `load_dataset`. Each document's origin has the commit, as `name@commit`.

    It only describes the data. `tokenize` loads it, and raises `InputError` if it cannot.
    """

    name: str
    config: str | None = None
    split: str | None = None
    streaming: bool = False
    max_records: int | None = None
    seed: int = 0
    revision: str | None = None
    data_files: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None = None


HubDataset.__new__ = checked_kwargs()(HubDataset.__new__)  # type: ignore[method-assign]


def commit_of(hub: HubDataset) -> str | None:
    """Returns the commit that is to be read, or None for a folder, and where the Hub does not say."""
    if hub.revision is not None and not (isinstance(hub.revision, str) and hub.revision):
        raise ArgumentTypeError(f"revision must be a branch, tag or commit, not {hub.revision!r}")
    if os.path.exists(hub.name):
        if hub.revision is not None:
            raise ArgumentError(f"revision is for a name on the Hub, and {hub.name} is a folder. Leave it out")
        return None
    from huggingface_hub import dataset_info

    try:
        return dataset_info(hub.name, revision=hub.revision, timeout=TIMEOUT_SECONDS).sha
    except Exception:  # `datasets` may have it in its cache, and otherwise reports the cause itself.
        return None


def tables_of(source: Any) -> Iterator[Any] | None:
    """The source's rows as small tables, if it is of a kind that has tables."""
    if isinstance(source, HubDataset):
        return _hub_tables(source)
    if datasets := sys.modules.get("datasets"):
        if isinstance(source, datasets.DatasetDict | datasets.IterableDatasetDict):
            refuse_held_out_splits(map(str, source), "the dataset", 'dataset["{}"]')
            return itertools.chain.from_iterable(map(split_tables, source.values()))
        if isinstance(source, datasets.Dataset | datasets.IterableDataset):
            return split_tables(source)
    if hasattr(source, "__arrow_c_stream__"):
        return itertools.chain(require("pyarrow", "hf").RecordBatchReader.from_stream(source))
    return None


def split_tables(split: Any) -> Iterator[Any]:
    if getattr(split, "format", {}).get("type") == "custom":
        raise ArgumentError(
            "a dataset's transform is not applied to its tables. Use map() instead, or pass iter(dataset)"
        )
    return _batches_of(split)


def _batches_of(split: Any) -> Iterator[Any]:
    pyarrow = require("pyarrow", "hf")
    try:
        # After a shuffle or a filter each row is a chunk, and would cross to the core by itself.
        yield from map(pyarrow.Table.combine_chunks, split.with_format("arrow").iter(batch_size=BATCH_ROWS))
    except (pyarrow.ArrowInvalid, pyarrow.ArrowTypeError) as error:
        raise InputError(
            f"the dataset's rows do not form a table ({str(error).splitlines()[0].strip()}). "
            "If their types differ, pass iter(dataset), which is read row by row",
            reason="unreadable",
        ) from error


def _hub_tables(hub: HubDataset) -> Iterator[Any]:
    datasets = require("datasets", "hf")
    limit = None if hub.max_records is None else integer("max_records", hub.max_records, minimum=1)
    seed = random_seed(hub.seed)
    splits: list[Any] = []
    split_names: list[str] = []
    configs = [hub.config] if hub.config or hub.data_files else _config_names(hub)
    with reading_dataset(hub.name):
        for config in configs:
            loaded = datasets.load_dataset(
                hub.name,
                config,
                split=hub.split,
                streaming=hub.streaming,
                revision=hub.revision,
                data_files=hub.data_files,
            )
            splits += [loaded] if hub.split else loaded.values()
            split_names += [] if hub.split else map(str, loaded)
    refuse_held_out_splits(split_names, hub.name, 'split="{0}" (--hf-split {0})')
    if len(configs) > 1:
        warn(f"all configs of {hub.name} are read, and may overlap: {configs}. Choose one with config (--hf-config)")
    with reading_dataset(hub.name):
        if limit is None:
            yield from itertools.chain.from_iterable(map(split_tables, splits))
        elif hub.streaming:
            warn(
                f"when streaming, max_records draws from the first rows of a few files of {hub.name}, which is no fair "
                "sample of it. For one, leave streaming out"
            )
            yield from _take_turns(splits, limit, seed)
        else:
            yield from _draw(splits, limit, seed)


def _config_names(hub: HubDataset) -> Sequence[str | None]:
    """Returns all configs of a data set. Raises `InputError` if only the Hub could tell, and does not."""
    name = hub.name
    with reading_dataset(name):
        configs: list[str] = require("datasets", "hf").get_dataset_config_names(name, revision=hub.revision)
    # Without the Hub, `datasets` answers from its cache, and then always with this one name.
    if configs == ["default"] and not os.path.exists(name):
        from huggingface_hub import dataset_info

        try:
            dataset_info(name)
        except Exception as error:  # The client raises its own errors, and its HTTP library's.
            raise InputError(
                f"the Hub does not answer, so the configs of {name} are not known, and some could be left out. "
                'Name one, as in config="default" (--hf-config default)',
                path=name,
                reason="needs_option",
            ) from error
    return configs


@contextlib.contextmanager
def reading_dataset(name: str) -> Iterator[None]:
    """Turns the errors of `datasets`, which passes on those of every library beneath it, into `InputError`."""
    try:
        yield
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"the data set {name!r} cannot be read: {cause}. Check its name, config, split and revision",
            path=name,
            reason="unreadable",
        ) from error


def _draw(splits: list[Any], limit: int, seed: int) -> Iterator[Any]:
    import numpy as np

    drawn = np.random.RandomState(divmod(seed, 2**32)).permutation(sum(map(len, splits)))[:limit]
    for split in splits:
        yield from split_tables(split.select(drawn[(drawn >= 0) & (drawn < len(split))]))
        drawn = drawn - len(split)


def _take_turns(splits: list[Any], limit: int, seed: int) -> Iterator[Any]:
    rows = min(BATCH_ROWS, -(-limit // len(splits)))
    streams = [split.shuffle(seed=seed).with_format("arrow").iter(batch_size=rows) for split in splits]
    for table in itertools.chain.from_iterable(itertools.zip_longest(*streams)):
        if table is not None:
            yield table.slice(0, limit)
            limit -= len(table)
            if limit <= 0:
                return
