"""Finds the stores and token files that a URL stands for, by the rules that hold for a path."""

import posixpath
import re

from .. import _native
from .._util.storage import GLOB, Location, ObjectUrl, Url, size_of
from ..errors import StoreError
from .token_files import TOKEN_EXTENSIONS, holds_tokens, token_file

# An object that makes its folder a store, finished or not.
OF_A_STORE = re.compile(r"(?P<store>.*?)/(manifest\.json|unfinished/[^/]+/job\.json)", re.DOTALL)


def find(url: Url) -> list[Location]:
    """Returns them in order. It lists the bucket only as a last resort, since a reader may not be allowed to."""
    if posixpath.basename(url) == "manifest.json":
        return [Url(posixpath.dirname(url))]
    found = _named_by(url) or _listed_under(url)
    folders = {posixpath.dirname(each) for each in found if isinstance(each, ObjectUrl) and _is_of_a_folder(each)}
    for folder in sorted(folders):
        _refuse_unfinished(folder)
    # Opening it as a store says what is missing.
    return [*found] or [url]


def _named_by(url: Url) -> list[Url]:
    """Returns the one store, token file or Megatron pair that has this name."""
    file = ObjectUrl(token_file(url))
    if file.endswith(TOKEN_EXTENSIONS) and size_of(file) is not None:
        return [file]
    if size_of(Url(f"{url}/manifest.json")) is not None:
        return [url]
    if size_of(Url(f"{url}.idx")) is not None:
        return [ObjectUrl(f"{url}.bin")]
    return []


def _listed_under(url: Url) -> list[Url]:
    """Returns what a glob matches, and what lies directly in a folder."""
    objects, has_nothing_under_it = url.objects()
    if has_nothing_under_it:
        return [] if size_of(url) is None else [ObjectUrl(url)]
    stores = {match["store"] for match in map(OF_A_STORE.fullmatch, objects) if match}
    found: dict[Url, None] = {}
    for each in objects:
        if store := _store_around(each, stores):
            found[Url(store)] = None
        elif holds_tokens(token_file(each)):
            found[ObjectUrl(token_file(each))] = None
    members = [each for each in found if "/**" in url or each.count("/") <= url.count("/") + 1]
    if not members and (objects or GLOB.search(url)):
        raise StoreError(
            f"{url} holds no store's manifest.json and no .bin, .npy or .ds token files. Check the URL",
            path=url,
            reason="not_found",
        )
    return members


def _store_around(url: str, stores: set[str]) -> str | None:
    parts = url.split("/")
    folders = ("/".join(parts[:depth]) for depth in range(len(parts)))
    return next((folder for folder in folders if folder in stores), None)


def _is_of_a_folder(file: Url) -> bool:
    """Whether it may be one of an export's many files. Megatron's pair is whole once it has its index."""
    return file.endswith((".npy", ".ds")) and not file.is_on_the_web


def _refuse_unfinished(folder: str) -> None:
    if size_of(Url(f"{folder}/{_native.UNFINISHED_MARK}")) is not None:
        raise StoreError(
            f"{folder} is an export that has not been finished. Run the export again", path=folder, reason="unfinished"
        )
