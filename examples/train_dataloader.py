"""A packed dataset under PyTorch's DataLoader, and under torchdata's, which can save its place.

python examples/train_dataloader.py STORE [--stateful]
"""

import sys

import tokpack
import torch
from tiny_model import tiny_llama
from torch.utils.data import DataLoader

if __name__ == "__main__":
    if "--stateful" in sys.argv:
        from torchdata.stateful_dataloader import StatefulDataLoader as DataLoader
    store = tokpack.open(sys.argv[1])
    model = tiny_llama(store.vocab_size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    dataset = tokpack.PackedDataset(store, seq_len=128)
    loader = DataLoader(dataset, batch_size=4, shuffle=True, num_workers=2, collate_fn=tokpack.hf.Collator())
    for step, batch in enumerate(loader):
        loss = tokpack.hf.loss(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} loss {loss:.6f}")
