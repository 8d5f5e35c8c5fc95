"""Tokenizers by name, through the Hub's own client, from a small stand-in for the Hub on this machine."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import pytest
import tokpack
from common import GPT2, as_records, run_cli, write
from vocabularies import family

FIRST, SECOND, EMPTY = "a" * 40, "b" * 40, "c" * 40
REFS = {"org/model": {"main": SECOND, "v1": FIRST, FIRST: FIRST, SECOND: SECOND}, "org/weights": {"main": EMPTY}}


def files_at(commit):
    config = {"eos_token": "</s>" if commit == FIRST else "<|im_end|>"}
    files = {"tokenizer.json": family("o200k"), "tokenizer_config.json": config, "tokenizer.model": "never fetched"}
    return {
        name: json.dumps(each).encode() for name, each in ({"config.json": {}} if commit == EMPTY else files).items()
    }


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        self.server.requests.append(self.path)
        if self.server.is_busy:
            return 429, {}, b""
        path = self.path.partition("?")[0].removeprefix("/api/models")
        name, verb, revision, file = re.fullmatch(r"/(org/\w+)(?:/(\w+)/(\w+))?(?:/(.*))?", path).groups()
        if (commit := REFS[name].get(revision or "main")) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = files_at(commit)
        if verb == "resolve":
            return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()}, files[file]
        if verb == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for path, content in files.items()
            ]
            return 200, {}, json.dumps(tree).encode()
        info = {"id": name, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
        return 200, {}, json.dumps(info).encode()

    def do_HEAD(self):
        status, headers, body = self.answer() if "/org/" in self.path else (404, {}, b"")
        self.send_response(status)
        for header in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(*header)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = []
        server.is_busy = False
        server.environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_CACHE": str(tmp_path / "hf/hub"),
            "HF_HUB_OFFLINE": "0",
            "XDG_CACHE_HOME": str(tmp_path / "cache"),
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def job(hub, tmp_path):
    """Returns the store, or for a job that must fail, what it said."""
    source, outputs = write(tmp_path / "in.jsonl", ["the"]), (tmp_path / f"out-{number}" for number in count())

    def run(name, *flags, status=0, **environment):
        output = next(outputs)
        done = run_cli(
            "tokenize", source, "-t", name, "-o", output, *flags, status=status, env=hub.environment | environment
        )
        return done.stderr.decode() if status else tokpack.open(output)

    return run


def test_a_revision_is_fetched_once_and_its_commit_recorded(hub, job):
    for _ in range(2):
        hub.requests.clear()
        stores = [job("org/model"), *(job("org/model", "--tokenizer-revision", each) for each in ("v1", FIRST))]
        assert [store.decode(0) for store in stores] == ["the<|im_end|>", "the</s>", "the</s>"]
        assert [store.tokenizer_revision for store in stores] == [SECOND, FIRST, FIRST]
        assert not [path for path in hub.requests if "tokenizer.model" in path]
    assert hub.requests == [] and stores[0].tokenizer_name == "org/model"
    assert "at the revision 'v2'" in job("org/model", "--tokenizer-revision", "v2", status=1)


def test_a_partial_cache_is_completed_once_the_hub_answers(hub, job):
    fetch_one = "import huggingface_hub; huggingface_hub.hf_hub_download('org/model', 'tokenizer.json')"
    subprocess.run([sys.executable, "-c", fetch_one], env=hub.environment, check=True)
    said = job("org/model", status=1, HF_HUB_OFFLINE="1")
    assert "may lack its special tokens" in said and "names no EOS" in said
    assert job("org/model").decode(0) == "the<|im_end|>"


def test_a_busy_hub_is_an_error_where_the_cache_may_lack_the_chat_template(hub, job):
    fetch = "import huggingface_hub; huggingface_hub.snapshot_download('org/model', allow_patterns='*.json')"
    subprocess.run([sys.executable, "-c", fetch], env=hub.environment, check=True)
    hub.is_busy = True
    said = job("org/model", status=1)
    assert "Hub is busy" in said and "429" in said and "Run again later" in said
    hub.is_busy = False
    job("org/model")
    hub.is_busy = True
    assert job("org/model").decode(0) == "the<|im_end|>"


def test_the_older_variable_for_the_cache_is_followed_offline(hub, job, tmp_path):
    del hub.environment["HF_HUB_CACHE"]
    elsewhere = {"HUGGINGFACE_HUB_CACHE": str(tmp_path / "elsewhere")}
    assert job("org/model", **elsewhere).fingerprint == job("org/model", HF_HUB_OFFLINE="1", **elsewhere).fingerprint


def test_a_data_set_whose_configs_only_the_hub_knows_is_refused_offline(hub, tmp_path, byte_tokenizer):
    folder = write(tmp_path / "texts/train.jsonl", ["a", "b"]).parent
    environment = hub.environment | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "datasets")}
    load = f"import datasets; datasets.load_dataset({str(folder)!r})"
    subprocess.run([sys.executable, "-c", load], env=environment, check=True)
    # A data set from the Hub is cached in the same way, under its owner's name.
    (tmp_path / "datasets/texts").rename(tmp_path / "datasets/org___texts")
    command = "tokenize", "--hf-dataset", "org/texts", "-t", byte_tokenizer, "-o", tmp_path / "out"
    assert b"configs of org/texts are not known" in run_cli(*command, status=1, env=environment).stderr
    run_cli(*command, "--hf-config", "default", env=environment)
    assert len(tokpack.open(tmp_path / "out")) == 2


def test_a_streamed_draw_says_that_it_is_no_fair_sample(tmp_path, tokenize):
    folder = write(tmp_path / "texts/train.jsonl", [f"text {number}" for number in range(50)]).parent
    with pytest.warns(UserWarning, match="no fair sample"):
        assert len(tokenize(tokpack.HubDataset(str(folder), streaming=True, max_records=5))) == 5


def test_a_repository_without_a_tokenizer(job):
    said = job("org/weights", status=1)
    assert "org/weights on the Hugging Face Hub has no tokenizer: none of tokenizer.json, tekken.json" in said


def test_every_reader_takes_a_revision_of_a_real_model(tokenize, tmp_path, byte_tokenizer):
    commit, source = tokenize(as_records(["a"]), tokenizer=GPT2).tokenizer_revision, write(tmp_path / "in.jsonl", ["a"])
    options = {"tokenizer": GPT2, "tokenizer_revision": commit}
    assert re.fullmatch("[0-9a-f]{40}", commit)
    assert tokpack.JsonlDataset(source, cache_dir=tmp_path / "cache", **options).tokenizer_revision == commit
    assert next(iter(tokpack.StreamingDataset(source, seq_len=2, **options)))["input_ids"].tolist() == [64, 50256]
    with pytest.raises(ValueError, match="is for a name on the Hub"):
        tokenize(source, tokenizer_revision="main")
