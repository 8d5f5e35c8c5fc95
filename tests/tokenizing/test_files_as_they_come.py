"""Input that is unusual but sound is read whole, and what is refused is refused for its real cause."""

import contextlib
import gzip
import http.server
import io
import json
import struct
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokpack
from common import documents, jsonl, run_cli, write

TEXTS = [f"text {number}" for number in range(40)]


def texts_of(store):
    return [store.decode(index).removesuffix("<eos>") for index in range(len(store))]


def arrow_stream(table):
    with pa.ipc.new_stream(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def test_arrow_streams_in_one_file_are_all_read(tokenize, tmp_path):
    tables = [pa.table({"text": TEXTS[:25]}), pa.table({"other": range(15), "text": TEXTS[25:]})]
    content = b"".join(map(arrow_stream, tables))
    assert texts_of(tokenize(write(tmp_path / "two.arrow", content))) == TEXTS
    with pytest.raises(tokpack.InputError, match="cut off or damaged"):
        tokenize(write(tmp_path / "cut.arrow", content[:-20]))


def test_zeros_after_gzip_are_passed_over_as_python_does_and_other_bytes_are_not(tokenize, tmp_path):
    content = gzip.compress(jsonl(TEXTS[:9])) + bytes(7) + gzip.compress(jsonl(TEXTS[9:])) + bytes(300_000)
    assert gzip.decompress(content) == jsonl(TEXTS)
    assert texts_of(tokenize(write(tmp_path / "padded.jsonl.gz", content))) == TEXTS
    with pytest.raises(tokpack.InputError, match="damaged"):
        tokenize(write(tmp_path / "junk.jsonl.gz", content + b"not gzip at all"))


def test_parquet_that_gives_0_for_a_dictionary_page_that_it_lacks_is_read(tokenize, tmp_path):
    pq.write_table(pa.table({"text": TEXTS}), sink := io.BytesIO(), use_dictionary=False)
    content = sink.getvalue()
    start = len(content) - 8 - struct.unpack("<I", content[-8:-4])[0]
    # In Thrift's compact form: field 9, the data page at byte 4, and then field 12. Field 11 goes between them.
    footer = content[start:-8].replace(b"\x26\x08\x3c", b"\x26\x08\x26\x00\x1c")
    path = write(tmp_path / "odd.parquet", content[:start] + footer + struct.pack("<I", len(footer)) + b"PAR1")
    assert pq.read_metadata(path).row_group(0).column(0).dictionary_page_offset == 0
    assert texts_of(tokenize(path)) == pq.read_table(path)["text"].to_pylist() == TEXTS


@pytest.mark.filterwarnings("ignore::tokpack.TokenLossWarning")
@pytest.mark.parametrize("first", [{"text": None, "id": "a string"}, {"id": "a string"}])
def test_only_a_document_sets_a_columns_type(tokenize, first):
    store = tokenize([first, *({"text": text, "id": 5} for text in TEXTS)], keep=["id"], on_error="skip")
    assert store.column("id").tolist() == [5] * len(TEXTS)


def test_a_very_deep_path_does_not_overflow_the_stack(tmp_path, byte_tokenizer):
    path, depth = ".".join(["a"] * 10_000), 10_000
    file = write(tmp_path / "deep.jsonl", b'{"text": "x", ' + b'"a": {' * (depth - 1) + b'"a": "y"' + b"}" * depth)
    command = "tokenize", file, "-t", byte_tokenizer, "-o", tmp_path / "out", "--max-depth", 100_000
    for flag in ("--keep", "--field"):
        assert b"at most 100 objects deep" in run_cli(*command, flag, path, status=2).stderr


def test_input_within_the_output_is_refused_for_that(tokenize, tmp_path):
    write(tmp_path / "data/raw/a.jsonl", TEXTS)
    for given in ("data", "data/raw", "data/raw/*.jsonl"):
        with pytest.raises(tokpack.InputError, match="is within the output"):
            tokenize(tmp_path / given, tmp_path / "data")
    assert len(tokenize(tmp_path / "data", tmp_path / "data/tokens")) == len(TEXTS)


class Undated(http.server.BaseHTTPRequestHandler):
    """Serves one file, with no ETag and no date."""

    def do_HEAD(self):
        content = self.server.content
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        body = content[int(first) : int(last or len(content)) + 1]
        self.send_response_only(404 if self.path != self.server.name else 206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", len(body))
        self.send_header("Content-Range", f"bytes {first}-{int(first) + len(body) - 1}/{len(content)}")
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(name, content):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Undated) as server:
        server.name, server.content = name, content
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server, f"http://127.0.0.1:{server.server_port}{name}"
        server.shutdown()


def test_a_file_on_the_web_with_no_etag_and_no_date_is_read_again(tokenize):
    with serving("/a.jsonl", jsonl(["cat"])) as (server, url):
        root = tokenize(url).path
        assert texts_of(tokenize(url, root)) == ["cat"]
        server.content = jsonl(["dog"])
        for options in ({}, {"append": True}):
            with pytest.raises(tokpack.MismatchError, match=r"contents of \S+a\.jsonl have changed"):
                tokenize(url, root, **options)
        assert texts_of(tokenize(url, root, overwrite=True)) == ["dog"]


def test_such_a_token_file_is_not_cached(tmp_path):
    options = {"dtype": "uint16", "eos_id": 0, "cache_dir": tmp_path}
    with serving("/a.bin", b"") as (server, url):
        for id in (1, 2):
            server.content = struct.pack("<H", id) * 50_000 + bytes(2)
            assert documents(tokpack.open(url, **options)) == [[id] * 50_000 + [0]]


def test_users_text_cannot_steer_the_terminal_or_forge_a_line(tokenize, tmp_path):
    store = tokenize(write(tmp_path / "a\nrecords  999.jsonl", TEXTS))
    store.filter(store.lengths > 7, reason="\x1b[2Jbad\nforged").save(tmp_path / "saved")
    outputs = [
        run_cli("info", tmp_path / "saved").stdout,
        run_cli("show", store.path, 0).stdout,
        run_cli("info", tmp_path / "no\nforged", status=1).stderr,
    ]
    for output in outputs:
        assert not any(piece in output for piece in (b"\x1b", b"\nforged", b"\nrecords  999"))
    assert rb"\x1b[2Jbad\nforged" in outputs[0] and rb"a\nrecords" in outputs[1] and rb"no\nforged" in outputs[2]


def test_json_output_has_null_for_what_json_lacks(tokenize):
    store = tokenize([{"text": "a", "nan": float("nan"), "far": float("inf")}], keep=["nan", "far"])
    shown = json.loads(run_cli("show", store.path, 0, "--json").stdout, parse_constant=pytest.fail)
    assert shown["columns"] == {"nan": None, "far": None}


@pytest.mark.parametrize(
    "value", ["!!bool maybe", "!!timestamp soon", '!!int ""', '!!float ""', "!!binary é", "!!set a"]
)
def test_a_yaml_tag_that_does_not_fit_is_an_error_with_its_line(tmp_path, value):
    stages = "stages:\n  - {tokens: 8, seq_len: 8, global_batch_size: 1}\n"
    path = write(tmp_path / "run.yaml", f"sources:\n  web: store\nseed: {value}\n{stages}".encode())
    assert b"run.yaml, line 3: " in run_cli("forecast", path, status=1).stderr
