"""What a user's type checker makes of tokpack: `mypy --strict` on the manual's examples, and on mistakes."""

import re
import subprocess
import sys

import pytest
from manual import blocks_of, pages_for

# The Python of each page that needs only tokpack, as one program.
EXAMPLES = {
    page.stem: "".join(each.code for each in blocks_of(page) if (each.environment, each.language) == ("dev", "python"))
    for page in pages_for("dev")
}
PRELUDE = """
import tokpack
from tokpack.results import Counts, LoaderState, StreamState, TracedPiece
from typing_extensions import assert_type
store = tokpack.open("out")
loader = tokpack.Loader(tokpack.PackedDataset(store, 8), global_batch_size=1)
"""
RESULTS = """
assert_type(tokpack.tokenize("in", "out", tokenizer="t"), tokpack.TokenStore)
assert_type(tokpack.tokenize("in", "out", tokenizer="t", task=(0, 2)), None)
assert_type(tokpack.JsonlDataset("in").map(dict).filter(bool), tokpack.JsonlDataset)
documents: tokpack.TokenStore = tokpack.JsonlDataset("in", tokenizer="t", train_on="last")
assert_type(store.counts, Counts)
assert_type(store.counts["dropped"], dict[str, int])
assert_type(loader.state_dict(), LoaderState)
assert_type(loader.trace(0), list[TracedPiece])
assert_type(tokpack.StreamingDataset("in", tokenizer="t", seq_len=8).state_dict(), StreamState)
"""
# Each program, a word that is wrong in it, and the right one.
MISTAKES = [
    ('tokpack.pack(store, 8, {}="tight")', "stratgy", "strategy"),
    ('tokpack.pack(store, 8, strategy="{}")', "tihgt", "tight"),
    ('tokpack.tokenize("in", "out", tokenizer="t", {}="text")', "feild", "field"),
    ('tokpack.tokenize("in", "out", tokenizer="t", on_error="{}")', "skipp", "skip"),
    ('tokpack.PackedDataset(store, 8, format="{}")', "megatrom", "megatron"),
    ('tokpack.JsonlDataset("in", tokenizer="t", {}="last")', "train_onn", "train_on"),
    ('tokpack.JsonlDataset("in", tokenizer="t").{}', "map", "lengths"),
    ('tokpack.StreamingDataset("in", tokenizer="t", seq_len=8, overflow="{}")', "cut", "truncate"),
    ('store.export("out", "{}")', "parket", "parquet"),
    ('store.counts["{}"]', "tokns", "tokens"),
    ("tokpack.{}", "tokenise", "tokenize"),
]


@pytest.fixture(scope="module")
def complaints(tmp_path_factory):
    """Gives mypy's messages about a program. One run checks them all."""
    folder = tmp_path_factory.mktemp("programs")
    mistakes = {f"with_{word}": PRELUDE + code.format(word) for code, *words in MISTAKES for word in words}
    for name, code in {**EXAMPLES, **mistakes, "results": PRELUDE + RESULTS}.items():
        (folder / f"{name}.py").write_text(code)
    done = subprocess.run([sys.executable, "-m", "mypy", "--strict", "."], cwd=folder, capture_output=True, text=True)
    assert re.search(r"checked \d+ source files", done.stdout), done.stdout + done.stderr
    return lambda name: [line for line in done.stdout.splitlines() if line.startswith(f"{name}.py:")]


def test_the_examples_of_the_readme_and_the_manual_pass(complaints):
    assert len(EXAMPLES) >= 7
    assert [line for name in EXAMPLES for line in complaints(name)] == []


def test_results_have_their_types(complaints):
    assert complaints("results") == []


@pytest.mark.parametrize(("wrong", "right"), [words for _, *words in MISTAKES])
def test_a_misspelling_fails(complaints, wrong, right):
    assert any(": error:" in line for line in complaints(f"with_{wrong}"))
    assert complaints(f"with_{right}") == []
