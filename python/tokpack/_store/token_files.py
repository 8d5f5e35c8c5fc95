"""Other tools' token files: which belong together, and what their headers say."""

import io
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .. import _native
from .._tokenize.files import is_store
from .._tokenize.folders import DATA_FILE, STORE_FILE
from .._util.storage import Location, first_bytes, locate, size_of
from ..errors import ArgumentError, StoreError
from ..options import StrPath

TOKEN_EXTENSIONS = (".bin", ".npy", ".ds")
# The extension of a file that describes tokens, and that of the tokens.
COMPANIONS = {".idx": ".bin", ".csv.gz": ".npy", ".ds.index": ".ds", ".ds.metadata": ".ds", ".ds.loss": ".ds"}
# An array's loss masks are in the file whose name has one of the second words in place of one of the first.
TOKENS_NAMES = ("token_ids", "input_ids")
MASKS_NAMES = ("labels_mask", "label_mask", "loss_mask")
# llm.c's files begin with 256 integers, of which the first says the type.
LLM_C_TYPES = {20240520: "uint16", 20240801: "uint32"}
LLM_C_HEADER_BYTES = 1024
# NumPy refuses a header of over 10,000 bytes.
LONGEST_HEADER = 10_240


def members(path: str, descend: bool = True) -> Iterator[str]:
    """Yields the store or token file at `path`, or those directly inside it."""
    if not os.path.isdir(path):
        if holds_tokens(file := token_file(path)):
            yield file
    elif is_store(path):
        yield path
    elif descend:
        for name in sorted(name for name in os.listdir(path) if not name.startswith(".")):
            yield from members(os.path.join(path, name), descend=False)


def holds_tokens(path: str) -> bool:
    """Whether a file that nobody has named is taken for tokens."""
    return path.endswith(TOKEN_EXTENSIONS) and not any(name in os.path.basename(path) for name in MASKS_NAMES)


def token_file(path: str) -> str:
    """Returns the file with the tokens, given it or one that describes it."""
    for extension, token_extension in COMPANIONS.items():
        if path.endswith(extension):
            return path.removesuffix(extension) + token_extension
    return path


def describe(file: Location, dtype: str | None, boundaries: str) -> "_native._TokenFile":
    """Returns the tokens with their header's size, their type, the boundary file and the masks."""
    path = str(file)
    stem, extension = os.path.splitext(path)
    if extension == ".bin":
        stored = "megatron", stem + ".idx"
        masks = None
        _refuse_shard_with_masks(stem)
    elif extension == ".ds":
        stored = "datatrove", path + ".index"
        masks = path + ".loss"
    else:
        stored = "olmo", stem + ".csv.gz"
        masks = _file_beside(path, MASKS_NAMES)
        if not masks and (labels := _file_beside(path, ["labels"])):
            raise StoreError(
                f"{path} has its labels in {labels}, which would be lost. Save labels != -100 beside it, with "
                '"label_mask" in place of "labels" in the name, and open the file of ids',
                path=path,
                reason="unsupported",
            )
    has_stored = size_of(locate(stored[1])) is not None
    if boundaries == "stored" and not has_stored:
        raise StoreError(
            f'{path} has no stored boundaries in {stored[1]}. Pass boundaries="scan" and eos_id',
            path=path,
            reason="needs_option",
        )
    start, recorded = (0, None) if has_stored and extension != ".npy" else _header(file)
    if recorded and dtype not in (None, recorded):
        raise ArgumentError(f"{path} holds {recorded}, not {dtype}. Leave dtype out")
    if recorded == "bool":
        raise StoreError(f"{path} holds booleans, not token ids. Name the token file", path=path, reason="unsupported")
    if DATA_FILE.search(path) and not (has_stored or recorded or dtype):
        raise StoreError(
            f"{path} is a file of records, and not of token ids. Make a store of it with tokenize",
            path=path,
            reason="needs_option",
        )
    mask_file = None
    if masks and size_of(locate(masks)) is not None:
        mask_file = masks, _header(locate(masks))[0]
    return (path, start), recorded or dtype, stored if has_stored else None, mask_file


def _file_beside(path: str, words: Iterable[str]) -> str | None:
    """Returns the file whose name has one of `words` in place of that for the ids, if there is one."""
    folder, name = os.path.split(path)
    names = (name.replace(own, word) for own in TOKENS_NAMES if own in name for word in words)
    return next((file for each in names if size_of(locate(file := os.path.join(folder, each))) is not None), None)


def _refuse_shard_with_masks(prefix: str) -> None:
    """Raises `StoreError` for the Megatron files within a store of chats, which lack its loss masks."""
    folder, name = os.path.split(prefix)
    root = os.path.dirname(folder)
    if STORE_FILE.search(f"{prefix}.idx") and size_of(locate(f"{root}/masks/{name}.mask")) is not None:
        raise StoreError(
            f"{prefix}.bin is a part of a store, and has none of its loss masks. Open {root}",
            path=f"{prefix}.bin",
            reason="unsupported",
        )


def _header(file: Location) -> tuple[int, str | None]:
    """Returns the size of a file's header, and the type that the header records."""
    head = first_bytes(file, LONGEST_HEADER)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _numpy_header(file, head)
    magic, _, count = np.frombuffer(head[:12].ljust(12), "<u4").tolist()
    dtype = LLM_C_TYPES.get(magic)
    if dtype and size_of(file) == LLM_C_HEADER_BYTES + count * np.dtype(dtype).itemsize:
        return LLM_C_HEADER_BYTES, dtype
    return 0, None


def _numpy_header(file: Location, head: bytes) -> tuple[int, str]:
    npy: Any = np.lib.format
    stream = io.BytesIO(head)
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read(stream)
    except Exception as error:  # A damaged header raises whatever Python's parser makes of it.
        raise _not_an_array(file, error) from None
    if dtype.hasobject:
        raise _not_an_array(file, "it holds objects")
    if len(shape) != 1 or dtype.kind not in "iub" or not dtype.isnative:
        raise StoreError(
            f"{file} holds {dtype.str} of the shape {shape}. Save a flat array of integers",
            path=file,
            reason="unsupported",
        )
    if (size_of(file) or 0) < stream.tell() + shape[0] * dtype.itemsize:
        raise _not_an_array(file, f"it is too short for the {shape[0]:,} items in its header")
    return stream.tell(), dtype.name


def _not_an_array(path: StrPath, cause: object) -> StoreError:
    message = f"{os.fspath(path)} is not a plain NumPy array ({cause}). Save it as integers"
    return StoreError(message, path=path, reason="unsupported")


def load_array(path: StrPath) -> np.memmap[Any, Any]:
    """Maps a true `.npy` file. One that holds objects is refused, and never unpickled."""
    try:
        # It has no types before NumPy 2.4.
        return np.lib.format.open_memmap(path, mode="r")  # type: ignore[no-untyped-call, no-any-return, unused-ignore]
    except Exception as error:  # A damaged header raises whatever Python's parser makes of it.
        raise _not_an_array(path, error) from None
