"""Times one packer in its own environment, and prints its seconds and packs.

packers.py NAME LENGTHS.npy SEQ_LEN
"""

import sys
from collections.abc import Callable, Sized
from pathlib import Path

import numpy as np
from measure import seconds_of


def prepare(name: str, lengths: np.ndarray, seq_len: int, scratch: Path) -> Callable[[], Sized]:
    """Puts the lengths in the form that the packer likes best, which is not timed."""
    if name == "lightbinpack":
        from lightbinpack import obfd

        listed = lengths.tolist()
        return lambda: obfd(listed, seq_len)
    if name == "seqpacker":
        from seqpacker import Packer

        return lambda: Packer(seq_len, "obfd").pack(lengths)
    if name == "TRL":
        import datasets
        import pyarrow as pa
        from trl import pack_dataset

        # TRL packs tokens and not lengths, so it gets the cheapest tokens that there are.
        offsets = np.concatenate([[0], lengths.cumsum()])
        dataset = datasets.Dataset(
            pa.table({"input_ids": pa.ListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int8))})
        )
        return lambda: pack_dataset(dataset, seq_len, map_kwargs={"batch_size": None, "new_fingerprint": "packed"})
    if name == "OLMo-core":
        from olmo_core.data.utils import InstancePacker

        spans = np.stack([lengths.cumsum() - lengths, lengths.cumsum()], axis=1)
        return lambda: InstancePacker(seq_len).pack_documents(spans)[0]
    import tokpack

    options = {
        "tokpack": {"seed": None},
        "seeded": {"seed": 0},
        "tight": {"seed": None, "strategy": "tight"},
        "on disk": {"window": 1_000_000, "output": scratch / "plan"},
    }[name]
    pack = tokpack.pack
    return lambda: pack(lengths, seq_len, **options)


if __name__ == "__main__":
    work, packs = prepare(sys.argv[1], np.load(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[2]).parent), []
    print(seconds_of(lambda: packs.append(work())), len(packs[0]))
