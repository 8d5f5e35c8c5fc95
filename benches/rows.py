"""Rows and shuffled batches of 4,096 tokens with positions, in one process, beside Megatron's `GPTDataset`."""

import argparse
import itertools
import sys
import tempfile
from collections import deque

import numpy as np
import tokpack
from measure import BENCHES, GPT2, check, median_seconds, print_table

sys.path.insert(0, str(BENCHES.parent / "tests/interop"))
from megatron_support import gpt_dataset

SEQ_LEN, BATCH_SIZE, EPOCHS = 4096, 32, 8

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="JSONL")
    with tempfile.TemporaryDirectory() as scratch:
        store = tokpack.tokenize(parser.parse_args().file, f"{scratch}/store", tokenizer=GPT2, unit_bytes=10**12)
        theirs = gpt_dataset(store.prefixes[0], SEQ_LEN, store.eos_id, f"{scratch}/cache")
        ours = tokpack.PackedDataset(store, SEQ_LEN)
        indices = list(range(len(theirs) // BATCH_SIZE * BATCH_SIZE)) * EPOCHS
        count = len(indices)
        check(
            0 <= store.counts["tokens"] - len(theirs) * SEQ_LEN <= SEQ_LEN and ours.plan.stats.tokens_dropped == 0,
            "the tokens",
        )

        def their_batches() -> None:
            from torch.utils.data import DataLoader

            deque(DataLoader(theirs, batch_size=BATCH_SIZE, sampler=indices), 0)

        def our_batches() -> None:
            loader = tokpack.Loader(ours, global_batch_size=BATCH_SIZE, epochs=None, return_tensors="pt")
            deque(itertools.islice(loader, count // BATCH_SIZE), 0)

        contenders = {
            "`GPTDataset[i]`": lambda: deque(map(theirs.__getitem__, indices), 0),
            "`PackedDataset[i]`": lambda: deque(map(ours.__getitem__, indices), 0),
            f"`PackedDataset.rows`, {BATCH_SIZE} a call": lambda: deque(
                map(ours.rows, np.reshape(indices, (-1, BATCH_SIZE))), 0
            ),
            f"`GPTDataset` in a `DataLoader`, batches of {BATCH_SIZE}": their_batches,
            f"`Loader`, batches of {BATCH_SIZE}": our_batches,
        }
        seconds = median_seconds(contenders, 5)
    rows = [
        [name, f"{count * SEQ_LEN / each / 1e6:,.0f}", f"{seconds['`GPTDataset[i]`'] / each:.1f}x"]
        for name, each in seconds.items()
    ]
    print_table(["Source", "Million tokens a second", "Over `GPTDataset[i]`"], rows)
