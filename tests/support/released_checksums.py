"""The job behind the golden sample in `data/format-1/checksums`: a store whose blocks and manifest have checksums.

`python tests/support/released_checksums.py FOLDER` writes the sample with the installed tokpack. The one in `data/`
stands for what users have on disk: never write it anew.
"""

import json
import shutil
import sys
from pathlib import Path

import tokpack
from common import documents
from released_growing import TOKENIZER
from small_chats import PLAIN


def chats():
    def chat(number):
        texts = [f"Count to {number}", " ".join(map(str, range(number))), "And back?", "No."]
        messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
        return {"messages": messages, "id": number}

    return list(map(chat, range(1, 9)))


def tokenize(output, **options):
    # A manifest names its tokenizer's folder, so this is the copy beside the sample and not the checkout's.
    settings = {"chat_template": PLAIN.replace("<eos>", "</s>"), "split_turns": True, "keep": ["id"], "unit_bytes": 800}
    return tokpack.tokenize(chats(), output, tokenizer=output.parent / "tokenizer", **settings, **options)


def described(store):
    """Returns all that a later release must find again."""
    masks = [store.loss_mask(index).astype(int).tolist() for index in range(len(store))]
    return {"documents": documents(store), "masks": masks, "groups": store.groups.tolist(), "text": store.decode(-1)}


if __name__ == "__main__":
    samples = Path(sys.argv[1])
    shutil.copytree(TOKENIZER, samples / "tokenizer")
    (samples / "expected.json").write_text(json.dumps(described(tokenize(samples / "store"))))
