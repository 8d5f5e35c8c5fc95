"""Which part of the files each reader of a stream takes. A reader is one worker of one rank."""

from collections.abc import Sequence

Share = tuple[str, int, int]
"""A file, and which of how many parts of it."""


def shares_of(paths: Sequence[str], reader: int, readers: int) -> list[Share]:
    """Deals files out whole as far as they go round. Each of the rest is shared by all readers."""
    dealt = len(paths) // readers * readers
    whole = [(path, 0, 1) for path in paths[reader:dealt:readers]]
    parts = [(path, (reader + number) % readers, readers) for number, path in enumerate(paths[dealt:])]
    return whole + parts
