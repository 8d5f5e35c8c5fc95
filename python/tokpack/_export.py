"""Writes documents in other tools' formats."""

import gzip
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from . import _arrow, _native
from ._arguments import choice, integer, require
from ._arrays import Int64Array
from ._dataset import PackedDataset
from ._publishing import published, sync
from ._store import TokenStore
from .errors import StoreError, TokenLossWarning

PART_BYTES = 1 << 30
MEGATRON_TYPES = ("uint8", "int8", "uint16", "int16", "int32", "int64")
EXPORTED_FILE = re.compile(r"(token_ids|labels_mask)_part_\d+\.(npy|csv\.gz)|\d+_unshuffled\.ds(\.\w+)?|tokenizer")


def export(store: TokenStore, path: Path, format: str, overwrite: bool, **options: Any) -> list[str]:
    write = WRITERS[choice("format", format, WRITERS)]
    if not store.counts["tokens"]:
        raise StoreError("there are no tokens to export")
    for target in _pair(path) if format == "megatron" else [path]:
        _check_free(target, overwrite, is_folder=format in ("olmo", "datatrove"))
    return [str(file) for file in write(store, path, **options)]


def _check_free(path: Path, overwrite: bool, is_folder: bool) -> None:
    if not path.exists() or (is_folder and path.is_dir() and not any(path.iterdir())):
        return
    if path.is_dir() != is_folder or (
        is_folder and not all(EXPORTED_FILE.fullmatch(file.name) for file in path.iterdir())
    ):
        raise StoreError(f"{path} exists and is not such an export, so it is left alone. Name another path")
    if not overwrite:
        raise StoreError(f"{path} exists. Pass overwrite=True (--overwrite) to replace it")


def _pair(prefix: Path) -> list[Path]:
    return [Path(f"{prefix}.bin"), Path(f"{prefix}.idx")]


def _dtype(store: TokenStore, given: Any, allowed: tuple[str, ...], usual: Callable[[int], str]) -> str:
    """`usual` is the type that the reader expects for a vocabulary of some size."""
    if given is not None:
        return choice("dtype", np.dtype(given).name, allowed)
    return usual(store.vocab_size or store.verify()["highest_id"] + 1)


def megatron_dtype(vocab_size: int) -> str:
    return "uint16" if vocab_size < 65_500 else "int32"


def write_pair(store: TokenStore, prefix: Path, dtype: str, marks: Int64Array | None = None) -> list[Path]:
    """`marks` groups the store's documents, as sequences, into Megatron's documents."""
    tokens, index = _pair(prefix)
    # An old index must never stand beside new tokens.
    with published(index) as index_draft, published(tokens, outdated=index) as tokens_draft:
        _native.write_index(index_draft, dtype, store.lengths, marks)
        _native.write_tokens(store._native, dtype, tokens_draft, None)
        sync(index_draft)
    if (prefix / "cache").exists():
        warnings.warn(
            f"Megatron would reuse the indices in {prefix / 'cache'} for the new tokens. Delete them", stacklevel=5
        )
    return [tokens, index]


def _megatron(store: TokenStore, prefix: Path, *, dtype: Any = None) -> list[Path]:
    if store.has_loss_masks:
        message = "Megatron's files hold no loss masks, so every token would be trained. The format bridge keeps them"
        warnings.warn(message, TokenLossWarning, stacklevel=4)
    return write_pair(store, prefix, _dtype(store, dtype, MEGATRON_TYPES, megatron_dtype))


def _parts(store: TokenStore, dtype: str, part_bytes: int) -> Iterator[TokenStore]:
    """Whole documents, up to `part_bytes` at a time. Readers choke on empty ones, which hold nothing to lose."""
    kept = np.flatnonzero(store.lengths)
    for stretch in _arrow.stretches(
        store.lengths[kept], integer("part_bytes", part_bytes, least=1) // np.dtype(dtype).itemsize
    ):
        yield store.select(kept[stretch])


def _write_folder(store: TokenStore, path: Path, write: Callable[[Path], None]) -> list[Path]:
    with published(path) as draft:
        draft.mkdir()
        write(draft)
        for name, content in store._tokenizer_files().items():
            (draft / "tokenizer" / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / "tokenizer" / name).write_bytes(content)
    return sorted(path.iterdir())


def _olmo(store: TokenStore, path: Path, *, dtype: Any = None, part_bytes: int = PART_BYTES) -> list[Path]:
    kind = _dtype(store, dtype, ("uint8", "uint16", "uint32", "uint64"), lambda size: np.min_scalar_type(size - 1).name)

    def write(folder: Path) -> None:
        for number, part in enumerate(_parts(store, kind, part_bytes)):
            masks = folder / f"labels_mask_part_{number:04}.npy" if store.has_loss_masks else None
            _native.write_tokens(part._native, kind, folder / f"token_ids_part_{number:04}.npy", masks)
            spans = itertools.pairwise([0, *part.lengths.cumsum().tolist()])
            lines = "".join(f"{start},{end}\n" for start, end in spans)
            (folder / f"token_ids_part_{number:04}.csv.gz").write_bytes(gzip.compress(lines.encode(), 1, mtime=0))

    return _write_folder(store, path, write)


def _datatrove(
    store: TokenStore, path: Path, *, dtype: Any = None, part_bytes: int = PART_BYTES, tokenizer_name: str | None = None
) -> list[Path]:
    kind = _dtype(store, dtype, ("uint16", "uint32"), lambda size: "uint16" if size <= 65_536 else "uint32")
    if tokenizer_name is None and not store._tokenizer_files():
        raise ValueError(
            "nanotron loads the tokenizer that the files name, and these documents have none. Pass tokenizer_name"
        )
    if store.has_loss_masks:
        warnings.warn(
            "the loss masks go into .ds.loss files, which nanotron does not read", TokenLossWarning, stacklevel=4
        )

    def write(folder: Path) -> None:
        for number, part in enumerate(_parts(store, kind, part_bytes)):
            file, ends = f"{folder}/{number:05}_unshuffled.ds", part.lengths.cumsum()
            _native.write_tokens(part._native, kind, file, f"{file}.loss" if store.has_loss_masks else None)
            Path(f"{file}.index").write_bytes(ends.tobytes())
            name = tokenizer_name or path / "tokenizer"
            Path(f"{file}.metadata").write_text(
                f"{name}|{np.dtype(kind).itemsize}\n{ends[-1]}\n{ends[-1] / 1e6:.2f} MT"
            )

    return _write_folder(store, path, write)


def _write_parquet(path: Path, batches: Iterable[Any]) -> list[Path]:
    first, rest = next(batches := iter(batches), None), batches
    if first is None:
        raise StoreError("no row has anything to train on")
    with (
        published(path) as draft,
        require("pyarrow.parquet", "hf").ParquetWriter(draft, first.schema, compression="zstd") as writer,
    ):
        for batch in itertools.chain([first], rest):
            writer.write_batch(batch)
    return [path]


def _parquet(store: TokenStore, path: Path, *, seq_len: int | None = None, **options: Any) -> list[Path]:
    if seq_len is None and options:
        raise ValueError(f"{', '.join(options)} would have no effect without seq_len")
    if seq_len is None:
        return _write_parquet(path, _arrow.document_batches(store))
    return _write_parquet(path, _arrow.packed_batches(PackedDataset(store, seq_len, **options)))


def _bridge(store: TokenStore, path: Path, *, seq_len: int | None = None, **options: Any) -> list[Path]:
    if seq_len is None or "align" in options:
        raise ValueError("the format bridge needs seq_len (--seq-len), and takes no align")
    return _write_parquet(path, _arrow.bridge_batches(store, seq_len, **options))


WRITERS: dict[str, Callable[..., list[Path]]] = {
    "megatron": _megatron,
    "olmo": _olmo,
    "datatrove": _datatrove,
    "parquet": _parquet,
    "bridge": _bridge,
}
