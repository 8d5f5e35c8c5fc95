"""The stores and loaders behind the golden samples in `data/format-1/views`.

`python tests/support/released_views.py FOLDER` writes such samples with the installed tokpack. Those in `data/` stand
for what users have on disk: never write them anew. The view is of version 3. `joined.json` was written by acb039a,
which listed a store once for each of its views in a join.
"""

import json
import sys
from pathlib import Path

import numpy as np
import tokpack
from released_sharing import described, digest, halves

FOLDER = Path(__file__).parents[1] / "data/format-1/views"
SEQ_LEN = 32


def records(first):
    return [
        {"input_ids": [*range(number % 90, number % 90 + 25), number], "id": number}
        for number in range(first, first + 60)
    ]


def append(folder, first):
    return tokpack.tokenize(records(first), folder / "web", shape="tokens", keep=["id"], append=True, unit_bytes=3000)


def joined(folder):
    store = tokpack.open(folder / "web", revision=1)
    return tokpack.TokenStore.concat([store[70:], store[:50]])


def view_of(folder):
    both = tokpack.TokenStore.concat([joined(folder), tokpack.open(folder / "other")])
    view = both.filter(both.lengths > 3, reason="short").with_token_column(
        "half", map(halves, both.filter(both.lengths > 3))
    )
    return view.with_column("name", [None if index % 5 == 0 else f"é{index}" for index in range(len(view))])


def loader(store, kind):
    if kind == "run":
        return tokpack.Loader(
            tokpack.Run({"web": store}, [tokpack.Stage(passes={"web": 1.5}, seq_len=SEQ_LEN, global_batch_size=4)])
        )
    return tokpack.Loader(tokpack.PackedDataset(store, SEQ_LEN), global_batch_size=4, epochs=2)


def write_states(store, path):
    path.write_text(json.dumps({kind: described(loader(store, kind)) for kind in ("blend", "run")}, indent=1) + "\n")


def write(folder):
    append(folder, 0)
    append(folder, 60)
    tokpack.TokenStore.from_tokens([np.arange(length) for length in range(1, 12)]).save(folder / "other")
    view = view_of(folder)
    view.save(folder / "view", copy=False)
    write_states(view, folder / "view.json")
    rows = tokpack.PackedDataset(view, SEQ_LEN)
    rows.plan.save(folder / "view.plan")
    tokpack.open(folder / "web").save_signatures(folder / "signatures")
    (folder / "expected.json").write_text(json.dumps({"rows": digest(rows), "counts": view.counts}, indent=1) + "\n")
    append(folder, 120)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
