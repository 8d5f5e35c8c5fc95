"""A packed dataset under transformers' Trainer.

python examples/train_trainer.py STORE OUTPUT
"""

import sys

import tokpack
from tiny_model import tiny_llama
from transformers import Trainer, TrainingArguments

store = tokpack.open(sys.argv[1])
trainer = Trainer(
    tiny_llama(store.vocab_size),
    TrainingArguments(
        sys.argv[2], max_steps=20, per_device_train_batch_size=4, learning_rate=3e-3, logging_steps=1, use_cpu=True
    ),
    train_dataset=tokpack.PackedDataset(store, seq_len=128),
    data_collator=tokpack.hf.Collator(),
)
trainer.train()
for entry in trainer.state.log_history[:-1]:
    print(f"step {entry['step']} loss {entry['loss']:.6f}")
