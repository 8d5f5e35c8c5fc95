"""For Lightning, which is imported when `DataModule` is first used."""

from typing import TYPE_CHECKING, Any

__all__ = ["DataModule"]

if TYPE_CHECKING:
    from .datamodule import DataModule
else:

    def __getattr__(name: str) -> Any:
        if name != "DataModule":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .datamodule import DataModule

        return DataModule
