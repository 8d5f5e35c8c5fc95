"""Packed chats under TRL's SFTTrainer.

python examples/train_trl.py STORE OUTPUT
"""

import sys

import tokpack
from tiny_model import tiny_llama
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

store = tokpack.open(sys.argv[1])
settings = {"max_steps": 20, "per_device_train_batch_size": 4, "learning_rate": 3e-3, "logging_steps": 1}
trainer = SFTTrainer(
    tokpack.hf.prepare(tiny_llama(store.vocab_size)),
    # The rows are ready, so TRL must not pack, cut or prepare them again.
    SFTConfig(
        sys.argv[2],
        packing=False,
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
        use_cpu=True,
        bf16=False,
        **settings,
    ),
    train_dataset=tokpack.PackedDataset(store, seq_len=128).to_hf(),
    processing_class=AutoTokenizer.from_pretrained(store.tokenizer_path),
)
trainer.train()
for entry in trainer.state.log_history[:-1]:
    print(f"step {entry['step']} loss {entry['loss']:.6f}")
