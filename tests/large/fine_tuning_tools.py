"""What the tests of LLaMA-Factory, Axolotl and Unsloth share.

The tools pin older releases of transformers than `hf.Trainer` takes. So that runs in `.envs/trainers`, with this file
as its script.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import tokpack
import torch
import transformers
import yaml

ROOT = Path(__file__).parents[2]
SEQ_LEN = 100
STEPS = 3
# With plain SGD at a high rate, a wrong gradient shows in the next step's loss.
LEARNING_RATE = 0.3
TOLERANCE = 2e-4
OFFLINE = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
ONE_IN_EACH_ROW = {"max_documents": 1, "strategy": "next-fit", "seed": None}


def save_tiny_model(folder, store):
    """Saves a Llama with the store's tokenizer. Its weights are large enough for the context to matter."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=264, eos_token_id=store.eos_id, initializer_range=0.2, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    shutil.copy(Path(store.tokenizer_path) / "tokenizer.json", folder)
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>", "pad_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    return folder


def settings_of(export):
    return yaml.safe_load((export / "settings.yaml").read_text())


def run(command, folder):
    """Runs a program that reaches no network, and returns what it prints."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = os.environ | OFFLINE | {"PATH": path, "HF_HOME": str(folder / "hf-home")}
    done = subprocess.run(
        command, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout


def logged(state_file, name="loss"):
    return [entry[name] for entry in json.loads(state_file.read_text())["log_history"] if name in entry]


def losses_of_hf_trainer(folder, model, store, rows_in_a_step, **packing):
    """Returns the loss of each step that `tokpack.hf.Trainer` takes through the rows, in their order."""
    store.save(folder / "reference-store")
    job = json.dumps({"model": str(model), "rows_in_a_step": rows_in_a_step, "packing": packing})
    run([ROOT / ".envs/trainers/bin/python", __file__, job], folder)
    return logged(folder / "reference/trainer_state.json")


def train_with_hf_trainer(model, rows_in_a_step, packing):
    rows = tokpack.PackedDataset("reference-store", SEQ_LEN, **packing)
    loader = tokpack.Loader(rows, global_batch_size=rows_in_a_step or len(rows), shuffle=False)
    args = transformers.TrainingArguments(
        "reference",
        optim="sgd",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_steps=STEPS,
        per_device_train_batch_size=1,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
    )
    trainer = tokpack.hf.Trainer(transformers.AutoModelForCausalLM.from_pretrained(model), args, train_dataset=loader)
    trainer.train()
    trainer.save_state()


if __name__ == "__main__":
    train_with_hf_trainer(**json.loads(sys.argv[1]))
