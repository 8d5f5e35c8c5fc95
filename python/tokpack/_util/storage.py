"""Where things are: on a file system, or in object storage."""

import fnmatch
import os
import re
import sys
from pathlib import Path

from .. import _native
from ..errors import ArgumentError, StoreError
from ..options import StrPath
from .arguments import unicode_text

URL = re.compile(r"(?P<scheme>[a-z][a-z0-9+]*)://(?P<host>[^/]*)(?P<key>.*)", re.DOTALL | re.IGNORECASE)
# `pathlib` drops one of a URL's two slashes.
URL_AS_A_PATH = re.compile(r"(s3|gs|https?):/(?!/)", re.IGNORECASE)
URL_WITHIN_A_PATH = re.compile(r".*?/(s3|gs):(?=/)", re.DOTALL | re.IGNORECASE)
# A shard's file or prefix, or a tokenizer's folder, as a store names them.
WITHIN_A_STORE = re.compile(
    r"(?P<store>.*)/((tokens|masks|origins|skipped|(token-)?columns|groups|checksums)/\d{6,}-[0-9a-f]{16}(\.\w+)?"
    r"|tokenizer/[0-9a-f]{16}(/.*)?)",
    re.DOTALL,
)
HOST = re.compile(r"([^:@]*|\[[\w:]*\])(:\d+)?")
GLOB = re.compile(r"[*?[]")
BUCKET_SCHEMES = ("s3", "gs")
WEB_SCHEMES = ("https", "http")

_native.set_profile_command([sys.executable or "python3", str(Path(__file__).with_name("aws_profile.py"))])


class Url(str):
    """The address of an object or a prefix, which `locate` has checked."""

    @property
    def is_on_the_web(self) -> bool:
        """Whether it is one file of a web server, which can be neither listed nor written."""
        return self.partition(":")[0] in WEB_SCHEMES

    def objects(self) -> tuple[list[str], bool]:
        """Returns what it stands for, in sorted order and without hidden objects, and whether it names one object."""
        if self.is_on_the_web:
            return [str(self)], True
        parts = self.split("/")
        # The scheme, an empty part and the bucket come first.
        patterns = (depth for depth, part in enumerate(parts) if depth > 2 and GLOB.search(part))
        fixed = next(patterns, len(parts))
        # As on a disk, something that has this very name goes before what the name matches.
        if fixed < len(parts) and (names_in(self) or size_of(self) is not None):
            fixed = len(parts)
        found = [each.split("/") for each in _native.list_objects("/".join(parts[:fixed]))]
        # A console's "Create folder" leaves an empty object with the folder's name.
        folders = {tuple(each[:depth]) for each in found for depth in range(fixed, len(each))}
        found = [each for each in found if tuple(each) not in folders]
        visible = (each for each in found if not any(part.startswith(".") for part in each[fixed:]))
        matches = ["/".join(each) for each in sorted(visible) if _matches(each[fixed:], parts[fixed:])]
        if matches or fixed < len(parts):
            return matches, False
        return [str(self)], True


class ObjectUrl(Url):
    """A URL that is known to name one object, and no prefix."""


Location = Path | Url


def locate(path: StrPath) -> Location:
    """Returns a URL as a `Url`, and anything else as an absolute `Path`."""
    # Asked for its path, an object of `cloudpathlib` would download itself.
    text = str(path) if isinstance(path, os.PathLike) and URL.match(str(path)) else os.fspath(path)
    if scheme := URL_AS_A_PATH.match(text):
        text = f"{scheme[0]}/{text[scheme.end() :]}"
    parts = URL.match(text)
    if parts is None:
        if (folder := URL_WITHIN_A_PATH.match(text)) and not os.path.isdir(folder[0]):
            raise ArgumentError(f"{text} looks like a URL that was made into a path. Pass the URL itself, as a string")
        return Path(absolute(text))
    name = parts["scheme"].lower()
    # The messages leave the URL out, in case it holds a secret.
    if name not in BUCKET_SCHEMES + WEB_SCHEMES:
        raise ArgumentError(f"URLs that begin with {name}:// are not read. Use s3://, gs:// or https://")
    url = Url(name + text[len(name) :].rstrip("/"))
    if not HOST.fullmatch(parts["host"]) or (url.is_on_the_web and "?" in url):
        raise ArgumentError(
            "a URL with a password or a query would end up in the store. Pass credentials in the environment"
        )
    unicode_text("a URL", url)
    return url


def on_disk(name: str, path: StrPath) -> Path:
    """Returns the absolute path of something that cannot be in object storage. `name` says what it is."""
    location = locate(path)
    if isinstance(location, Url):
        raise ArgumentError(f"{name} must be on a file system, not in object storage")
    return location


def destination(name: str, path: StrPath) -> Location:
    """Returns where something is to be written. `name` says what it is."""
    location = locate(path)
    if isinstance(location, Url) and location.is_on_the_web:
        raise ArgumentError(f"{name} cannot be an https:// URL. Use s3:// or gs://")
    within = WITHIN_A_STORE.fullmatch(location if isinstance(location, Url) else os.path.realpath(location))
    if within and size_of(locate(f"{within['store']}/manifest.json")) is not None:
        raise StoreError(
            f"{location} is a part of the store {within['store']}, so it is left alone. Name a path outside of that",
            path=location,
            reason="exists",
        )
    return location


def size_of(file: Location) -> int | None:
    """Returns the size of a file or an object, or None if there is none."""
    if isinstance(file, Url):
        return _native.object_size(file)
    return file.stat().st_size if file.exists() and not file.is_dir() else None


def first_bytes(file: Location, count: int) -> bytes:
    """Returns up to that many bytes from the start of a file or an object."""
    if isinstance(file, Url):
        return _native.first_bytes(file, count) or b""
    with open(file, "rb") as opened:
        return opened.read(count)


def names_in(folder: Location) -> list[str] | None:
    """Returns the names directly in a folder or under a prefix, in sorted order, or None if it is neither."""
    if isinstance(folder, Url):
        return sorted(_native.list_names(folder)) or None
    return sorted(os.listdir(folder)) if folder.is_dir() else None


def may_be_store(location: Location) -> bool:
    """Whether it is a folder, or a URL that may be a prefix."""
    return not isinstance(location, ObjectUrl) if isinstance(location, Url) else os.path.isdir(location)


def absolute(path: StrPath) -> str:
    """Returns a path on disk from the root, with `~` expanded and links left as they are."""
    return os.path.abspath(os.path.expanduser(path))


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()


def cache_folder() -> Path:
    return cache_home() / "tokpack"


def _matches(parts: list[str], patterns: list[str]) -> bool:
    """Whether a key matches a glob. As for a folder, whatever lies under a match counts too."""
    if not patterns or not parts:
        return not patterns
    if patterns[0] == "**":
        return _matches(parts, patterns[1:]) or _matches(parts[1:], patterns)
    return fnmatch.fnmatchcase(parts[0], patterns[0]) and _matches(parts[1:], patterns[1:])
