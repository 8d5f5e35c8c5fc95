"""The jobs behind the golden samples in `data/format-1/jobs`.

`python tests/support/released.py FOLDER` writes the samples with the installed tokpack. Those in `data/` are from
commit 1c3e43d, and stand for what users have on disk: never write them anew.
"""

import itertools
import json
import sys
from pathlib import Path

import tokpack
import vocabularies
from common import mixed_texts, write

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
# Commit 1c3e43d ran the first on its own kernel, and the others on Hugging Face's crates.
JOBS = {
    "gpt2-text": ("gpt2", "text.jsonl", {}),
    "o200k-text": ("o200k", "text.jsonl", {"special_tokens": "text", "drop_longer_than": 900, "on_error": "skip"}),
    "qwen3.5-chat": ("qwen3.5", "chat.jsonl", {"chat_template": TEMPLATE, "template_vars": {"z": 1, "a": [True]}}),
    "llama2-chat": ("llama2", "chat.jsonl", {"chat_template": TEMPLATE, "split_turns": True, "date": "2026-01-02"}),
    "mistral-text": ("mistral", "text.jsonl", {"eos": "<|im_end|>", "strip_newlines": True}),
}
UNIT_BYTES = 2500
ROWS_BEFORE_THE_STATE = 3


def arguments(folder, name):
    tokenizer, source, options = JOBS[name]
    return folder / source, {"tokenizer": folder / "tokenizers" / tokenizer, **options}


def tokenize(folder, name, output, **more):
    source, options = arguments(folder, name)
    return tokpack.tokenize(source, folder / name / output, unit_bytes=UNIT_BYTES, **options, **more)


def stream(folder, name, **more):
    source, options = arguments(folder, name)
    return tokpack.StreamingDataset(source, seq_len=128, shuffle_buffer=8, seed=5, overflow="split", **options, **more)


def loader(store):
    return tokpack.Loader(tokpack.PackedDataset(store, 128, overflow="split", align=2), global_batch_size=1, seed=3)


def fingerprint(rows):
    """Stands for the ids, labels and positions of some rows or batches."""
    arrays = [row[key].ravel() + 100 for row in rows for key in ("input_ids", "labels", "position_ids")]
    assert arrays
    return tokpack.TokenStore.from_tokens(arrays).fingerprint


def state_and_rest(source):
    rows = iter(source)
    assert len(list(itertools.islice(rows, ROWS_BEFORE_THE_STATE))) == ROWS_BEFORE_THE_STATE
    return {"state": source.state_dict(), "rest": fingerprint(rows)}


def write_inputs(folder):
    texts = mixed_texts(48, seed=11, max_fragments=30)
    write(folder / "text.jsonl", texts)
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": role, "content": text.replace("<", "(")} for role, text in zip(roles, texts, strict=False)]
    write(folder / "chat.jsonl", [{"messages": messages[at : at + 4]} for at in range(0, len(messages), 4)])
    for name in ("o200k", "qwen3.5", "llama2", "mistral"):
        vocabularies.saved(folder / "tokenizers" / name, vocabularies.family(name, 120), bos_token="<s>")
    gpt2 = vocabularies.family("o200k", 120) | {"pre_tokenizer": vocabularies.BYTE_LEVEL | {"use_regex": True}}
    vocabularies.saved(folder / "tokenizers/gpt2", gpt2)


def write_samples(folder):
    write_inputs(folder)
    for name in JOBS:
        store = tokenize(folder, name, "finished")
        tokenize(folder, name, "half-done", task=(0, 2))
        tokpack.pack(store, 128, overflow="split", max_documents=3, window=20).save(folder / name / "packs.plan")
        states = {"stream": state_and_rest(stream(folder, name)), "loader": state_and_rest(loader(store))}
        write(folder / name / "states.json", json.dumps(states, indent=1).encode())
    tokpack.open(folder / "gpt2-text/finished").select([2, 0]).save(folder / "saved")


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]).absolute())
