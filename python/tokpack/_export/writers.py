"""Writes documents in other tools' formats."""

import gzip
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from .. import _native
from .._pack.dataset import PackedDataset
from .._pack.overflow import count_prompts
from .._store.pairs import bad_answers
from .._store.store import TokenStore
from .._util.arguments import choice, unicode_text
from .._util.arrays import Int64Array, dtype_of
from .._util.atomic import atomic_write, draft_folder
from .._util.definitions import definitions, resolve_options
from .._util.notices import warn
from .._util.storage import Location, Url, locate, on_disk
from .._util.threads import map_ahead
from ..errors import ArgumentError, ArgumentTypeError, StoreError, TokenLossWarning
from ..options import ExportFormat, FillOptions, PackOptions, WriteOptions
from . import arrow, datasets, fine_tuning, places
from .places import Place

MegatronType = Literal["uint8", "int8", "uint16", "int16", "int32", "int64"]
OlmoType = Literal["uint8", "uint16", "uint32", "uint64"]
DatatroveType = Literal["uint16", "uint32"]
LINES_AT_ONCE = 50_000

Options = Mapping[str, Any]


class Writer(NamedTuple):
    """A format's function, and the options that it takes."""

    write: Callable[[TokenStore, Place, Options], list[Location]]
    takes: tuple[str, ...]
    writes: Literal["file", "pair", "folder", "table folder"] = "file"


def export(store: TokenStore, path: Location, format: str, overwrite: bool, options: Options) -> list[str]:
    writer = WRITERS[choice("format", format, ExportFormat)]
    options = {name: value for name, value in options.items() if value is not None or name in writer.takes}
    if unused := [name for name in options if name not in writer.takes]:
        raise ArgumentTypeError(f"the format {format} takes no {', '.join(unused)}. Leave it out")
    _refuse_preferences(store, format, options)
    if not store.counts["tokens"]:
        raise StoreError("there are no tokens to export", path=store.path, reason="no_documents")
    match writer.writes:
        case "file":
            place = places.for_a_file(path, overwrite)
        case "pair":
            place = places.for_a_pair(path, overwrite)
        case "folder":
            place = places.for_a_folder(path, overwrite, store._tokenizer_files())
        case "table folder":
            place = places.for_a_table_folder(on_disk(f"an export for {format}", path), overwrite)
    store._native.check_older_shards()
    return [str(file) for file in writer.write(store, place, options)]


def _refuse_preferences(store: TokenStore, format: str, options: Options) -> None:
    """Raises `ValueError` if a reader of the export could not tell the bad answers from the good ones."""
    if store.has_pairs:
        raise ArgumentError(
            f"the format {format} would part the pairs, and its reader would train on the rejected sides. "
            "For a table with a pair in each row, use store.to_hf()"
        )
    if format != "parquet" and bad_answers(store._native):
        raise ArgumentError(
            f"the format {format} has no labels, so its reader would train on the bad answers. "
            'Export to parquet, or only the good ones: store.filter(store.column("label"))'
        )
    if options.get("share_prefix"):
        raise ArgumentError(f"the format {format} has no place for the mask that share_prefix needs. Leave it out")


def _dtype(store: TokenStore, options: Options, allowed: Any, usual: Callable[[int], str]) -> str:
    """Returns the type of the ids. `usual` gives the one that the reader expects for a vocabulary of some size."""
    if options.get("dtype") is not None:
        return choice("dtype", dtype_of(options["dtype"]).name, allowed)
    return usual(store.vocab_size or store.verify()["highest_id"] + 1)


def write_pair(store: TokenStore, place: Place, dtype: str, marks: Int64Array | None = None) -> list[Location]:
    """Writes Megatron's two files. `marks` groups the store's documents, as sequences, into Megatron's documents."""
    tokens, index = places.megatron_pair(place.path)
    with draft_folder(tokens) as folder:
        _native.write_index(folder.index_draft, dtype, store.lengths, marks)
        _native.write_tokens(store._native, dtype, folder.draft, None)
        folder.publish(tokens, index, place.replaces)
    return [tokens, index]


def _megatron(store: TokenStore, place: Place, options: Options) -> list[Location]:
    prefix = place.path
    if not resolve_options(WriteOptions, options)["drop_masks"] and (prompts := count_prompts(store)):
        raise ArgumentError(
            f"Megatron's files hold no loss masks, so the prompts of {prompts:,} documents would be trained too. "
            'The format "bridge" keeps the masks. To train every token, pass drop_masks=True (--drop-masks)'
        )
    if not isinstance(prefix, Url) and any((prefix / "cache").glob("*")):
        raise StoreError(
            f"Megatron would use the indices in {prefix / 'cache'} for the new tokens, though it made them for others. "
            "Name another prefix, or delete that folder, which Megatron makes again",
            path=prefix / "cache",
            reason="exists",
        )
    return write_pair(store, place, _dtype(store, options, MegatronType, _native.dtype_for_vocabulary))


def _parts(store: TokenStore, dtype: str, options: Options) -> Iterator[TokenStore]:
    """Yields whole documents, up to `part_bytes` at a time. Readers choke on empty ones, which hold nothing to lose."""
    max_tokens = resolve_options(WriteOptions, options)["part_bytes"] // np.dtype(dtype).itemsize
    kept = np.flatnonzero(store.lengths)
    for chunk in arrow.chunks(store.lengths[kept], max_tokens):
        yield store.select(kept[chunk])


def _write_folder(place: Place, write: Callable[[Path], None], tokenizer_files: dict[str, bytes]) -> list[Location]:
    with atomic_write(*place) as draft:
        draft.mkdir()
        write(draft)
        places.write_marked(draft / places.TOKENIZER_FOLDER, tokenizer_files)
        names = sorted(set(os.listdir(draft)) - {places.MARK})
    return [locate(f"{place.path}/{name}") for name in names]


def _olmo(store: TokenStore, place: Place, options: Options) -> list[Location]:
    dtype = _dtype(store, options, OlmoType, lambda size: np.min_scalar_type(size - 1).name)

    def write(folder: Path) -> None:
        for number, part in enumerate(_parts(store, dtype, options)):
            masks = folder / f"labels_mask_part_{number:04}.npy" if store.has_loss_masks else None
            _native.write_tokens(part._native, dtype, folder / f"token_ids_part_{number:04}.npy", masks)
            _write_spans(folder / f"token_ids_part_{number:04}.csv.gz", part.lengths)

    return _write_folder(place, write, store._tokenizer_files())


def _write_spans(path: Path, lengths: Int64Array) -> None:
    """Writes each document's start and end as a line."""
    bounds = np.append(0, lengths.cumsum())
    # Given the path itself, gzip would record the draft's name.
    with open(path, "wb") as file, gzip.GzipFile("", "wb", 1, file, mtime=0) as compressed:
        for first in range(0, len(lengths), LINES_AT_ONCE):
            spans = itertools.pairwise(bounds[first : first + LINES_AT_ONCE + 1].tolist())
            compressed.write("".join(f"{start},{end}\n" for start, end in spans).encode())


def _datatrove(store: TokenStore, place: Place, options: Options) -> list[Location]:
    """Writes datatrove's `.ds` files, each with its index and metadata, as nanotron reads them."""
    dtype = _dtype(store, options, DatatroveType, lambda size: "uint16" if size <= 65_536 else "uint32")
    if options.get("tokenizer_name") is None and not store._tokenizer_files():
        raise ArgumentError(
            "nanotron loads the tokenizer that the files name, and these documents have none. Pass tokenizer_name"
        )
    if options.get("tokenizer_name") is None and isinstance(place.path, Url):
        raise ArgumentError(
            "nanotron loads the tokenizer that the files name, and cannot load one from a bucket. Pass tokenizer_name"
        )
    tokenizer_name = unicode_text("tokenizer_name", str(options.get("tokenizer_name") or f"{place.path}/tokenizer"))
    if store.has_loss_masks:
        warn("the loss masks go into .ds.loss files, which nanotron does not read", TokenLossWarning)

    def write(folder: Path) -> None:
        for number, part in enumerate(_parts(store, dtype, options)):
            file = f"{folder}/{number:05}_unshuffled.ds"
            _native.write_tokens(part._native, dtype, file, f"{file}.loss" if store.has_loss_masks else None)
            ends = part.lengths.cumsum()
            Path(f"{file}.index").write_bytes(ends.tobytes())
            metadata = f"{tokenizer_name}|{np.dtype(dtype).itemsize}\n{ends[-1]}\n{ends[-1] / 1e6:.2f} MT"
            Path(f"{file}.metadata").write_text(metadata)

    return _write_folder(place, write, store._tokenizer_files())


def _first_of(batches: Iterator[Any]) -> Any:
    first = next(batches, None)
    if first is None:
        raise StoreError("no row has anything to train on", reason="nothing_to_learn")
    return first


def _write_parquet(place: Place, batches: Iterator[Any]) -> list[Location]:
    first = _first_of(batches)
    with atomic_write(*place) as draft:
        writer = _native.ParquetExport(draft, first)
        # Each batch is a row group.
        for group in map_ahead(writer.encode, itertools.chain([first], batches), arrow.MAX_THREADS):
            writer.append(group)
        writer.finish()
    return [place.path]


def _parquet(store: TokenStore, place: Place, options: Options) -> list[Location]:
    packing = dict(options)
    seq_len = packing.pop("seq_len", None)
    if seq_len is not None:
        return _write_parquet(place, arrow.packed_batches(PackedDataset(store, seq_len, **packing), with_columns=True))
    if packing:
        raise ArgumentError(f"{', '.join(packing)} would have no effect without seq_len")
    return _write_parquet(place, arrow.document_batches(store))


def _bridge(store: TokenStore, place: Place, options: Options) -> list[Location]:
    if options.get("seq_len") is None or "align" in options:
        raise ArgumentError("the format bridge needs seq_len (--seq-len), and takes no align")
    return _write_parquet(place, arrow.bridge_batches(store, options["seq_len"], options))


def _write_table(place: Place, table: fine_tuning.Table) -> list[Location]:
    # The other formats are spared the time of this import.
    import yaml

    first = _first_of(table.batches)
    settings = yaml.safe_dump(table.settings, sort_keys=False, allow_unicode=True, width=math.inf)

    def write(folder: Path) -> None:
        datasets.save_to_disk(folder, first, table.batches)
        places.write_marked(folder, {places.SETTINGS_FILE: settings.encode()})

    return _write_folder(place, write, {})


def _require_seq_len(format: str, options: Options) -> None:
    if options.get("seq_len") is None:
        raise ArgumentError(f"the format {format} needs seq_len (--seq-len), the most tokens in a row")


def _llamafactory(store: TokenStore, place: Place, options: Options) -> list[Location]:
    _require_seq_len("llamafactory", options)
    neat_packing = resolve_options(WriteOptions, options)["neat_packing"]
    for_rows = {name: value for name, value in options.items() if name != "neat_packing"}
    return _write_table(place, fine_tuning.for_llamafactory(store, Path(place.path), for_rows, neat_packing))


def _axolotl(store: TokenStore, place: Place, options: Options) -> list[Location]:
    _require_seq_len("axolotl", options)
    return _write_table(place, fine_tuning.for_axolotl(store, Path(place.path), options))


WRITERS = {
    "megatron": Writer(_megatron, ("dtype", "drop_masks"), "pair"),
    "olmo": Writer(_olmo, ("dtype", "part_bytes"), "folder"),
    "datatrove": Writer(_datatrove, ("dtype", "part_bytes", "tokenizer_name"), "folder"),
    "parquet": Writer(_parquet, ("seq_len", "plan", *definitions(PackOptions), *definitions(FillOptions))),
    "bridge": Writer(_bridge, ("seq_len", *definitions(PackOptions))),
    "llamafactory": Writer(
        _llamafactory, ("neat_packing", *fine_tuning.CUTTING_OPTIONS, *fine_tuning.PACKING_OPTIONS), "table folder"
    ),
    "axolotl": Writer(_axolotl, fine_tuning.CUTTING_OPTIONS, "table folder"),
}
