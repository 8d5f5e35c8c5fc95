"""Advice for those who treat a store as they would a `datasets.Dataset`, a data frame or an array."""

from typing import Any

import numpy as np

_SPLIT = "For a test set of a tenth, call train, test = data.split([0.9, 0.1])"
_SIZE = "len(data) counts the items"
_FIRST = "data[0] is the first item, and data.select(range(5)) is a view of the first five"
_INDEXING = "data[i] is one item, and data.select(indices) and data.filter(mask) are views of several"

FOR_A_MASK = "For the items where a mask is true, call data.filter(mask)"
FOR_INDICES = "For the items at several indices, call data.select(indices)"
SPLIT_KEYWORDS = {"test_size": _SPLIT, "train_size": _SPLIT, "random_state": "Pass it as seed"}
SAMPLE_KEYWORDS = {
    "frac": "Pass that share as the first argument, as in data.sample(0.1)",
    "n": "It takes a share, so for n items call data.sample(n / len(data))",
    "random_state": "Pass it as seed",
}
SHARED_ATTRIBUTES = {
    "train_test_split": _SPLIT,
    "shuffle": "A Loader shuffles. For a view in random order, call data.select(numpy.random.permutation(len(data)))",
    **dict.fromkeys(["num_rows", "shape"], _SIZE),
    **dict.fromkeys(["head", "take"], _FIRST),
    **dict.fromkeys(["iloc", "loc"], _INDEXING),
}
STORE_ATTRIBUTES = SHARED_ATTRIBUTES | {
    "map": "Its tokens cannot be changed. Map the records before you tokenize them, as with JsonlDataset(path).map(fn)",
    "add_column": "Call store.with_column(name, values)",
    "drop_duplicates": "Call store.filter(~store.duplicates())",
    "save_to_disk": "Call store.save(path)",
    "to_pandas": "Call store.to_hf().to_pandas()",
    "to_parquet": 'Call store.export(path, "parquet")',
    **dict.fromkeys(["column_names", "features"], "store.columns lists the kept fields"),
}


def is_mask(values: Any) -> bool:
    """Whether these are booleans, in a list or in an array of any library."""
    if isinstance(values, list):
        return bool(values) and isinstance(values[0], bool | np.bool_)
    return "bool" in str(getattr(values, "dtype", "")).lower()


def for_several_items(index: Any) -> str | None:
    """Returns the call that does what this index does in NumPy, if it is a mask or has several indices."""
    if is_mask(index):
        return FOR_A_MASK
    return FOR_INDICES if isinstance(index, list | range) or getattr(index, "ndim", 0) > 0 else None


def for_index_of_store(index: Any) -> str | None:
    if isinstance(index, str):
        return (
            "store[i] is a document's ids, and store.column(name) is a kept field. "
            "A store has no named splits, so make those with store.split([0.9, 0.1])"
        )
    if isinstance(index, tuple):
        return "For a part of one document, index twice, as in store[0][:10]"
    return for_several_items(index)


def for_index_of_records(index: Any) -> str | None:
    if isinstance(index, str):
        return f"For that field of each record, write [record[{index!r}] for record in data]"
    if isinstance(index, slice):
        return "For a range of the records, call data.select(range(start, stop))"
    return for_several_items(index)
