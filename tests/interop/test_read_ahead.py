"""What is fetched from a bucket, in how many requests, and that it gives the local result."""

import io
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokpack
from common import jsonl, random_store, tree, write
from tokpack import Loader, PackedDataset, Run, Stage

LOCAL = random_store(30_000)
STORE_BYTES = 2 * LOCAL.counts["tokens"]
LOADERS = {
    "best_fit": lambda store, **options: Loader(PackedDataset(store, 2048), global_batch_size=8, **options),
    "concat": lambda store, **options: Loader(
        PackedDataset(store, 2048, strategy="concat"), global_batch_size=8, **options
    ),
    "view": lambda store, **options: Loader(
        PackedDataset(store.select(np.arange(len(store))[::-2]), 2048), global_batch_size=8, **options
    ),
    "run": lambda store, **options: Loader(
        Run({"web": store}, [Stage("4M", seq_len=length, global_batch_size=8) for length in (2048, 512)]), **options
    ),
}


@pytest.fixture
def proxy(connect):
    proxy = connect()
    LOCAL.save("s3://data/ahead", unit_bytes=10_000_000)
    proxy.fetched = 0
    return proxy


def small_cache():
    return tokpack.open("s3://data/ahead", cache_bytes=STORE_BYTES // 10)


def count_equal_tokens(ours, expected, steps=None):
    tokens = 0
    for step, (batch, local) in enumerate(zip(ours, expected, strict=True)):
        if step == steps:
            break
        assert batch.keys() == local.keys() and all(np.array_equal(batch[name], local[name]) for name in batch)
        tokens += batch["input_ids"].size
    return tokens


@pytest.mark.parametrize("kind", LOADERS)
def test_shuffled_training_fetches_what_it_uses_and_gives_the_local_batches(proxy, kind):
    rank = {"dp_rank": 1, "dp_world_size": 4}
    tokens = count_equal_tokens(LOADERS[kind](small_cache(), **rank), LOADERS[kind](LOCAL, **rank))
    assert 0.9 * 2 * tokens < proxy.fetched < 1.8 * 2 * tokens


@pytest.mark.parametrize("kind", ["best_fit", "run"])
def test_the_requests_of_many_batches_are_under_way_at_once(proxy, kind):
    loader, many, waits = LOADERS[kind](small_cache()), threading.Event(), []
    held = []
    # The first batch also reads what a state needs.
    next(iter(loader))
    loader.seek(200)

    def hold_until_there_are_many(request):
        if request.path.endswith(".bin"):
            held.append(request.path)
            # A batch has about 30 documents.
            if len(held) == 100:
                many.set()
            waits.append(many.wait(8))

    proxy.before_reply = hold_until_there_are_many
    next(iter(loader))
    assert waits and all(waits)


def test_a_store_that_fits_the_cache_is_fetched_once(proxy):
    store = tokpack.open("s3://data/ahead")
    count_equal_tokens(LOADERS["best_fit"](store, epochs=2), LOADERS["best_fit"](LOCAL, epochs=2))
    assert proxy.fetched < 1.2 * STORE_BYTES


def test_a_first_batch_and_its_state_fetch_few_blocks_though_the_store_fits_the_cache(proxy):
    loader = LOADERS["best_fit"](tokpack.open("s3://data/ahead"), prefetch=0)
    next(iter(loader))
    loader.state_dict()
    # The state's sample has a document in nearly every block.
    assert proxy.fetched < STORE_BYTES / 3


def test_saving_a_store_again_reads_it_once_and_in_few_requests(proxy):
    proxy.requests.clear()
    LOCAL.save("s3://data/ahead", unit_bytes=10_000_000)
    assert len(proxy.requests) < 100 and STORE_BYTES < proxy.fetched < 1.2 * STORE_BYTES


def test_documents_in_order_take_few_requests(proxy, tmp_path):
    store = tokpack.open("s3://data/ahead", cache_bytes=STORE_BYTES // 3, cache_dir=tmp_path / "blocks")
    proxy.requests.clear()
    assert all(np.array_equal(store[index], LOCAL[index]) for index in range(len(LOCAL)))
    assert len(proxy.requests) < len(LOCAL) / 100
    assert sum(map(len, tree(tmp_path / "blocks").values())) <= STORE_BYTES // 3


def test_a_seek_and_a_resume_drop_what_was_read_ahead(proxy):
    loaders = [LOADERS["best_fit"](store) for store in (small_cache(), LOCAL)]
    count_equal_tokens(*loaders, steps=3)
    states = [loader.state_dict() for loader in loaders]
    for loader in loaders:
        loader.seek(500)
    assert count_equal_tokens(*loaders, steps=3)
    for loader, state in zip(loaders, states, strict=True):
        loader.load_state_dict(state)
    assert count_equal_tokens(*loaders, steps=3)


def test_chats_come_with_their_masks(connect, chat_store):
    connect()
    chat_store.save("s3://data/chats")
    stores = tokpack.open("s3://data/chats", cache_bytes=1), chat_store
    assert count_equal_tokens(*(Loader(PackedDataset(store, 256), global_batch_size=4) for store in stores))


def test_a_url_is_sent_as_it_is_given(server, connect, tokenize):
    proxy, given = connect(), []
    server[1].put_object(Bucket="data", Key="linked.jsonl", Body=jsonl(["a", "b"]))

    def redirect(request):
        given.append(request.path)
        method, place = f"{request.command.lower()}_object", {"Bucket": "data", "Key": "linked.jsonl"}
        return 302, {"Location": server[1].generate_presigned_url(method, place)}

    proxy.refusal = redirect
    path = "/resolve/refs%2Fconvert%2Fparquet/a%20b+c%25/x.jsonl"
    assert len(tokenize(f"http://127.0.0.1:{proxy.server_port}{path}")) == 2
    assert set(given) == {path}


def test_what_is_named_in_full_is_read_where_listing_is_denied(server, proxy, tokenize):
    server[1].put_object(Bucket="data", Key="closed/a.jsonl", Body=jsonl(["a", "b"]))
    LOCAL.select([0, 1]).export("s3://data/closed/pair", "megatron")
    proxy.refusal = lambda request: (403, {}) if "list-type" in request.path else None
    assert len(tokenize("s3://data/closed/a.jsonl")) == len(tokpack.open("s3://data/closed/pair")) == 2
    assert len(tokpack.open("s3://data/ahead")) == len(LOCAL)
    with pytest.raises(tokpack.InputError, match="credentials"):
        tokenize("s3://data/closed")


@pytest.mark.parametrize("rows_in_a_group", [20_000, 2_500])
def test_parquet_is_read_by_column_chunk(server, connect, tokenize, tmp_path, rows_in_a_group):
    generator, file = np.random.default_rng(0), io.BytesIO()
    sizes = {"text": 300, "unused": 900}
    columns = {name: [generator.bytes(size).hex() for _ in range(20_000)] for name, size in sizes.items()}
    pq.write_table(pa.table(columns), file, rows_in_a_group, compression="none", data_page_size=100_000)
    server[1].put_object(Bucket="data", Key="pages.parquet", Body=file.getvalue())
    proxy = connect()
    store = tokenize("s3://data/pages.parquet")
    assert store.fingerprint == tokenize(write(tmp_path / "pages.parquet", file.getvalue())).fingerprint
    # The start of the text is fetched twice, since the first records are tried before the job.
    assert len(proxy.requests) <= 26 and proxy.fetched < 0.5 * len(file.getvalue())
