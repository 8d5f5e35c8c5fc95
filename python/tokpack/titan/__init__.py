"""For torchtitan, which is imported when `DataLoader` is first used."""

from typing import TYPE_CHECKING

from .._util.lazy import lazy_getattr

__all__ = ["DataLoader"]

if TYPE_CHECKING:
    from .dataloader import DataLoader
else:
    __getattr__ = lazy_getattr(__name__, {"DataLoader": "dataloader"})
