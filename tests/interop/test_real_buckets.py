"""Buckets as they really are: damaged objects, passing errors, narrow rights, odd servers and AWS profiles."""

import json
import random
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import tokpack
from common import documents, flip, jsonl, random_store, run_cli, tree, without_checksums, write
from servers import SECRET, objects

STORE = random_store(600)
TEXTS = [f"text {number}" for number in range(200)]


@pytest.fixture
def proxy(connect):
    return connect()


@pytest.fixture
def key(tmp_path):
    """A prefix of this test's own."""
    return f"real/{tmp_path.name}"


def error_reply(status, code, **headers):
    return status, headers, f"<Error><Code>{code}</Code></Error>".encode()


def refuse_once(proxy, is_the_request, reply):
    is_first = threading.Lock()
    proxy.refusal = lambda request: reply if is_the_request(request) and is_first.acquire(blocking=False) else None


def upload(client, folder, prefix):
    for name, content in tree(folder).items():
        client.put_object(Bucket="data", Key=f"{prefix}/{name}", Body=content)


def flip_object(client, key, bit):
    content = bytearray(client.get_object(Bucket="data", Key=key)["Body"].read())
    content[bit // 8] ^= 1 << bit % 8
    client.put_object(Bucket="data", Key=key, Body=bytes(content))


def test_a_flipped_bit_in_any_object_is_an_error_that_names_it(server, proxy, key, chat_store, tmp_path):
    url = chat_store.save(f"s3://data/{key}", unit_bytes=10_000).path
    generator = random.Random(0)

    def read(store):
        loader = tokpack.Loader(tokpack.PackedDataset(store, 256), global_batch_size=4)
        return [batch["labels"].tolist() for batch in loader], store.origin(3), store.decode(3)

    expected = read(chat_store)
    for name, content in objects(server[1], f"{key}/").items():
        bit = generator.randrange(8 * len(content))
        flip_object(server[1], f"{key}/{name}", bit)
        try:
            assert read(tokpack.open(url, cache_dir=tmp_path / "blocks" / name)) == expected, name
        except tokpack.StoreError as error:
            assert f"{url}/{name}" in str(error)
        with pytest.raises(tokpack.StoreError, match=re.escape(f"{url}/{name}")):
            tokpack.open(url).verify()
        flip_object(server[1], f"{key}/{name}", bit)


@pytest.mark.parametrize("kind", ["store", "megatron"])
def test_a_cached_block_with_a_flipped_bit_is_fetched_again(proxy, key, tmp_path, kind):
    url, cache = f"s3://data/{key}", tmp_path / "blocks"
    STORE.save(url) if kind == "store" else STORE.export(url, kind)
    expected, generator = documents(STORE), random.Random(0)

    def bytes_fetched():
        store = tokpack.open(url, cache_dir=cache)
        before = proxy.fetched
        assert documents(store) == expected
        return proxy.fetched - before

    assert bytes_fetched() > 0 and bytes_fetched() == 0
    fetched_again = 0
    for slot in sorted(cache.iterdir()) * 4:
        flip(slot, generator.randrange(8 * slot.stat().st_size))
        fetched_again += bytes_fetched() > 0
        bytes_fetched()
        assert bytes_fetched() == 0
    # Some of an index is never read.
    assert fetched_again > 2 * len(list(cache.iterdir()))


@pytest.mark.parametrize("has_checksums", [True, False])
def test_verify_reads_the_bucket_and_a_block_from_before_a_repair_is_dropped(
    server, proxy, key, tmp_path, has_checksums
):
    local = STORE.save(tmp_path / "store")
    if not has_checksums:
        without_checksums(local.path)
    upload(server[1], local.path, key)
    url, tokens = f"s3://data/{key}", f"{key}/tokens/{Path(local.prefixes[0]).name}.bin"
    warm = tokpack.open(url)
    assert documents(warm) == documents(warm) == documents(STORE)
    flip_object(server[1], tokens, 8 * 100_000)
    with pytest.raises(tokpack.StoreError, match=f"{tokens} is damaged"):
        warm.verify()

    # Its neighbours bring the damaged block into the cache.
    cache = {"cache_dir": tmp_path / "other"}
    reader = tokpack.open(url, **cache)
    assert [reader[index].tolist() for index in range(20)] == documents(STORE)[:20]
    flip_object(server[1], tokens, 8 * 100_000)
    if not has_checksums:
        assert documents(tokpack.open(url, **cache)) != documents(STORE)
        reader.verify()
    assert documents(tokpack.open(url, **cache)) == documents(STORE)


def test_a_store_in_a_bucket_is_repaired(server, proxy, key, tokenize, tmp_path):
    path = write(tmp_path / "a.jsonl", TEXTS)
    store = tokenize(path, f"s3://data/{key}", unit_bytes=1000)
    sound = objects(server[1], f"{key}/")
    flip_object(server[1], f"{store.prefixes[1].removeprefix('s3://data/')}.bin", 5)
    tokenize(path, store.path, unit_bytes=1000, repair=True)
    assert objects(server[1], f"{key}/") == sound


@pytest.mark.parametrize("lengths", [(20, 400), (100, 1100)])
def test_a_shuffled_epoch_fetches_at_most_twice_what_it_uses(proxy, key, lengths):
    local = random_store(8000, lengths)
    local.save(f"s3://data/{key}")
    proxy.fetched = 0
    store = tokpack.open(f"s3://data/{key}", cache_bytes=max(2_000_000, local.counts["tokens"] // 5))
    for _ in tokpack.Loader(tokpack.PackedDataset(store, 2048), global_batch_size=8):
        pass
    print("fetched over used:", proxy.fetched / (2 * local.counts["tokens"]))
    assert proxy.fetched < 2 * 2 * local.counts["tokens"]


class CloudPath:
    """As `etils.epath` has it, or with `downloads` as `cloudpathlib` does."""

    def __init__(self, url, downloads=False):
        self.url, self.downloads = url, downloads

    def __str__(self):
        return self.url

    def __fspath__(self):
        assert not self.downloads
        return self.url


@pytest.mark.parametrize("as_given", [Path, CloudPath, lambda url: CloudPath(url, True), lambda url: "S3" + url[2:]])
def test_a_path_object_and_a_capital_scheme_name_the_bucket(
    server, proxy, key, tokenize, tmp_path, monkeypatch, as_given
):
    monkeypatch.chdir(tmp_path)
    server[1].put_object(Bucket="data", Key=f"{key}/a.jsonl", Body=jsonl(TEXTS))
    store = tokenize(as_given(f"s3://data/{key}/a.jsonl"), as_given(f"s3://data/{key}/store"))
    store.save(as_given(f"s3://data/{key}/saved")).export(as_given(f"s3://data/{key}/pair"), "megatron")
    tokpack.pack(store, 64, output=as_given(f"s3://data/{key}/a.plan"))
    assert {"store/manifest.json", "saved/manifest.json", "pair.bin", "a.plan"} <= set(objects(server[1], f"{key}/"))
    assert len(tokpack.open(as_given(f"s3://data/{key}/pair"))) == len(TEXTS)
    assert len(tokpack.PackPlan.load(as_given(f"s3://data/{key}/a.plan")))
    assert not list(tmp_path.glob("[sS]3:"))


PASSING_ERRORS = {
    "timeout": (".bin", error_reply(400, "RequestTimeout")),
    "520": (".bin", (520, {})),
    "conflict": ("manifest.json", error_reply(409, "ConditionalRequestConflict")),
}


@pytest.mark.parametrize("error", PASSING_ERRORS)
def test_a_job_outlasts_a_passing_error(proxy, key, tokenize, error):
    ending, reply = PASSING_ERRORS[error]
    refuse_once(proxy, lambda request: request.command == "PUT" and request.path.endswith(ending), reply)
    assert tokenize([{"text": "a"}], f"s3://data/{key}").verify()["documents"] == proxy.refused == 1


@pytest.mark.parametrize("reply", [error_reply(409, "ConditionalRequestConflict"), error_reply(412, "Precondition")])
def test_a_manifest_that_cannot_be_written_costs_no_finished_work(
    proxy, key, tmp_path, byte_tokenizer, monkeypatch, reply
):
    monkeypatch.setenv("TOKPACK_PATIENCE_SECONDS", "0.3")
    proxy.refusal = lambda request: reply if request.command == "PUT" and "manifest.json" in request.path else None
    command = "tokenize", write(tmp_path / "a.jsonl", TEXTS), "-t", byte_tokenizer, "-o", f"s3://data/{key}", "--json"
    assert b"again" in run_cli(*command, status=1).stderr
    proxy.refusal = lambda request: None
    assert json.loads(run_cli(*command).stdout)["units_written"] == 0


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("overwrite", [False, True])
def test_an_upload_outlasts_the_loss_of_its_last_reply(proxy, key, large, overwrite):
    store, is_first = random_store(16_000 if large else 10), threading.Lock()

    def lose_it(request, body):
        is_last = request.command == "POST" and "uploadId" in request.path if large else request.command == "PUT"
        if is_last and is_first.acquire(blocking=False):
            # S3 forgets an upload once it is complete.
            gone = error_reply(404, "NoSuchUpload")
            proxy.refusal = lambda later: gone if large and later.path == request.path else None
            return None
        return body

    proxy.edit_reply = lose_it
    store.export(f"s3://data/{key}", "megatron", overwrite=overwrite)
    assert is_first.locked() and tokpack.open(f"s3://data/{key}").fingerprint == store.fingerprint


@pytest.mark.parametrize("format", ["megatron", "olmo", "parquet"])
def test_an_export_does_not_replace_one_that_came_meanwhile(server, proxy, key, format):
    is_first, rivals = threading.Lock(), []

    def let_a_rival_go_first(request):
        if request.command == "PUT" and is_first.acquire(blocking=False):
            STORE.select([0]).export(f"s3://data/{key}", format)
            rivals.append(objects(server[1], key))

    proxy.before_reply = let_a_rival_go_first
    with pytest.raises(tokpack.StoreError, match="another run has written"):
        STORE.export(f"s3://data/{key}", format)
    assert [objects(server[1], key)] == rivals


def test_without_the_right_to_list_all_that_is_named_is_read(server, proxy, key, tokenize):
    store = tokenize([{"text": text} for text in TEXTS], f"s3://data/{key}/store")
    store.export(f"s3://data/{key}/pair", "megatron")
    store.export(f"s3://data/{key}/olmo", "olmo")
    present = {f"/data/{key}/{name}" for name in objects(server[1], f"{key}/")}
    # To such a role, S3 does not even say that an object is missing.
    proxy.refusal = lambda request: None if request.path in present else error_reply(403, "AccessDenied")
    for name in ("store", "pair", "olmo/token_ids_part_0000.npy"):
        assert documents(tokpack.open(f"s3://data/{key}/{name}")) == documents(store)
    again = tokpack.open(store.path)
    assert again.decode(3) == "text 3<eos>" and again.verify()["documents"] == len(TEXTS)
    with pytest.raises(tokpack.TokpackError, match="may not list the bucket"):
        tokpack.open(f"s3://data/{key}/olmo")


def test_an_overwrite_needs_no_bulk_delete(server, proxy, key):
    proxy.refusal = lambda request: error_reply(501, "NotImplemented") if "?delete" in request.path else None
    for store in (STORE, STORE.select([0])):
        store.save(f"s3://data/{key}/store", overwrite=True)
        store.export(f"s3://data/{key}/pair", "megatron", overwrite=True)
    assert len([name for name in objects(server[1], f"{key}/") if name.endswith((".bin", "job.json"))]) == 2


LISTINGS = {
    "an empty part": (lambda body: body.replace(b"/b.jsonl", b"//b.jsonl"), r"//b\.jsonl.*Rename that object"),
    "version 1": (lambda body: body.replace(b"<IsTruncated>false", b"<IsTruncated>true"), "cuts long listings short"),
}


@pytest.mark.parametrize("listing", LISTINGS)
def test_a_listing_that_cannot_be_used_is_refused_by_its_cause(server, proxy, key, tokenize, listing):
    edit, message = LISTINGS[listing]
    for name in "ab":
        server[1].put_object(Bucket="data", Key=f"{key}/{name}.jsonl", Body=jsonl([name]))
    proxy.edit_reply = lambda request, body: edit(body) if b"b.jsonl" in body and "list-type" in request.path else body
    with pytest.raises(tokpack.InputError, match=message):
        tokenize(f"s3://data/{key}")
    assert len(tokenize([f"s3://data/{key}/{name}.jsonl" for name in "ab"])) == 2


REFUSALS = {
    "Set AWS_REGION=eu-north-1": (301, {"x-amz-bucket-region": "eu-north-1"}),
    "Set AWS_REGION=eu-west-3": (
        400,
        {},
        b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-3</Region>",
    ),
    "no such bucket": error_reply(404, "NoSuchBucket"),
    "clock is wrong": error_reply(403, "RequestTimeTooSkewed"),
    "have expired": error_reply(400, "ExpiredToken"),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_its_real_cause(proxy, tokenize, cause):
    proxy.refusal = lambda request: REFUSALS[cause]
    with pytest.raises(tokpack.TokpackError, match=cause) as raised:
        tokenize("s3://data/folder")
    assert "Check the URL, the endpoint and the credentials" not in str(raised.value)


@pytest.mark.parametrize("endpoint", ["127.0.0.1:{}", "http://", "http://127.0.0.1:{} /"])
def test_an_endpoint_that_is_no_url_is_refused(proxy, monkeypatch, endpoint):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint.format(proxy.server_port))
    with pytest.raises(tokpack.StoreError, match="Set AWS_ENDPOINT_URL to one that begins with"):
        tokpack.open("s3://data/store")


@pytest.mark.parametrize("host", ["storage.localhost", "data.storage.localhost"])
def test_the_virtual_hosted_style_keeps_the_buckets_name(proxy, monkeypatch, host):
    proxy.refusal = lambda request: (404, {})
    monkeypatch.setenv("AWS_PROXY_URL", f"http://127.0.0.1:{proxy.server_port}")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{host}")
    monkeypatch.setenv("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "true")
    with pytest.raises(tokpack.FileError):
        tokpack.PackPlan.load("s3://data/a.plan")
    assert proxy.requests == [("HEAD", "http://data.storage.localhost/a.plan")]


@pytest.fixture
def use_profile(proxy, key, tmp_path, monkeypatch):
    """Saves a store, and then leaves only a profile to reach it by."""
    STORE.save(f"s3://data/{key}")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    proxy.requests.clear()

    def use(settings):
        monkeypatch.setenv("AWS_CONFIG_FILE", str(write(tmp_path / "config", f"[profile work]\n{settings}".encode())))
        monkeypatch.setenv("AWS_PROFILE", "work")

    return use


def test_a_profile_gives_the_keys_the_region_and_the_endpoint(proxy, key, use_profile, monkeypatch):
    signatures = []
    proxy.before_reply = lambda request: signatures.append(request.headers["Authorization"])
    keys = f"aws_access_key_id = made-up-key\naws_secret_access_key = {SECRET}"
    use_profile(f"{keys}\nregion = eu-north-1\nendpoint_url = http://127.0.0.1:{proxy.server_port}")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    # If the profile's endpoint were not taken, the request would still end here.
    monkeypatch.setenv("AWS_PROXY_URL", f"http://127.0.0.1:{proxy.server_port}")
    assert np.array_equal(tokpack.open(f"s3://data/{key}")[5], STORE[5])
    assert signatures and all("/eu-north-1/" in signature for signature in signatures)


def test_a_profile_can_run_a_program(key, use_profile, tmp_path):
    keys = {"Version": 1, "AccessKeyId": "made-up-key", "SecretAccessKey": SECRET}
    use_profile(f"credential_process = cat {write(tmp_path / 'keys.json', json.dumps(keys).encode())}")
    assert len(tokpack.open(f"s3://data/{key}")) == len(STORE)


def test_a_profile_that_cannot_be_used_is_an_error_and_never_the_machines_role(
    proxy, key, use_profile, monkeypatch, tmp_path
):
    monkeypatch.setenv("HOME", str(tmp_path))
    sign_on = f"sso_start_url = http://127.0.0.1:{proxy.server_port}\nsso_region = us-east-1\nsso_account_id = 1"
    use_profile(f"{sign_on}\nsso_role_name = reader")
    with pytest.raises(tokpack.StoreError, match=r"SSO Token.*aws sso login"):
        tokpack.open(f"s3://data/{key}")
    monkeypatch.setenv("AWS_PROFILE", "mistyped")
    with pytest.raises(tokpack.StoreError, match=r"profile \(mistyped\) could not be found"):
        tokpack.open(f"s3://data/{key}")
    write(tmp_path / "hiding/botocore.py", b"raise ModuleNotFoundError")
    monkeypatch.setenv("PYTHONPATH", ":".join([str(tmp_path / "hiding"), *sys.path]))
    with pytest.raises(tokpack.StoreError, match=r"pip install 'tokpack\[aws\]'"):
        tokpack.open(f"s3://data/{key}")
    assert not proxy.requests
