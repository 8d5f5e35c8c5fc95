"""The jobs behind the golden samples in `data/format-1/pairs`: pairs, labels, a plan with trees, and states.

`python tests/support/released_pairs.py FOLDER` writes the samples with the installed tokpack. Those in `data/` stand
for what users have on disk: never write them anew.
"""

import json
import shutil
import sys
from pathlib import Path

import tokpack
from common import write
from released import TEMPLATE, state_and_rest
from released_growing import TOKENIZER

OPTIONS = {"chat_template": TEMPLATE, "date": "2026-01-02"}
SEQ_LEN = 64


def said(role, text):
    return [{"role": role, "content": text}]


def loader(folder):
    dataset = tokpack.PackedDataset(tokpack.open(folder / "store"), SEQ_LEN, plan=folder / "shared.plan")
    return tokpack.Loader(dataset, global_batch_size=2, epochs=3)


def stream(folder, tokenizer):
    options = {"seq_len": SEQ_LEN, "overflow": "drop", "share_prefix": True, "shuffle_buffer": 8, **OPTIONS}
    return tokpack.StreamingDataset(folder / "pairs.jsonl", tokenizer=tokenizer, **options)


def described(store):
    """Returns all that a later release must find again."""
    columns = {name: store.column(name).tolist() for name in store.columns}
    return {"counts": store.counts, "fingerprint": store.fingerprint, "pairs": store.has_pairs, "columns": columns}


def write_samples(folder):
    prompts = [said("user", f"Is it {at}?") for at in range(24)]
    answers = {"chosen": said("assistant", "Yes"), "rejected": said("assistant", "Not at all")}
    pairs = write(folder / "pairs.jsonl", [{"prompt": each, **answers, "margin": 0.5} for each in prompts])
    labelled = [{"prompt": each, "completion": answers["chosen"], "label": at < 2} for at, each in enumerate(prompts)]
    options = {"tokenizer": folder / "tokenizer", **OPTIONS}
    store = tokpack.tokenize(pairs, folder / "store", unit_bytes=3000, **options)
    stores = {
        "store": store,
        "saved": store.sample(0.5).save(folder / "saved"),
        "unpaired": tokpack.tokenize(labelled[:5], folder / "unpaired", shape="unpaired", **options),
    }
    tokpack.pack(store, SEQ_LEN, share_prefix=True, output=folder / "shared.plan")
    expected = {name: described(each) for name, each in stores.items()}
    expected["loader"] = state_and_rest(loader(folder))
    expected["stream"] = state_and_rest(stream(folder, folder / "tokenizer"))
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    samples = Path(sys.argv[1])
    shutil.copytree(TOKENIZER, samples / "tokenizer")
    write_samples(samples)
    shutil.rmtree(samples / "tokenizer")
