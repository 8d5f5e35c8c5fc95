"""A dataset provider for Megatron-LM, which then trains on a tokpack blend, with its packing and its loss masks.

In pretrain_gpt.py, give `pretrain` this in place of its own provider:

    provider({"web": "out/web", "code": "out/code"}, {"web": 0.7, "code": 0.3}, "out/valid", seq_len=4096)

and run it without --data-path, and with these flags:

    --dataloader-type single --dataloader-inter-document-masking --seq-length 4096

Megatron counts the rows that it has consumed, and that is all the state there is. So keep the stores, the weights and
the seed the same for the whole run. The batch size and the ranks may change.
"""

import tokpack
from megatron.core.datasets.utils import Split


def provider(training_stores, weights, validation_store, *, seq_len, seed=0, **packing):
    def rows(stores, weights, split):
        packed = {name: tokpack.PackedDataset(path, seq_len, format="megatron", **packing) for name, path in stores}
        # Megatron's sampler makes the batches and deals them out, so these sizes have no effect on the order.
        sizes = {"global_batch_size": 1, "dp_rank": 0, "dp_world_size": 1}
        dataset = tokpack.Loader(packed, weights=weights, seed=seed, epochs=None, **sizes).as_dataset()
        dataset.index_split = split
        return dataset

    def train_valid_test_datasets(sample_counts, vp_stage=None):
        training = rows(training_stores.items(), weights, Split.train)
        validation = rows([("validation", validation_store)], None, Split.valid)
        return training, validation, None

    return train_valid_test_datasets
