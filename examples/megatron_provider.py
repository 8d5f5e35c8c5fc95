"""A dataset provider for Megatron-LM, which then trains on a tokpack blend, with its packing and its loss masks.

In pretrain_gpt.py, give `pretrain` this in place of its own provider:

    provider({"web": "out/web", "code": "out/code"}, {"web": 0.7, "code": 0.3}, "out/valid")

and run it without --data-path, and with these flags:

    --dataloader-type single --dataloader-inter-document-masking --calculate-per-token-loss

Megatron counts the rows that it has consumed, and that is all the state there is. So keep the stores, the weights and
the seed the same for the whole run. The batch size and the ranks may change.
"""

import tokpack
from megatron.core.datasets.utils import Split
from megatron.training import get_args


def check_flags(args, seq_len):
    """Raises `ValueError` with each flag that Megatron lacks to train on packed rows correctly."""
    needs = {
        "--dataloader-type single, or the rows come in another order": args.dataloader_type in (None, "single"),
        "--dataloader-inter-document-masking or --sft, or documents see each other": (
            args.dataloader_inter_document_masking or args.sft
        ),
        "--no-create-attention-mask-in-dataloader, or tensor-parallel ranks wait for a mask that never comes": (
            args.dataloader_inter_document_masking or not args.create_attention_mask_in_dataloader
        ),
        "--calculate-per-token-loss, or tokens weigh more in a micro-batch that has few": args.calculate_per_token_loss,
        f"--seq-length {seq_len}, which is the length of the rows": args.seq_length == seq_len,
    }
    if lacking := [flag for flag, is_met in needs.items() if not is_met]:
        raise ValueError("Megatron needs these flags:\n" + "\n".join(lacking))


def provider(training_stores, weights, validation_store, *, seq_len=None, seed=0, **packing):
    def rows(stores, weights, split, length, epochs):
        packed = {name: tokpack.PackedDataset(path, length, format="megatron", **packing) for name, path in stores}
        # Megatron's sampler makes the batches and deals them out, so these sizes have no effect on the order.
        sizes = {"global_batch_size": 1, "dp_rank": 0, "dp_world_size": 1}
        dataset = tokpack.Loader(packed, weights=weights, seed=seed, epochs=epochs, **sizes).as_dataset()
        dataset.index_split = split
        return dataset

    def train_valid_test_datasets(sample_counts, vp_stage=None):
        args = get_args()
        length = seq_len or args.seq_length
        check_flags(args, length)
        training = rows(training_stores.items(), weights, Split.train, length, epochs=None)
        # A full validation reads its dataset to the end. Any other goes on from where the last one stopped.
        epochs = 1 if args.full_validation else None
        validation = rows([("validation", validation_store)], None, Split.valid, length, epochs)
        return training, validation, None

    return train_valid_test_datasets
