"""The jobs behind the golden samples in `data/format-1/chats`, whose records today's rules read otherwise.

`python tests/support/released_chats.py FOLDER` writes them with the installed tokpack. Those in `data/` are from
commit 961e9c4, whose rules for chats were those of 1c3e43d: never write them anew.
"""

import json
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import released
import tokpack
from common import write
from small_chats import chat

OPTIONS = {
    "tokenizer": Path(__file__).parents[1] / "data/format-1/jobs/tokenizers/qwen3.5",
    "chat_template": released.TEMPLATE,
}
# What is added to each first reply, and to every third record.
FILES = {
    "same": ({"weight": 0, "tool_calls": []}, {"tools": []}),
    "flagged": ({"train": False}, {}),
    "labelled": ({}, {"label": False}),
}


def records(name):
    on_reply, on_record = FILES[name]
    chats = (chat("a" * size, {"content": "b", **on_reply}, "c", "d") for size in range(1, 31))
    return [record | (on_record if at % 3 == 0 else {}) for at, record in enumerate(chats)]


def table():
    """It has a column that was not read then, and a type that was read as other text."""
    messages = [{"role": role, "content": b"hi"} for role in ("user", "assistant")]
    return pa.table({"messages": [messages] * 2, "weight": [1, 0]})


def text_table():
    return pa.table({"text": ["a", "b"], "weight": [1, 0], "input_ids": [[1], [2]]})


def stream(folder, name, **more):
    return tokpack.StreamingDataset(
        folder / f"{name}.jsonl", seq_len=160, shuffle_buffer=12, overflow="drop", **OPTIONS, **more
    )


def by_index(folder, name, cache, **more):
    return tokpack.JsonlDataset(folder / f"{name}.jsonl", cache_dir=cache, **OPTIONS, **more)


def write_samples(folder, cache):
    for name in FILES:
        write(folder / f"{name}.jsonl", records(name))
        documents = by_index(folder, name, cache)
        tokpack.pack(documents, 160).save(folder / f"{name}.plan")
        states = {
            "stream": released.state_and_rest(stream(folder, name)),
            "loader": released.state_and_rest(released.loader(documents)),
            "cache": [path.name for path in Path(cache).glob("1-*/1-*")][:1],
        }
        write(folder / f"{name}.json", json.dumps(states, indent=1).encode())
    tokpack.tokenize(table(), folder / "from-table", **OPTIONS)
    tokpack.tokenize(text_table(), folder / "from-text-table", tokenizer=OPTIONS["tokenizer"])
    tokpack.tokenize(folder / "flagged.jsonl", folder / "half-done", unit_bytes=2000, task=(0, 2), **OPTIONS)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_samples(Path(sys.argv[1]), scratch)
