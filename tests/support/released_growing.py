"""The jobs behind the golden samples in `data/format-1/growing`: columns, groups, an append and a filter.

`python tests/support/released_growing.py FOLDER` writes the samples with the installed tokpack. Those in `data/` stand
for what users have on disk: never write them anew.
"""

import json
import shutil
import sys
from pathlib import Path

import tokpack
from common import write
from released import TEMPLATE, loader, state_and_rest

TOKENIZER = Path(__file__).parents[1] / "data/format-1/jobs/tokenizers/llama2"
KEEP = ["id", "meta.score"]


def chats(numbers):
    turn = lambda text: [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes"}]  # noqa: E731
    return [
        {"messages": turn(f"Is it {at % 9}?") * (at % 9 % 3 + 1), "id": f"chat {at}", "meta": {"score": at / 2 or None}}
        for at in numbers
    ]


def append(inputs, output, tokenizer):
    options = {"chat_template": TEMPLATE, "split_turns": True, "date": "2026-01-02", "unit_bytes": 1500}
    return tokpack.tokenize(inputs, output, tokenizer=tokenizer, keep=KEEP, append=True, **options)


def described(store):
    """Returns all that a later release must find again."""
    return {
        "counts": store.counts,
        "revisions": [revision.fingerprint for revision in store.revisions],
        "groups": store.groups.tolist(),
        "columns": {name: store.column(name).tolist() for name in store.columns},
        "splits": [store.split([0.5, 0.5], 3, by)[0].column("id").tolist() for by in ("index", "content", "id")],
    }


def write_samples(folder):
    append(write(folder / "first.jsonl", chats(range(8))), folder / "store", folder / "tokenizer")
    store = append(write(folder / "second.jsonl", chats(range(8, 12))), folder / "store", folder / "tokenizer")
    saved = store.filter(~store.duplicates(), reason="duplicate").save(folder / "saved")
    expected = {"store": described(store), "saved": described(saved), "loader": state_and_rest(loader(store))}
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    samples = Path(sys.argv[1])
    shutil.copytree(TOKENIZER, samples / "tokenizer")
    write_samples(samples)
