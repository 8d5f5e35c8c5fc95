"""Runs a layer that takes no bounds, such as a convolution or a scan, on the documents of a joined row."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._pack.batch_rows import BOUNDARY_FIELDS
from .._util.arguments import require
from .._util.tensors import is_tensor
from .attention import DocumentMask
from .layout import Layout


class _ByGroup(NamedTuple):
    """A layer's further output for each group, such as the keys that it chose, on its way to a later layer."""

    values: list[Any]


def run_by_groups(forward: Callable[..., Any], layout: Layout, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Calls `forward` on each group of documents as on a padded batch, and returns the result for the joined row."""
    keywords = {name: each for name, each in keywords.items() if name not in BOUNDARY_FIELDS}
    calls = zip(_for_each_group(arguments, layout), _for_each_group(keywords, layout), strict=True)
    results = [forward(*own_arguments, **own_keywords) for own_arguments, own_keywords in calls]
    if is_tensor(results[0]):
        return layout.merge_groups(results)
    states, *others = zip(*results, strict=True)
    return layout.merge_groups(list(states)), *(None if each[0] is None else _ByGroup(list(each)) for each in others)


def _for_each_group(value: Any, layout: Layout) -> list[Any]:
    """Returns an argument as each group gets it."""
    if isinstance(value, _ByGroup):
        return value.values
    if isinstance(value, DocumentMask):
        return [value.of_group(group) for group in layout.groups]
    if is_tensor(value) and _counts_tokens(value, layout):
        counts = require("torch", "torch").arange(layout.groups[0].length + 1, device=value.device)
        return [counts[: group.length + 1].repeat(len(group.documents), 1) for group in layout.groups]
    if is_tensor(value):
        # Rotary tables may have further axes in front.
        for axis in range(value.ndim - 1):
            if value.shape[axis : axis + 2] == (1, layout.tokens):
                return layout.split_into_groups(value, axis)
    elif type(value) is tuple and value:
        return list(zip(*(_for_each_group(each, layout) for each in value), strict=True))
    elif type(value) is dict and value:
        return [dict(zip(value, each, strict=True)) for each in _for_each_group(tuple(value.values()), layout)]
    return [value] * len(layout.groups)


def _counts_tokens(tensor: Any, layout: Layout) -> bool:
    """Returns whether this is sparse attention's mask, which counts the tokens before each one, and then all."""
    return not tensor.is_floating_point() and tensor.ndim in (1, 2) and tensor.shape[-1] > layout.tokens
