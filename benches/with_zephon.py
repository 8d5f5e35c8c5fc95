"""Mix and pack tokenized documents with Zephon 0.2.0. Needs pyarrow."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from zephon import Pipeline
from zephon.build_index import build_index
from zephon.io import Dataset
from zephon.ops.children import spawn_child
from zephon.types import SampleRecord
from zephon.work import StaticMixtureWorkSource, TokenEstimation

SHARD_DOCUMENTS = 8192


def prepare(folder: Path, sources: dict[str, tuple[np.ndarray, np.ndarray]]) -> None:
    """Write each source as uncompressed Parquet shards, in a new subfolder."""
    for name, (tokens, offsets) in sources.items():
        (folder / name).mkdir(parents=True)
        table = pa.table({"input_ids": pa.LargeListArray.from_arrays(offsets, tokens)})
        for start in range(0, len(table), SHARD_DOCUMENTS):
            shard, path = table.slice(start, SHARD_DOCUMENTS), folder / name / f"{start:012}.parquet"
            pq.write_table(shard, path, compression="none", use_dictionary=False)
        build_index("parquet", folder / name, progress=False)


def split_long(records: list[SampleRecord], seq_len: int) -> list[SampleRecord]:
    """Cut documents longer than a row, which Zephon's best fit would drop."""
    pieces = []
    for record in records:
        ids = record.payload["input_ids"]
        if len(ids) <= seq_len:
            pieces.append(record)
            continue
        for index, start in enumerate(range(0, len(ids), seq_len)):
            meta = spawn_child(record.meta, index, is_last_child=start + seq_len >= len(ids))
            pieces.append(SampleRecord(meta=meta, payload={"input_ids": ids[start : start + seq_len]}))
    return pieces


def batches(
    folder: Path, weights: dict[str, float], seq_len: int, batch_size: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (tokens, lengths) forever: row i is lengths[i] real tokens, then zeros.

    Call it under `if __name__ == "__main__":`, as Zephon's calibration spawns processes.
    """
    datasets = [Dataset.from_path(name, str(folder / name)) for name in weights]
    work = StaticMixtureWorkSource(
        datasets,
        weights,
        chunk_size=min(16384, *map(len, datasets)),  # The default, unless a source is smaller.
        shuffle_within_shard=True,
        exhausted_policy="repeat",
        reshuffle_on_repeat=True,
        token_estimation=TokenEstimation(),  # Weights are shares of tokens, not of documents.
    )
    pipeline = (
        Pipeline(work)
        .fetch(parallelism=1, max_batch=1024)
        .stateful_transform("split", init_state=tuple, push=lambda s, rs: (s, split_long(rs, seq_len)))
        .pack_flat(
            seq_len,
            algorithm="best_fit",
            num_bins=16,
            flush_strategy="fullest",
            drop_oversized=False,
            pad_token_id=0,
            emit_positions=False,
            parallelism=1,
        )
        .batch(batch_size)
        .options(
            runner="inline",
            prefetch_batches=0,
            default_stage_prefetch=0,
            io_options={"parquet": {"rg_cache": {"root": folder / ".decoded"}}},
        )
    )
    for batch in pipeline:
        tokens = np.stack([row.payload["input_ids"] for row in batch.records])
        yield tokens, np.array([seq_len - row.meta.padding_length for row in batch.records])
