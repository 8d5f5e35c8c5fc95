"""For Lightning, which is imported when `DataModule` is first used."""

from typing import TYPE_CHECKING

from .._util.lazy import lazy_getattr

__all__ = ["DataModule"]

if TYPE_CHECKING:
    from .datamodule import DataModule
else:
    __getattr__ = lazy_getattr(__name__, {"DataModule": "datamodule"})
