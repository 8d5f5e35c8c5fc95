"""A blend under transformers' Trainer. Run it again, on any number of processes, and it resumes.

torchrun --nproc-per-node 2 examples/train_trainer.py STORE OUTPUT [STEPS]
"""

import os
import sys

import tokpack
from tiny_blend import tiny_blend
from tiny_model import tiny_llama
from transformers import TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class PrintLoss(TrainerCallback):
    def on_log(self, args, state, control, logs, **unused):
        if state.is_world_process_zero and "loss" in logs:
            print(f"\nstep {state.global_step - 1} loss {logs['loss']:.7f}", flush=True)


store = tokpack.open(sys.argv[1])
args = TrainingArguments(
    sys.argv[2],
    max_steps=int(sys.argv[3]) if len(sys.argv) > 3 else 20,
    per_device_train_batch_size=2,
    learning_rate=3e-3,
    logging_steps=1,
    save_steps=5,
    use_cpu=True,
)
loader = tiny_blend(store, dp_rank=args.process_index, dp_world_size=args.world_size)
trainer = tokpack.hf.Trainer(tiny_llama(store.vocab_size), args, train_dataset=loader, callbacks=[PrintLoss()])
os.makedirs(args.output_dir, exist_ok=True)
trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output_dir))
trainer.accelerator.end_training()
