"""For torchtitan, which is imported when `DataLoader` is first used."""

from typing import TYPE_CHECKING, Any

__all__ = ["DataLoader"]

if TYPE_CHECKING:
    from .dataloader import DataLoader
else:

    def __getattr__(name: str) -> Any:
        if name != "DataLoader":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .dataloader import DataLoader

        return DataLoader
