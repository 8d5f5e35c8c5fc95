"""Opens stores and other tools' token files, and works out which files belong together."""

import builtins
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from . import _hub, _native, _urls
from ._arguments import MOST_LENGTH, StrPath, choice, integer, optional_integer
from ._files import absolute, expand, is_store
from ._joining import joined
from ._store import TokenStore
from .errors import StoreError

TOKEN_EXTENSIONS = (".bin", ".npy", ".ds")
COMPANION_EXTENSIONS = (".csv.gz", ".ds.index", ".ds.metadata", ".ds.loss")
TOKENS_NAME, MASKS_NAME = "token_ids", "labels_mask"
# llm.c's files begin with 256 integers, of which the first says the type.
LLM_C_TYPES = {20240520: "uint16", 20240801: "uint32"}
LLM_C_HEADER_BYTES = 1024
CACHE_BYTES = 10_000_000_000


def open(
    path: StrPath | Iterable[StrPath],
    *,
    dtype: Any = None,
    eos_id: int | None = None,
    bos_id: int | None = None,
    boundaries: str = "auto",
    mmap: bool = True,
    cache_dir: StrPath | None = None,
    cache_bytes: int = CACHE_BYTES,
) -> TokenStore:
    """Opens a store or, in place and read-only, other tools' token files.

    Args:
        path: A store, a Megatron prefix, an OLMo-core or datatrove token file, or a flat array of ids.
            Several, as a folder, a glob or a list, follow in that order.
        dtype: The type of the ids in files that do not tell it.
        eos_id: Needed to scan for boundaries, and used for padding and `terminate`.
        bos_id: With it, a scan ends a document only at an EOS that BOS follows.
        boundaries: `"stored"`, `"scan"`, or `"auto"` for stored ones where there are any.
        mmap: False reads with system calls, for file systems on which mapping is slow or unsafe.
        cache_dir: For a store at an `s3://` or `gs://` URL, where the blocks that have been read are kept, up to
            `cache_bytes`. Ranks may share it. The default is `$XDG_CACHE_HOME/tokpack/blocks`.
    """
    choice("boundaries", boundaries, ("auto", "stored", "scan"))
    if dtype is not None and (np.dtype(dtype).kind not in "iu" or not np.dtype(dtype).isnative):
        raise ValueError(f"dtype must be a little-endian integer type, not {dtype!r}")
    places = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not places:
        raise ValueError("path is an empty list")
    special_ids = {
        name: optional_integer(name, given, most=MOST_LENGTH)
        for name, given in {"eos_id": eos_id, "bos_id": bos_id}.items()
        if given is not None
    }
    dtype_name = None if dtype is None else np.dtype(dtype).name
    found = [member for place in places for member in _find(place)]
    cache = absolute(cache_dir or _hub.cache_home() / "tokpack/blocks"), integer("cache_bytes", cache_bytes, least=1)
    try:
        return _open_found(found, dtype_name, special_ids, boundaries, bool(mmap), cache)
    except OSError as error:
        raise StoreError(str(error)) from None


def _open_found(
    found: list[str],
    dtype: str | None,
    special_ids: dict[str, Any],
    boundaries: str,
    mmap: bool,
    cache: tuple[str, int],
) -> TokenStore:
    parts = []
    for are_stores, group in itertools.groupby(found, _is_store_folder):
        if are_stores and boundaries == "scan":
            raise ValueError("a store is opened on its stored boundaries. verify() shows what a scan would find")
        if are_stores:
            stores = [_native.Documents.open_store(root, mmap, cache) for root in group]
            parts += [store.with_vocabulary(json.dumps(json.loads(store.vocabulary) | special_ids)) for store in stores]
        else:
            files = [_describe(file, dtype, boundaries) for file in group]
            parts.append(_native.Documents.open_files(files, json.dumps(special_ids), boundaries == "scan", mmap))
    native = parts[0] if len(parts) == 1 else joined([TokenStore(part, None) for part in parts])
    root = found[0] if len(found) == 1 and _is_store_folder(found[0]) else None
    return TokenStore(native, (_open_found, (found, dtype, special_ids, boundaries, mmap, cache)), root)


def _is_store_folder(found: str) -> bool:
    return _urls.is_url(found) or os.path.isdir(found)


def _find(place: StrPath) -> list[str]:
    """Store folders and token files."""
    if _urls.is_url(place):
        return [absolute(place)]
    # Megatron makes a folder of its prefix, for its caches.
    if os.path.exists(absolute(place) + ".idx"):
        return [absolute(place) + ".bin"]
    matches = expand(place)
    if not matches:
        raise StoreError(f"{os.fspath(place)}: there is no store, token file or Megatron prefix there. Check the path")
    if matches == [absolute(place)] and not os.path.isdir(matches[0]):
        if os.path.basename(matches[0]) == "manifest.json":
            return [os.path.dirname(matches[0])]
        return [_token_file(matches[0])]
    found = list(dict.fromkeys(member for match in matches for member in _members(match)))
    if not found:
        raise StoreError(f"{os.fspath(place)} holds no store and no .bin, .npy or .ds token files. Check the path")
    return found


def _members(path: str, descend: bool = True) -> Iterator[str]:
    if not os.path.isdir(path):
        file = _token_file(path)
        if file.endswith(TOKEN_EXTENSIONS) and MASKS_NAME not in os.path.basename(file):
            yield file
    elif is_store(path):
        yield path
    elif descend:
        for name in sorted(name for name in os.listdir(path) if not name.startswith(".")):
            yield from _members(os.path.join(path, name), descend=False)


def _token_file(path: str) -> str:
    """The file with the tokens, given it or one that describes it."""
    for extension, token_extension in zip(
        (".idx", *COMPANION_EXTENSIONS), (".bin", ".npy", ".ds", ".ds", ".ds"), strict=True
    ):
        if path.endswith(extension):
            return path.removesuffix(extension) + token_extension
    return path


def _describe(path: str, dtype: str | None, boundaries: str) -> "_native._TokenFile":
    """The tokens with their header's size, their type, the boundary file and the masks."""
    stem, extension = os.path.splitext(path)
    folder, name = os.path.split(path)
    stored, masks = {
        ".bin": (("megatron", stem + ".idx"), None),
        ".ds": (("datatrove", path + ".index"), path + ".loss"),
    }.get(extension, (("olmo", stem + ".csv.gz"), os.path.join(folder, name.replace(TOKENS_NAME, MASKS_NAME))))
    has_stored = os.path.exists(stored[1])
    if boundaries == "stored" and not has_stored:
        raise StoreError(f'{path} has no stored boundaries in {stored[1]}. Pass boundaries="scan" and eos_id')
    start, recorded = (0, None) if has_stored and extension != ".npy" else _header(path)
    if recorded and dtype not in (None, recorded):
        raise ValueError(f"{path} holds {recorded}, not {dtype}. Leave dtype out")
    if recorded == "bool":
        raise StoreError(f"{path} holds booleans, not token ids. Name the token file")
    mask_file = None
    if masks and masks != path and os.path.exists(masks):
        mask_file = masks, _header(masks)[0]
    return (path, start), recorded or dtype, stored if has_stored else None, mask_file


def _header(path: str) -> tuple[int, str | None]:
    """The size of a file's header, and the type that the header records."""
    with builtins.open(path, "rb") as file:
        head = file.read(12)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        array = load_array(path)
        if array.ndim != 1 or array.dtype.kind not in "iub" or not array.dtype.isnative:
            raise StoreError(
                f"{path} holds {array.dtype.str} of the shape {array.shape}. Save a flat array of integers"
            )
        return array.offset, array.dtype.name
    magic, _, count = np.frombuffer(head.ljust(12), "<u4").tolist()
    if (dtype := LLM_C_TYPES.get(magic)) and os.path.getsize(path) == LLM_C_HEADER_BYTES + count * np.dtype(
        dtype
    ).itemsize:
        return LLM_C_HEADER_BYTES, dtype
    return 0, None


def load_array(path: StrPath) -> np.memmap[Any, Any]:
    """Maps a true `.npy` file. One that holds objects is refused, and never unpickled."""
    try:
        # It has no types before NumPy 2.4.
        return np.lib.format.open_memmap(path, mode="r")  # type: ignore[no-untyped-call, no-any-return, unused-ignore]
    except Exception as error:  # A damaged header raises whatever Python's parser makes of it.
        raise StoreError(f"{os.fspath(path)} is not a plain NumPy array ({error}). Save it as integers") from None
