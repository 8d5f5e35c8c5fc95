"""Writes a JSONL corpus in the other forms in which text is kept. Each function returns the new file."""

import gzip
import itertools
import shutil
from pathlib import Path

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

SHORT_RECORDS = 1_000_000
SHORT_CHARACTERS = 200
# As in FineWeb's files. Many small row groups also let a peer read in parallel.
ROWS_IN_A_GROUP = 1000


def short(source: Path, folder: Path) -> Path:
    target = folder / f"{source.stem}-short.jsonl"
    with source.open("rb") as lines, target.open("wb") as out:
        texts = (orjson.loads(line)["text"] for line in lines)
        pieces = (text[at : at + SHORT_CHARACTERS] for text in texts for at in range(0, len(text), SHORT_CHARACTERS))
        out.writelines(orjson.dumps({"text": piece}) + b"\n" for piece in itertools.islice(pieces, SHORT_RECORDS))
    return target


def zstd(source: Path, folder: Path) -> Path:
    target = folder / f"{source.name}.zst"
    with source.open("rb") as plain, target.open("wb") as out:
        zstandard.ZstdCompressor().copy_stream(plain, out)
    return target


def gzipped(source: Path, folder: Path) -> Path:
    target = folder / f"{source.name}.gz"
    with source.open("rb") as plain, gzip.open(target, "wb", compresslevel=6) as out:
        shutil.copyfileobj(plain, out)
    return target


def parquet(source: Path, folder: Path) -> Path:
    target = folder / f"{source.stem}.parquet"
    with source.open("rb") as lines:
        table = pa.table({"text": [orjson.loads(line)["text"] for line in lines]})
    pq.write_table(table, target, row_group_size=ROWS_IN_A_GROUP)
    return target


FORMS = {"short": short, "zstd": zstd, "gzip": gzipped, "parquet": parquet}
