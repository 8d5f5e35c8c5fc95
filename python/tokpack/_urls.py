"""Places in object storage."""

import fnmatch
import os
import re

from . import _native
from ._arguments import StrPath

URL = re.compile(r"(?P<scheme>[a-z][a-z0-9+]*)://(?P<host>[^/]*)(?P<key>.*)", re.DOTALL)
SCHEMES = ("s3", "gs", "https", "http")


def is_url(place: StrPath) -> bool:
    return isinstance(place, str) and bool(URL.match(place))


def checked(url: str) -> str:
    """The messages leave the URL out, in case it holds a secret."""
    parts = URL.match(url)
    if not parts or parts["scheme"] not in SCHEMES:
        raise ValueError(f"URLs that begin with {url.partition(':')[0]}:// are not read. Use s3://, gs:// or https://")
    if not re.fullmatch(r"([^:@]*|\[[\w:]*\])(:\d+)?", parts["host"]) or (url.startswith("http") and "?" in url):
        raise ValueError(
            "a URL with a password or a query would end up in the store. Pass credentials in the environment"
        )
    return url.rstrip("/")


def objects(url: str) -> tuple[list[str], bool]:
    """What a URL stands for, in sorted order and without hidden objects, and whether it names one object."""
    if url.startswith("http"):
        return [url], True
    parts = url.split("/")
    fixed = next((at for at, part in enumerate(parts) if at > 2 and re.search(r"[*?[]", part)), len(parts))
    found = [each.split("/") for each in _native.list_objects("/".join(parts[:fixed]))]
    # A console's "Create folder" leaves an empty object with the folder's name.
    folders = {tuple(each[:depth]) for each in found for depth in range(fixed, len(each))}
    found = [each for each in found if tuple(each) not in folders]
    visible = (each for each in found if not any(part.startswith(".") for part in each[fixed:]))
    matches = ["/".join(each) for each in sorted(visible) if _matches(each[fixed:], parts[fixed:])]
    return (matches, False) if matches or fixed < len(parts) else ([url], True)


def _matches(parts: list[str], patterns: list[str]) -> bool:
    """As for a folder, whatever lies under a match counts too."""
    if not patterns or not parts:
        return not patterns
    if patterns[0] == "**":
        return _matches(parts, patterns[1:]) or _matches(parts[1:], patterns)
    return fnmatch.fnmatchcase(parts[0], patterns[0]) and _matches(parts[1:], patterns[1:])


def read_folder(url: str) -> dict[str, bytes]:
    return {os.path.relpath(each, url): _native.read_object(each) for each in _native.list_objects(url)}
