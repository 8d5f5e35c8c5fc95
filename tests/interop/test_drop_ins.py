"""The drop-ins beside ModelOpt itself, and beside megatron-core's builder."""

import gzip
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
import tokpack
import trl
from chats import CLOCK, CONVERSATIONS, OSLO, WEATHER, call, reply, user
from common import GPT2, jsonl, mixed_texts, tree, write
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from modelopt.torch.utils.plugins.megatron_preprocess_data import megatron_preprocess_data as original
from tokpack.compat import megatron, modelopt
from transformers import AutoTokenizer

pytestmark = pytest.mark.filterwarnings("ignore::tokpack.TokenLossWarning")

SMOLLM2, ROBERTA = "HuggingFaceTB/SmolLM2-135M-Instruct", "FacebookAI/roberta-base"
TEXTS = [{"text": text, "title": text[:9] if at % 7 else ""} for at, text in enumerate(mixed_texts(120))]
CHATS = [
    *CONVERSATIONS[:16],
    *CONVERSATIONS[18:26],
    {"messages": [user("q"), call('{"city":  "Oslo"}'), reply("a")], "tools": [WEATHER]},
    {"messages": [user("q"), call("not json", reasoning_content="why")], "tools": [WEATHER]},
    {"messages": [user("q"), call(OSLO)], "tools": None},
    {"messages": []},
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write(folder / "in/a.v1.jsonl", jsonl(TEXTS[:50]) + b"\n{broken\n" + jsonl(TEXTS[50:80]))
    write(folder / "in/b.jsonl.gz", gzip.compress(jsonl(TEXTS[80:])))
    write(folder / "chats.jsonl", CHATS)
    write(folder / "hub/train.jsonl", TEXTS[:90])
    write(folder / "hub/test.jsonl", TEXTS[90:])
    write(folder / "chat-hub/train.jsonl", CONVERSATIONS[:6] + CONVERSATIONS[11:13])
    # `datasets` keeps the tools and the contents of these as JSON in strings.
    mixed = [
        {"messages": [user("q"), reply("Café\nopen")], "tools": [WEATHER]},
        {"messages": [user("q"), call(OSLO)], "tools": [CLOCK]},
    ]
    write(folder / "mixed-hub/train.jsonl", mixed)
    qwen = AutoTokenizer.from_pretrained(SMOLLM2)
    qwen.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
    qwen.save_pretrained(folder / "qwen")
    return folder


@pytest.fixture(autouse=True)
def in_data(data, tmp_path, monkeypatch):
    monkeypatch.chdir(data)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", data / "cache")
    monkeypatch.setattr("tokpack._util.storage.cache_home", lambda: tmp_path / "cache")


CHAT = {"jsonl_paths": "chats.jsonl", "json_keys": "messages", "tokenizer_name_or_path": "qwen"}
MATRIX = [
    {"input_dir": "in"},
    {"input_dir": "in", "append_eod": True, "json_keys": ["text", "title"], "strip_newlines": True, "log_interval": 7},
    {"jsonl_paths": ["in/b.jsonl.gz", "in/a.v1.jsonl"], "max_sequence_length": 9, "append_eod": True},
    {
        "jsonl_paths": "in/b.jsonl.gz",
        "tokenizer_name_or_path": ROBERTA,
        "append_eod": True,
        "json_keys": ["title", "text"],
    },
    {"jsonl_paths": "in/b.jsonl.gz", "tokenizer_name_or_path": "HuggingFaceTB/SmolLM3-3B", "max_sequence_length": 3},
    {"input_dir": "in", "tokenizer_name_or_path": SMOLLM2, "workers": 2},
    *({"input_dir": "in", "max_tokens": most, "json_keys": ["text", "title"]} for most in (1, 3000, 9000, 10**6)),
    *({**CHAT, "reasoning_content": mode} for mode in ("strip", "inline", "native")),
    {**CHAT, "tokenizer_name_or_path": SMOLLM2, "append_eod": True, "max_sequence_length": 40, "strip_newlines": True},
    {"hf_dataset": "mixed-hub", "json_keys": "messages", "tokenizer_name_or_path": "qwen"},
    {"hf_dataset": "hub", "json_keys": ["text", "title"]},
    {"hf_dataset": "hub", "hf_name": "default", "hf_split": "test", "hf_max_samples_per_split": 11},
    {"hf_dataset": "hub", "max_tokens": 9000, "append_eod": True},
    {"hf_dataset": "hub", "hf_streaming": True, "hf_max_samples_per_split": 11},
    {"hf_dataset": "hub", "hf_streaming": True, "max_tokens": 500},
    {
        "hf_dataset": "chat-hub",
        "json_keys": "messages",
        "tokenizer_name_or_path": "qwen",
        "reasoning_content": "inline",
    },
]


@pytest.mark.parametrize("options", MATRIX, ids=str)
def test_prefixes_and_bytes_are_modelopts(tmp_path, capsys, options):
    options = {"tokenizer_name_or_path": GPT2, "output_dir": tmp_path / "out", **options}
    expected = original(**options)
    (tmp_path / "out").rename(tmp_path / "theirs")
    capsys.readouterr()
    assert modelopt.megatron_preprocess_data(**options) == expected
    assert tree(tmp_path / "out") == tree(tmp_path / "theirs") != {}
    assert capsys.readouterr().out.split()[-len(expected) :] == expected


def test_silent_losses_are_reported_or_refused(tmp_path, capsys):
    def run(**options):
        return modelopt.megatron_preprocess_data(
            **{"tokenizer_name_or_path": GPT2, "output_dir": tmp_path / "out", **options}
        )

    with pytest.warns(tokpack.TokenLossWarning, match=r"1 of 81 records were left out: .*line 52 \(invalid_json\)"):
        (prefix,) = run(jsonl_paths="in/a.v1.jsonl")
    tokens = tokpack.open(prefix).counts["tokens"]
    run(jsonl_paths="in/a.v1.jsonl")
    assert "up to date" in capsys.readouterr().out
    run(jsonl_paths="in/a.v1.jsonl", append_eod=True)
    assert tokpack.open(prefix).counts["tokens"] == tokens + 80
    with pytest.raises(ValueError, match="the stem 'b'"):
        run(jsonl_paths=["in/b.jsonl.gz", "elsewhere/b.jsonl"])
    with pytest.raises(tokpack.TokpackError, match="no chat template"):
        run(**CHAT | {"tokenizer_name_or_path": GPT2})
    with pytest.raises(tokpack.InputError, match=r"line 2: .*missing_field"):
        run(jsonl_paths=write(tmp_path / "null.jsonl", [{"text": "a"}, {"text": None}]))
    path = write(tmp_path / "none.jsonl", [{"messages": [user("q"), reply(None, reasoning_content="why")]}])
    with pytest.warns(tokpack.TokenLossWarning, match="reasoning and no content"):
        (prefix,) = run(**CHAT | {"jsonl_paths": path, "reasoning_content": "inline"})
    assert "None" not in AutoTokenizer.from_pretrained("qwen").decode(tokpack.open(prefix)[0])
    with pytest.warns(UserWarning, match="without a cap"):
        run(hf_dataset="hub", hf_streaming=True)


def test_the_modelopt_command(tmp_path):
    flags = [
        "--input_dir",
        "in",
        "--output_dir",
        tmp_path / "out",
        "--tokenizer",
        GPT2,
        "--append_eod",
        "--max_tokens",
        "50",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "tokpack.compat.modelopt", *flags], capture_output=True, text=True, check=True
    )
    assert done.stdout.split()[-1] == f"{tmp_path}/out/a.v1_text_tokens50"


@pytest.mark.parametrize("name", [GPT2, ROBERTA, "HuggingFaceTB/SmolLM3-3B"])
@pytest.mark.parametrize(
    "flags", [[], ["--append-eod"], ["--append-eod", "--tokenizer-hf-no-include-special-tokens"]], ids=str
)
def test_megatrons_builder_writes_the_same_files(tmp_path, name, flags):
    records = [*TEXTS[:30], {"text": ["One.", "", "Two, three."], "title": []}, {"text": "", "title": [""]}]
    arguments = [
        "--input",
        write(tmp_path / "data.jsonl", records),
        "--output-prefix",
        tmp_path / "ours/p",
        "--workers",
        2,
    ]
    arguments += ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", name, "--json-keys", "text", "title"]
    assert megatron.main([*map(str, arguments), *flags]) == 0
    tokenizer = AutoTokenizer.from_pretrained(name)
    (tmp_path / "theirs").mkdir()
    for key in ("text", "title"):
        builder = IndexedDatasetBuilder(
            f"{tmp_path}/theirs/p_{key}_document.bin", np.uint16 if len(tokenizer) < 65_500 else np.int32
        )
        for value in (record[key] for record in records):
            encoded = (
                tokenizer.encode(text, add_special_tokens=len(flags) < 2)
                for text in ([value] if isinstance(value, str) else value)
            )
            sentences = [ids for ids in encoded if ids]
            if sentences and flags:
                sentences[-1].append(tokenizer.eos_token_id)
            builder.add_document([token for ids in sentences for token in ids], [*map(len, sentences)])
        builder.finalize(f"{tmp_path}/theirs/p_{key}_document.idx")
    assert tree(tmp_path / "ours") == tree(tmp_path / "theirs")


@pytest.mark.parametrize(
    "flags",
    [["--split-sentences"], ["--partitions", "2"], ["--tokenizer-type", "NullTokenizer"], ["--vocab-file", "v"]],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(capsys, flags):
    assert megatron.main(["--input", "chats.jsonl", "--output-prefix", "p", "--tokenizer-model", GPT2, *flags]) == 2
    assert flags[0] in capsys.readouterr().err
