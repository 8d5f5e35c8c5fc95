"""Work outlasts a bucket's passing faults, and fails at once on the others."""

import email.utils
import http.server
import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import tokpack
from common import TOKPACK, hear_ctrl_c, jsonl, mixed_texts, random_store
from relay import OUTAGES, Relay
from servers import free_ports, objects, s3_variables

OUTAGE_SECONDS = 60
TRAINING = """
import hashlib, sys, tokpack
rows = tokpack.PackedDataset(tokpack.open(sys.argv[1], cache_bytes=1_000_000), 2048)
digest = hashlib.sha256()
for batch in tokpack.Loader(rows, global_batch_size=8):
    digest.update(batch["input_ids"])
print(digest.hexdigest())
"""


@pytest.fixture(scope="module")
def data(server):
    server[1].put_object(Bucket="data", Key="text.jsonl", Body=jsonl(mixed_texts(3000)) * 20)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in s3_variables(server[0]).items():
            patch.setenv(name, value)
        random_store(5000).save("s3://data/outlasting")


@pytest.fixture
def begin(server, data, byte_tokenizer, tmp_path):
    """Starts a job or a training run, behind a relay of its own that has an outage in the middle of the work."""
    started = []

    def process(work, outage=None):
        name, relay = f"{tmp_path.name}-{len(started)}", Relay(server[0])
        if outage:
            relay.plan_outage(outage, OUTAGE_SECONDS, after_bytes=3_000_000)
        command = [sys.executable, "-c", TRAINING, "s3://data/outlasting"]
        if work == "job":
            command = [*TOKPACK, "tokenize", "s3://data/text.jsonl", "-t", byte_tokenizer, "-o", f"s3://data/{name}"]
            command += ["--unit-bytes", "2000000"]
        variables = {**os.environ, **s3_variables(relay.port), "XDG_CACHE_HOME": str(tmp_path / name)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, env=variables, preexec_fn=hear_ctrl_c, **pipes))
        return started[-1], relay, name

    yield process
    for each in started:
        each.kill()


def test_a_job_and_a_training_run_outlast_a_minute_of_each_outage(server, begin):
    # They wait side by side, so that all take little more than the minute.
    runs = {(work, outage): begin(work, outage) for work in ("job", "training") for outage in (None, *OUTAGES)}
    results = {}
    for (work, outage), (process, relay, name) in runs.items():
        output, errors = process.communicate(timeout=300)
        assert process.returncode == 0, (work, outage, errors)
        assert relay.outage_began.is_set() == ("Trying again for up to" in errors) == bool(outage), (work, outage)
        results[work, outage] = objects(server[1], f"{name}/") if work == "job" else output
        assert results[work, outage] and results[work, outage] == results[work, None], (work, outage)


@pytest.mark.parametrize("work", ["job", "training"])
@pytest.mark.parametrize("outage", OUTAGES)
def test_ctrl_c_ends_the_wait(begin, work, outage):
    process, relay, _ = begin(work, outage)
    assert relay.outage_began.wait(60)
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    _, errors = process.communicate(timeout=OUTAGE_SECONDS / 4)
    assert process.returncode in (-signal.SIGINT, 128 + signal.SIGINT), errors


def test_the_patience_can_be_set(connect, data, monkeypatch):
    connect().refusal = lambda request: (503, {})
    monkeypatch.setenv("TOKPACK_PATIENCE_SECONDS", "1")
    with pytest.raises(tokpack.TokpackError, match=r"failed for 1 s: 503 .* raise TOKPACK_PATIENCE_SECONDS"):
        tokpack.open("s3://data/outlasting")
    monkeypatch.setenv("TOKPACK_PATIENCE_SECONDS", "long")
    with pytest.raises(tokpack.TokpackError, match="must be a number of seconds"):
        tokpack.open("s3://data/outlasting")


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(connect, data, as_date):
    proxy, times = connect(), []

    def throttle_once(request):
        times.append(time.time())
        if len(times) == 1:
            return 429, {"Retry-After": email.utils.formatdate(times[0] + 3, usegmt=True) if as_date else "2"}

    proxy.refusal = throttle_once
    assert len(tokpack.open("s3://data/outlasting")) == 5000
    assert times[1] - times[0] >= 2


def test_a_wrong_key_and_a_missing_object_are_not_tried_again(connect, data, tokenize, monkeypatch):
    proxy = connect()
    with pytest.raises(tokpack.InputError, match="no such object"):
        tokenize("s3://data/missing.jsonl")
    assert len(proxy.requests) <= 4
    proxy.requests.clear()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(tokpack.StoreError, match="credentials"):
        tokpack.open("s3://data/outlasting")
    assert len(proxy.requests) <= 4


def loader_of(kind, store):
    if kind == "run":
        stages = [tokpack.Stage(16 * 32 * length, seq_len=length, global_batch_size=32) for length in (2048, 1024)]
        return tokpack.Loader(tokpack.Run({"web": store}, stages))
    return tokpack.Loader(tokpack.PackedDataset(store, 2048), global_batch_size=32)


@pytest.mark.parametrize("kind", ["dataset", "run"])
def test_after_an_error_the_same_iterator_goes_on_with_the_same_batches_and_states(connect, data, monkeypatch, kind):
    proxy = connect()
    monkeypatch.setenv("TOKPACK_PATIENCE_SECONDS", "0")
    loader, unbroken = (loader_of(kind, tokpack.open("s3://data/outlasting", cache_bytes=size)) for size in (1, 10**9))
    expected = [(batch["input_ids"].tobytes(), unbroken.state_dict()) for batch in unbroken]
    batches, errors, found = iter(loader), 0, []
    while loader.step < len(loader):
        try:
            batch = next(batches)
        except tokpack.FileError:
            errors += 1
            proxy.refusal = lambda request: None
            continue
        if batch.step == 0:
            proxy.refusal = lambda request: (503, {})
        # The first state is taken during the outage.
        found.append((batch["input_ids"].tobytes(), loader.state_dict()))
    assert errors and found == expected


def google_variables(port):
    key = {"gcs_base_url": f"http://127.0.0.1:{port}", "disable_oauth": True}
    key |= dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
    return {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(key), "GOOGLE_SKIP_SIGNATURE": "true", "GOOGLE_ALLOW_HTTP": "true"}


@pytest.mark.parametrize("scheme, variables", [("s3", s3_variables), ("gs", google_variables)])
def test_an_endpoint_that_has_never_answered_is_not_waited_for(monkeypatch, scheme, variables):
    port = free_ports(1)[0]
    for name, value in variables(port).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(tokpack.StoreError, match=f"127.0.0.1:{port} does not answer.*Check the URL"):
        tokpack.open(f"{scheme}://data/store")


def test_gs_has_the_same_patience(connect, monkeypatch):
    proxy = connect()
    proxy.refusal = lambda request: (503, {})
    for name, value in {**google_variables(proxy.server_port), "TOKPACK_PATIENCE_SECONDS": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(tokpack.StoreError, match="failed for 1 s: 503"):
        tokpack.open("gs://data/store")
    assert proxy.refused > 3


class NoRole(http.server.BaseHTTPRequestHandler):
    """The metadata service of a machine that has no role."""

    def refuse(self):
        self.server.requests += 1
        self.send_error(404)

    do_GET = do_PUT = refuse

    def log_message(self, *_):
        pass


def test_without_keys_the_error_names_anonymous_access_which_asks_no_metadata_service(connect, monkeypatch):
    proxy, metadata = connect(), http.server.ThreadingHTTPServer(("127.0.0.1", 0), NoRole)
    metadata.requests = 0
    threading.Thread(target=metadata.serve_forever, daemon=True).start()
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", f"http://127.0.0.1:{metadata.server_port}")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"):
        monkeypatch.delenv(name)
    with pytest.raises(tokpack.StoreError, match="AWS_SKIP_SIGNATURE=true"):
        tokpack.open("s3://data/outlasting")
    assert metadata.requests and not proxy.requests

    metadata.requests, signatures = 0, []
    proxy.before_reply = lambda request: signatures.append(request.headers["Authorization"])
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    # This bucket is not public.
    with pytest.raises(tokpack.StoreError):
        tokpack.open("s3://data/outlasting")
    assert set(signatures) == {None} and not metadata.requests
