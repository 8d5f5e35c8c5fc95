import itertools
import json
import os
import subprocess
from pathlib import Path

import pytest
import tokpack
from common import counting_chats, write
from small_chats import PLAIN


def pytest_configure():
    try:
        from hypothesis import settings
    except ModuleNotFoundError:
        return  # The environments of the outside readers run no property tests.
    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200, database=None)
    settings.load_profile("seeded")


@pytest.fixture(scope="session")
def byte_tokenizer(tmp_path_factory):
    """A tokenizer whose ids are a text's UTF-8 bytes, with 256 for EOS."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    stand_ins = map(chr, itertools.count(256))
    vocabulary = {chr(byte) if byte in visible else next(stand_ins): byte for byte in range(256)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": 256, "content": "<eos>", "special": True, **flags}],
        **dict.fromkeys(["truncation", "padding", "normalizer", "post_processor"]),
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    folder = tmp_path_factory.mktemp("tokenizer")
    write(folder / "tokenizer.json", json.dumps(definition).encode())
    write(folder / "tokenizer_config.json", b'{"eos_token": "<eos>"}')
    return folder


@pytest.fixture
def tokenize(tmp_path, byte_tokenizer):
    """`tokpack.tokenize`, by default with the byte tokenizer and into a new folder."""
    folders = (tmp_path / f"store-{number}" for number in itertools.count())

    def run(inputs, output=None, **options):
        return tokpack.tokenize(inputs, output or next(folders), **{"tokenizer": byte_tokenizer, **options})

    return run


@pytest.fixture
def run(tokenize):
    """Tokenizes some chats, by default under the template `PLAIN`."""
    return lambda *records, **options: tokenize(list(records), **{"chat_template": PLAIN, **options})


@pytest.fixture(scope="session")
def failing_at(tmp_path_factory):
    """Gives the environment of a process whose write, sync or rename of some number fails as on a full disk."""
    shim = tmp_path_factory.mktemp("shim") / "shim.so"
    source = Path(__file__).parent / "support/failing_writes.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, source, "-ldl"], check=True)
    return lambda step: {**os.environ, "LD_PRELOAD": str(shim), "FAIL_AT": str(step), "PYTHONDONTWRITEBYTECODE": "1"}


@pytest.fixture
def chat_store(tmp_path, byte_tokenizer):
    return counting_chats(tmp_path, byte_tokenizer)
