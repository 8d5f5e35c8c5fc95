import html.parser
import json
import os
import re
import subprocess
import sys

import pytest
import tokpack
from common import GPT2, TOKPACK, mixed_texts, run_cli, write
from small_chats import PLAIN, chat
from test_foreign import megatron

HOSTILE = '<script>alert(1)</script><img src="http://127.0.0.1:9/x">\x1b[2J'


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.charts = re.findall('<img alt="(.*?)"', path.read_text())
        rows = re.findall("<tr>(.*?)</tr>", path.read_text())
        self.rows = [[html.unescape(cell) for cell in re.findall("<t[dh].*?>(.*?)</t[dh]>", row)] for row in rows]
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_markup_stays_text_and_nothing_is_fetched(tokenize, tmp_path):
    path = write(tmp_path / "<i>x.jsonl", [chat(HOSTILE, HOSTILE + str(99**number * 7**60)) for number in range(9)])
    store = tokenize(path, tmp_path / "<u>out", chat_template=PLAIN)
    assert store.report(tmp_path / "report.html") == []
    page = Page(tmp_path / "report.html")
    assert not page.tags & {"script", "i", "u", "user"} and all(link.startswith("data:") for link in page.links)
    assert all(
        part in page.text for part in (HOSTILE.replace("\x1b", "\\x1b"), "<i>x.jsonl, line 1", "<u>out", "Packed rows")
    )
    assert f"{store.counts['trained_tokens']:,}trained tokens" in page.text and "mark" in page.tags


def test_unread_keys_are_listed_as_text(run, tmp_path):
    with pytest.warns(tokpack.TokenLossWarning):
        run(chat("q", {"content": "a", "<script>x_y": 1})).report(tmp_path / "a.html")
    page = Page(tmp_path / "a.html")
    assert "unread key: <script>x_y" in page.text and "script" not in page.tags


def test_warnings(tokenize, tmp_path):
    texts = ["plain", "<s><s>twice", "a </s> b", "plain"]
    store = tokenize(write(tmp_path / "a.jsonl", texts), tokenizer="FacebookAI/roberta-base", special_tokens="match")
    found = tokpack.TokenStore.concat([store, tokpack.TokenStore.from_tokens([[5, 6]])]).report(tmp_path / "a.html")
    expected = [
        ("1 of 5", "no EOS", 4),
        ("1 of 5", "BOS twice", 1),
        ("2 of 5", "control token", 1),
        ("1 of 5", "same tokens", 3),
    ]
    for warning, (count, what, first) in zip(found, expected, strict=True):
        assert warning.startswith(count) and what in warning and warning.endswith(f"document {first}.")


def test_figures_by_file_and_by_column(tokenize, tmp_path, byte_tokenizer):
    first = [{"text": "abc", "lang": "en"}, {"text": "abc", "lang": "<b>"}]
    inputs = [write(tmp_path / "in/a.jsonl", first), write(tmp_path / "in/b.jsonl", ["é" * 5 + "a"])]
    tokenize(inputs, keep=["lang"]).report(tmp_path / "a.html")
    page = Page(tmp_path / "a.html")
    for row in [
        ["a.jsonl", "2", "8", "40.0%", "50.0%", "0.75"],
        ["b.jsonl", "1", "12", "60.0%", "0.0%", "0.92"],
        ["<b>", "1", "4", "20.0%", "100.0%", "0.75"],
        ["en", "1", "4", "20.0%", "0.0%", "0.75"],
        ["(no value)", "1", "12", "60.0%", "0.0%", "0.92"],
    ]:
        assert row in page.rows
    for part in f"Tokenizer: {byte_tokenizer}", "4tokens in duplicates (20.0%)", "0.85bytes per token":
        assert part in page.text
    assert "mark" not in page.tags and "trained" not in page.text.lower()


def test_many_values_are_summed_up_and_bytes_per_token_are_near_the_truth(tokenize, tmp_path):
    texts = mixed_texts(2000)
    records = [{"text": text, "score": at / 1000, "site": f"s{at % 40}"} for at, text in enumerate(texts)]
    store = tokenize(records, tokenizer=GPT2, keep=["score", "site"], special_tokens="text")
    store.report(tmp_path / "a.html")
    page = Page(tmp_path / "a.html")
    by_name = {row[0]: row for row in page.rows}
    assert by_name["0 to 0.399"][1:3] == ["400", f"{store.lengths[:400].sum():,}"]
    assert by_name["26 others"][1] == "1,300"
    shown = float(re.search(r"%\)([\d.]+)bytes per token", page.text)[1])
    assert shown == pytest.approx(len("".join(texts).encode()) / store.counts["tokens"], rel=0.05)


@pytest.mark.parametrize(
    ("value", "names"),
    [
        (lambda at: at if at >= 80 else 0, ["0", "80 to 99"]),
        (lambda at: 1.7e9 + at * 10.5, ["1700000000 to 1700000199.5", "1700000840 to 1700001039.5"]),
        (lambda at: "x" * 90 + str(at % 2), ["x" * 40 + "…" + "x" * 39 + digit for digit in "01"]),
    ],
)
def test_a_columns_groups_can_be_told_apart(tokenize, tmp_path, value, names):
    tokenize([{"text": "a", "v": value(at), "id": f"#{at}"} for at in range(100)], keep=["v", "id"]).report(
        tmp_path / "a.html"
    )
    page = Page(tmp_path / "a.html")
    assert set(names) <= {row[0] for row in page.rows} and "By id\nNo two documents" in page.text


def test_one_of_the_usual_lengths_holds_the_longest_chat(tmp_path):
    sequences = [[1] * 20] * 30 + [[1] * 1347]
    tokpack.TokenStore.from_tokens(sequences, loss_masks=sequences).report(tmp_path / "a.html")
    assert ["2,048", "best-fit", "1", "4.93%", "0.00%", "0"] in Page(tmp_path / "a.html").rows


@pytest.mark.parametrize(
    ("lengths", "charts"),
    [([6, 6], []), ([4, 4], ["Padding, on a log scale"]), ([2, 4], ["Share of documents", "Share of tokens"])],
)
def test_no_chart_is_empty(tmp_path, lengths, charts):
    store = tokpack.TokenStore.from_tokens([[1] * length for length in lengths])
    store.report(tmp_path / "a.html", seq_lens=[6])
    assert Page(tmp_path / "a.html").charts == charts


def test_other_tools_files(tmp_path):
    result = json.loads(
        run_cli("report", megatron(tmp_path / "data"), "-o", tmp_path / "a.html", "--seq-len", 4, "--json").stdout
    )
    assert "Pass eos_id (--eos-id)" in result["warnings"][0] and "3 4 5" in Page(tmp_path / "a.html").text


def test_pack_prints_the_comparison(tokenize, tmp_path):
    store = tokenize(write(tmp_path / "a.jsonl", mixed_texts(300)))
    rows = [
        line.split()
        for line in run_cli("pack", store.path, "--seq-len", 64, 512, "--compare").stdout.decode().splitlines()
    ]
    assert len(rows) == 9 and rows[6][:3] == ["tight", "512", str(len(tokpack.pack(store, 512, strategy="tight")))]


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    store = tokpack.TokenStore.from_tokens([[1, 2]])
    for module, extra, use in [
        ("matplotlib", "report", lambda: store.report(tmp_path / "a.html")),
        (
            "torch",
            "torch",
            lambda: tokpack.Loader(tokpack.PackedDataset(store, 2), global_batch_size=1, return_tensors="pt"),
        ),
        ("pyarrow", "hf", lambda: store.export(tmp_path / "a.parquet", "parquet")),
    ]:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(ModuleNotFoundError, match=rf"pip install 'tokpack\[{extra}\]'"):
            use()


def test_completion(tmp_path):
    assert b"tokpack" in run_cli("completion", "bash").stdout
    line, answers = "tokpack tokenize --chat", tmp_path / "answers"
    asked = {
        "_ARGCOMPLETE": "1",
        "COMP_LINE": line,
        "COMP_POINT": str(len(line)),
        "_ARGCOMPLETE_STDOUT_FILENAME": str(answers),
    }
    subprocess.run(TOKPACK, env={**os.environ, **asked}, check=True)
    assert answers.read_text().split() == ["--chat-template"]
