"""A blend of two sources, for the other examples. Real ones would be two stores."""

import tokpack


def tiny_blend(store, *, web_weight=0.7, global_batch_size=8, **options):
    web, code = (tokpack.PackedDataset(part, seq_len=128) for part in store.split([0.6, 0.4], seed=1))
    return tokpack.Loader(
        {"web": web, "code": code},
        weights={"web": web_weight, "code": 1 - web_weight},
        global_batch_size=global_batch_size,
        epochs=None,
        return_tensors="pt",
        **options,
    )
