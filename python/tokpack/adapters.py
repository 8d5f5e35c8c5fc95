"""All that an adapter for a trainer needs beyond `Loader` and `Batch`. `docs/adapters.md` has a worked example."""

from ._load.feed import Feed
from ._load.order import StageShape
from ._pack.batch_rows import BatchRows, BatchStyle
from ._state.stateful import Stateful

__all__ = ["BatchRows", "BatchStyle", "Feed", "StageShape", "Stateful"]
