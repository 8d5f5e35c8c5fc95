"""A loader on 5 million documents in 2,400 shards: the time to its first batch, and each rank's private memory."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokpack
from measure import check, in_turn, median_run, print_table, run_process

DOCUMENTS, SHARDS, RANKS, BATCH_SIZE = 5_000_000, 2400, 8, 64
OPEN = f"""
import sys, tokpack
dataset = tokpack.PackedDataset(sys.argv[1] + "/store", 4096, plan=sys.argv[1] + "/plan")
def loader(**options):
    return tokpack.Loader(dataset, global_batch_size={BATCH_SIZE}, **options)
"""
FIRST_BATCH = f"""{OPEN}
saved, resumed = loader(epochs=None), loader(epochs=None)
saved.seek(int(sys.argv[2]) // {BATCH_SIZE})
resumed.load_state_dict(saved.state_dict())
print(next(iter(resumed)).step)
"""
EPOCH = f"""{OPEN}
def private():
    fields = dict(line.split(":") for line in open("/proc/self/status"))
    return sum(int(fields[name].split()[0]) for name in ("RssAnon", "VmPTE")) * 1024 / 1e6
before = private()
highest = max(private() for _ in loader(dp_rank=int(sys.argv[2]), dp_world_size={RANKS}))
print(before, highest - before)
"""


def write_store(folder: Path) -> None:
    generator = np.random.default_rng(0)
    offsets = np.concatenate([[0], generator.integers(20, 180, DOCUMENTS).cumsum()])
    tokens = generator.integers(0, 50_000, offsets[-1], np.uint16)
    store = tokpack.TokenStore.from_tokens(tokens, offsets=offsets).save(
        folder / "store", unit_bytes=tokens.nbytes // SHARDS - 100
    )
    check(len(store.prefixes) >= SHARDS, "the shards")
    tokpack.pack(store, 4096).save(folder / "plan")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_store(Path(scratch))
        python = ["prlimit", "--nofile=256", sys.executable, "-c"]
        starts = {
            f"{row:,}": lambda row=row: run_process([*python, FIRST_BATCH, scratch, row]) for row in (0, 400_000_000)
        }
        firsts = {row: median_run(runs) for row, runs in in_turn(starts, 3).items()}
        print_table(
            ["From row", "New process to first batch"], ([row, f"{run.seconds:.2f} s"] for row, run in firsts.items())
        )
        ranks = [
            subprocess.Popen([*python, EPOCH, scratch, str(rank)], stdout=subprocess.PIPE) for rank in range(RANKS)
        ]
        before, growth = np.array([rank.communicate()[0].split() for rank in ranks], float).max(axis=0)
        print_table(
            ["Processes", "Private memory before", "Growth over an epoch"],
            [[RANKS, f"{before:.0f} MB", f"{growth:.0f} MB"]],
        )
