"""DuckDB and Polars read a store's columns as one table, in the order of its documents."""

import duckdb
import polars
from common import write


def test_they_read_every_value_though_the_shards_saw_different_types(tokenize, tmp_path):
    records = [
        {"text": "a", "id": str(at), "meta": {"score": at if at < 150 else at / 4}, "late": True if at > 170 else None}
        for at in range(200)
    ]
    store = tokenize(write(tmp_path / "data.jsonl", records), keep=["id", "meta.score", "late"], unit_bytes=1000)
    expected = [(record["id"], record["meta"]["score"], record["late"]) for record in records]
    files = f"{store.path}/columns/*.parquet"
    assert duckdb.read_parquet(files).fetchall() == expected
    assert polars.read_parquet(files).rows() == expected


def test_the_manuals_calls_read_a_column_that_an_append_has_widened(tokenize, tmp_path):
    for score in (1, 0.4):
        store = tokenize([{"text": "a", "score": score}], tmp_path / "store", keep=["score"], append=True)
    assert duckdb.read_parquet(store.column_files, union_by_name=True).fetchall() == [(1,), (0.4,)]
    assert polars.concat(map(polars.read_parquet, store.column_files), how="vertical_relaxed").rows() == [(1,), (0.4,)]
