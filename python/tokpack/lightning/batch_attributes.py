"""A batch that keeps its attributes on the way to `training_step`.

Lightning's precision plugins, and DDP on a GPU, rebuild a dict as `type(batch)(items)`. Only its keys pass through
that unchanged, so the first key carries the attributes.
"""

from collections.abc import Mapping
from typing import Any

from .. import Batch


class _Key(str):
    attributes: dict[str, Any]


class _BatchWithAttributes(Batch):
    def __init__(self, items: Any = ()) -> None:
        super().__init__(items)
        for key in self:
            if isinstance(key, _Key):
                vars(self).update(key.attributes)


def with_attributes(batch: Batch, fields: Mapping[str, Any]) -> Batch:
    """Returns a batch with these fields and the attributes of `batch`."""
    (first_name, first_value), *others = fields.items()
    key = _Key(first_name)
    key.attributes = vars(batch)
    return _BatchWithAttributes([(key, first_value), *others])
