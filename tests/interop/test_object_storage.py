import gzip
import io
import json
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokpack
from common import jsonl, mixed_texts, run_cli, tree, write
from servers import SECRET, objects

TEXTS = mixed_texts(3000)


@pytest.fixture(scope="module")
def inputs(server, tmp_path_factory):
    """The same files in a folder and under `s3://data/in`."""
    folder, table = tmp_path_factory.mktemp("in"), io.BytesIO()
    pq.write_table(pa.table({"text": TEXTS}), table, row_group_size=500)
    files = {f"small/{number:04} é.jsonl": jsonl(TEXTS[number : number + 2]) for number in range(1100)}
    files |= {
        "large.jsonl": jsonl(TEXTS) * 40,
        "a.jsonl.gz": gzip.compress(jsonl(TEXTS) * 3),
        "t.parquet": table.getvalue(),
    }
    files |= {"empty.jsonl": b"", "README.md": b"no data", ".git/x.jsonl": b"hidden"}
    for name, content in files.items():
        write(folder / name, content)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: server[1].put_object(Bucket="data", Key=f"in/{name}", Body=files[name]), files))
    return folder


@pytest.mark.parametrize("share_spoiled", [0, 0.04])
def test_from_s3_to_s3_gives_a_local_runs_bytes(server, connect, inputs, tokenize, share_spoiled):
    proxy, options, output = connect(share_spoiled), {"unit_bytes": 25_000_000}, f"out-{share_spoiled}"
    local, store = tokenize(inputs, **options), tokenize("s3://data/in", f"s3://data/{output}", **options)
    written, expected = objects(server[1], f"{output}/"), tree(local.path)
    manifest = written.pop("manifest.json")
    assert written == {name: content for name, content in expected.items() if name != "manifest.json"}
    assert max(map(len, written.values())) > 16 << 20 and SECRET.encode() not in manifest
    assert (store.counts, store.decode(-1), store.origin(-1)) == (
        local.counts,
        local.decode(-1),
        ("s3://data/in/t.parquet", 3000),
    )
    assert bool(proxy.refused) == bool(proxy.cut) == bool(share_spoiled)
    before = proxy.fetched
    tokenize("s3://data/in", store.path, **options)
    assert proxy.fetched - before < 5_000_000


def test_tasks_globs_and_a_changed_object(server, connect, inputs, byte_tokenizer):
    connect()
    command = [
        "tokenize",
        "s3://data/in/*/00[01]?*.jsonl",
        "-t",
        byte_tokenizer,
        "-o",
        "s3://data/tasks",
        "--unit-bytes",
        1500,
        "--json",
    ]
    done = json.loads(run_cli(*command, "--task", "1/2").stdout)["units_written"]
    assert json.loads(run_cli("info", "s3://data/tasks", "--json").stdout)["units_done"] == done > 2
    result = json.loads(run_cli(*command).stdout)
    assert (result["units_reused"], result["counts"]["documents"]) == (done, 40)
    assert not objects(server[1], "tasks/unfinished")
    for content, status in [(b'{"text": "a"}', 0), (b'{"text": "b"}', 1)]:
        server[1].put_object(Bucket="data", Key="edited.jsonl", Body=content)
        errors = run_cli(
            "tokenize", "s3://data/edited.jsonl", "-t", byte_tokenizer, "-o", "s3://data/edited", status=status
        ).stderr
    assert b"the contents of s3://data/edited.jsonl have changed" in errors


def test_an_object_that_is_replaced_while_it_is_read(server, connect, tokenize):
    def replace(request):
        if request.headers.get("Range", "bytes=0-").partition("-")[0] != "bytes=0":
            server[1].put_object(Bucket="data", Key="moving.jsonl", Body=jsonl(TEXTS[::-1]) * 9)

    server[1].put_object(Bucket="data", Key="moving.jsonl", Body=jsonl(TEXTS) * 9)
    connect().before_reply = replace
    with pytest.raises(tokpack.InputError, match=r"moving.jsonl.*was replaced"):
        tokenize("s3://data/moving.jsonl")


@pytest.mark.parametrize("name", ["ahead.jsonl", "ahead.jsonl.gz", "ahead.arrow"])
def test_one_thread_has_several_reads_under_way(server, connect, tokenize, tmp_path, name):
    content = jsonl(TEXTS) * (30_000_000 // len(jsonl(TEXTS)))
    content = gzip.compress(content, 0) if name.endswith(".gz") else content
    if name.endswith(".arrow"):
        table = pa.Table.from_pylist(list(map(json.loads, content.splitlines())))
        with pa.ipc.new_file(sink := io.BytesIO(), table.schema) as writer:
            writer.write_table(pa.concat_tables([table] * 2), len(table) // 37)
        content = sink.getvalue()
    assert len(content) > 25_000_000
    server[1].put_object(Bucket="data", Key=name, Body=content)
    later, overlaps = threading.Event(), []

    def hold_one_until_the_next_comes(request):
        start = int(request.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        if start > 20_000_000:
            later.set()
        elif start > 15_000_000:
            overlaps.append(later.wait(20))

    proxy = connect()
    proxy.before_reply = hold_one_until_the_next_comes
    store = tokenize(f"s3://data/{name}", threads=1)
    assert store.fingerprint == tokenize(write(tmp_path / name, content)).fingerprint
    assert overlaps and all(overlaps) and proxy.fetched < 1.1 * len(content)


def test_failures_are_named_and_hold_no_secret(connect, inputs, tokenize, monkeypatch):
    connect()
    with pytest.raises(tokpack.InputError, match=r"s3://data/missing.jsonl: there is no such object"):
        tokenize("s3://data/missing.jsonl")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"wrong-{SECRET}")
    for url, error in [("s3://data/in", tokpack.InputError), (f"https://me:a/{SECRET}@127.0.0.1/a.jsonl", ValueError)]:
        with pytest.raises(error, match="credentials") as caught:
            tokenize(url)
        assert SECRET not in str(caught.value)


def test_an_input_over_http_and_a_stream_from_s3(server, connect, inputs, tokenize, byte_tokenizer):
    proxy = connect()

    def sign(request):
        url = server[1].generate_presigned_url(
            f"{request.command.lower()}_object", {"Bucket": "data", "Key": request.path[1:]}
        )
        request.path = "/" + url.split("/", 3)[3]
        request.headers.replace_header("Host", f"127.0.0.1:{server[0]}")

    rows = [
        [item["input_ids"].tolist() for item in tokpack.StreamingDataset(place, tokenizer=byte_tokenizer, seq_len=4096)]
        for place in ("s3://data/in/a.jsonl.gz", inputs / "a.jsonl.gz")
    ]
    assert rows[0] == rows[1]
    proxy.before_reply = sign
    assert (
        tokenize(f"http://127.0.0.1:{proxy.server_port}/in/t.parquet").fingerprint
        == tokenize(inputs / "t.parquet").fingerprint
    )


def first_row(dataset):
    return dataset[0]["input_ids"].tolist()


def test_training_from_a_remote_store(connect, tmp_path):
    generator, proxy = np.random.default_rng(0), connect()
    offsets = np.concatenate([[0], generator.integers(500, 3500, 30_000).cumsum()])
    local = tokpack.TokenStore.from_tokens(generator.integers(0, 50_000, offsets[-1], np.uint16), offsets=offsets)
    local.save("s3://data/store", unit_bytes=20_000_000)
    proxy.fetched = 0
    remote = tokpack.PackedDataset(tokpack.open("s3://data/store", cache_bytes=400_000_000), 4096)
    batches = iter(tokpack.Loader(remote, global_batch_size=4, prefetch=0))
    first = next(batches)
    assert 0 < proxy.fetched < 2 * offsets[-1] / 10
    for ours, expected in zip(
        [first, *batches], tokpack.Loader(tokpack.PackedDataset(local, 4096), global_batch_size=4), strict=True
    ):
        assert np.array_equal(ours["input_ids"], expected["input_ids"])
    small = tokpack.PackedDataset(
        tokpack.open("s3://data/store", cache_dir=tmp_path / "small", cache_bytes=2_000_000), 4096
    )
    assert np.array_equal(small.rows(range(40))["labels"], remote.rows(range(40))["labels"])
    assert 0 < sum(map(len, tree(tmp_path / "small").values())) <= 2_000_000
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(first_row, [small]).get(60) == first_row(remote)


def test_caches_stores_and_folder_markers_are_no_inputs(server, connect, tokenize):
    connect()
    for key in ("state.json", "cache-1.arrow", "a.jsonl/part.jsonl"):
        server[1].put_object(Bucket="data", Key=f"mixed/{key}", Body=b'{"text": "a"}')
    for marker in ("mixed/a.jsonl/", "mixed/out/"):
        server[1].put_object(Bucket="data", Key=marker)
    assert [len(tokenize("s3://data/mixed", output)) for output in ("s3://data/mixed/out", None)] == [1, 1]


def test_an_append_with_columns_gives_a_local_runs_bytes(server, connect, tokenize, tmp_path):
    connect()
    options = {"append": True, "keep": ["id"], "unit_bytes": 40_000}
    records = [{"text": text or "empty", "id": id} for id, text in enumerate(TEXTS[:900])]
    paths = [write(tmp_path / "b.jsonl", records[:600])]
    opened_before = tokenize(paths, "s3://data/growing", **options)
    tokenize(paths, tmp_path / "local", **options)

    paths.insert(0, write(tmp_path / "a.jsonl", records[600:]))
    tokenize(paths, "s3://data/growing", task=(0, 2), **options)
    store = tokenize(paths, "s3://data/growing", **options)
    local = tokenize(paths, tmp_path / "local", **options)
    assert objects(server[1], "growing/") == tree(local.path)
    assert store.column("id").tolist() == list(range(900))
    assert opened_before.verify()["documents"] == len(store.revisions[0]) == 600

    flags = "--tokenizer", local.tokenizer_path, "--keep", "id", "--unit-bytes", 40_000, "--overwrite", "--json"
    done = json.loads(run_cli("tokenize", *paths, "--output", "s3://data/growing", *flags).stdout)
    assert done["units_written"] == 0 < done["units_reused"]
    assert tokpack.open("s3://data/growing").column("id").tolist() == [*range(600, 900), *range(600)]


def numbered(name):
    return jsonl([f"{name} {number}" for number in range(30)])


def interrupt_once(proxy, command, name, interruption):
    """Holds the first such request back until `interruption` has run. Returns a list that then has its result."""
    is_first, results = threading.Lock(), []

    def hold(request):
        if request.command == command and request.path.endswith(name) and is_first.acquire(blocking=False):
            results.append(interruption())

    proxy.before_reply = hold
    return results


def test_an_append_that_is_overtaken_as_it_publishes_is_refused(connect, tokenize, tmp_path):
    proxy, output = connect(), "s3://data/overtaken"
    first, slow, fast = (write(tmp_path / f"{name}.jsonl", numbered(name)) for name in ("first", "slow", "fast"))
    tokenize(first, output)
    overtaking = interrupt_once(proxy, "PUT", "manifest.json", lambda: tokenize(fast, output, append=True))
    with pytest.raises(tokpack.MismatchError, match="Run this append again"):
        tokenize(slow, output, append=True)
    assert overtaking[0].verify()["documents"] == len(tokpack.open(output)) == 60
    assert tokenize(slow, output, append=True).fingerprint == tokenize([first, fast, slow]).fingerprint


def test_an_append_whose_manifest_arrives_twice_succeeds(server, connect, tokenize, tmp_path):
    proxy, output = connect(), "s3://data/twice"
    paths = [write(tmp_path / f"{name}.jsonl", numbered(name)) for name in "ab"]
    for each in (output, tmp_path / "local"):
        tokenize(paths[0], each)
    local = tokenize(paths, tmp_path / "local", append=True)
    upload = {"Bucket": "data", "Key": "twice/manifest.json", "Body": (local.path / "manifest.json").read_bytes()}
    earlier_uploads = interrupt_once(proxy, "PUT", "manifest.json", lambda: server[1].put_object(**upload))
    tokenize(paths, output, append=True)
    assert earlier_uploads and objects(server[1], "twice/") == tree(local.path)


@pytest.mark.parametrize("in_bucket", [False, True])
@pytest.mark.parametrize("append", [False, True])
def test_a_rerun_that_notes_new_stamps_does_not_undo_an_append(server, connect, tokenize, tmp_path, in_bucket, append):
    proxy, name = connect(), f"rerun-{in_bucket}-{append}"
    output = f"s3://data/{name}/store" if in_bucket else tmp_path / "store"
    touched, moved, new = (write(tmp_path / f"{file}.jsonl", numbered(file)) for file in ("touched", "moved", "new"))
    tokenize([touched, moved], output)
    os.utime(touched, (0, 0))
    server[1].put_object(Bucket="data", Key=f"{name}/moved.jsonl", Body=moved.read_bytes())
    moved.unlink()
    appended = interrupt_once(proxy, "GET", "moved.jsonl", lambda: tokenize(new, output, append=True))
    tokenize([touched, f"s3://data/{name}/moved.jsonl"], output, append=append)
    assert tokpack.open(output).fingerprint == appended[0].fingerprint
    assert tokpack.open(output).verify()["documents"] == 90
    left = objects(server[1], f"{name}/store/") if in_bucket else tree(output)
    assert not [path for path in left if path.startswith("unfinished")]


def test_a_refusal_names_the_setting_for_a_public_bucket(server, connect, inputs, tokenize, monkeypatch):
    connect()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(tokpack.TokpackError, match="AWS_SKIP_SIGNATURE=true"):
        tokenize("s3://data/in/small")


def test_near_duplicates_and_saved_views_in_a_bucket_are_those_on_a_disk(server, connect, tokenize, tmp_path):
    connect()
    texts = [text for text in TEXTS[:1500] if text]
    path = write(tmp_path / "a.jsonl", [*texts, *(f"{text}!" for text in texts[::3])])
    store, local = tokenize(path, "s3://data/near/web", unit_bytes=100_000), tokenize(path)
    expected = local.duplicates(0.8)
    assert expected.sum() > local.duplicates().sum() + 200
    store.save_signatures("s3://data/near/signatures", task=(0, 2))
    assert np.array_equal(store.duplicates(0.8), expected)
    assert np.array_equal(store.duplicates(0.8, signatures="s3://data/near/signatures"), expected)

    view = store.filter(~expected)
    view = view.with_column("length", view.lengths).with_token_column("copy", view)
    view.save(tmp_path / "view", copy=False)
    view.save("s3://data/near/view", copy=False)
    for name, content in objects(server[1], "near/").items():
        server[1].put_object(Bucket="data", Key=f"moved/near/{name}", Body=content)
    for saved, source in (tmp_path / "view", "near"), ("s3://data/moved/near/view", "moved/near"):
        opened = tokpack.open(saved)
        assert opened._native.pinned_sources == [(f"s3://data/{source}/web", 0)]
        assert opened.fingerprint == local.filter(~expected).fingerprint and opened.verify()
        assert opened.column("length").tolist() == view.lengths.tolist()
        assert opened.token_column("copy", -1).tolist() == view[-1].tolist()
