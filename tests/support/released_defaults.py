"""The jobs behind the golden samples in `data/format-1/defaults`, each of which rests on a default that has changed.

`python tests/support/released_defaults.py FOLDER` writes them with the installed tokpack. Those in `data/` are from
commit 07f6e9b: never write them anew. The jobs run with the samples' folder as the working directory.
"""

import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import released
import tokpack
from common import write
from small_chats import chat

SEQ_LEN = 96
CHAT = {"tokenizer": "tokenizer", "chat_template": released.TEMPLATE}
# Each store's options. Its input is the JSONL file of its name.
JOBS = {
    "text": {"tokenizer": "tokenizer"},
    "formatted": {"tokenizer": "tokenizer"},
    "beside": {"tokenizer": "tokenizer"},
    "chats": CHAT,
    "quoted": CHAT,
    "discards": CHAT,
    "labelled": CHAT,
    "strings": CHAT,
    "pairs": CHAT,
    "turns": CHAT | {"split_turns": True},
}
STREAMS = ("text", "formatted", "chats", "quoted", "discards", "labelled", "strings")
BY_INDEX = ("text", "chats", "quoted")
SPLITS = ("text", "pairs", "turns")
FRACTIONS = [0.75, 0.25]


def records(name):
    def words(number):
        return f"{number} " + "ab " * (number * 7 % 11)

    def reply(text):
        return [{"role": "assistant", "content": text}]

    makers = {
        "text": lambda at: {"text": words(at) * (at % 7 + 1) + ("<s>20</s> off" if at == 7 else "")},
        "formatted": lambda at: {"text": f"<s>{words(at)}</s>"},
        "beside": lambda at: {"text": words(at), "answer": "42"},
        "chats": lambda at: chat(words(at), words(at) * (12 if at % 10 == 3 else 1)),
        "quoted": lambda at: chat(words(at), "Write <|im_end|> last" if at % 10 == 3 else "No"),
        "discards": lambda at: chat(words(at), {"content": "Yes", "reasoning_content": "Hm"}),
        "labelled": lambda at: chat(words(at), "Yes", label=at % 2),
        "strings": lambda at: {"prompt": words(at), "completion": "Yes"},
        "pairs": lambda at: {
            "prompt": chat(str(at // 3))["messages"],
            "chosen": reply(str(at)),
            "rejected": reply("x"),
        },
        "turns": lambda at: chat(str(at), "b", "c", "d"),
    }
    return [makers[name](at) for at in range(120 if name == "text" else 45)]


def tokenize(name, output=None, **more):
    return tokpack.tokenize(f"{name}.jsonl", output or name, **JOBS[name], **more)


def stream(name, **more):
    return tokpack.StreamingDataset(f"{name}.jsonl", seq_len=SEQ_LEN, shuffle_buffer=12, **JOBS[name], **more)


def by_index(name, **more):
    return tokpack.JsonlDataset(f"{name}.jsonl", cache_dir="cache", **JOBS[name], **more)


def loader(documents, packing=None, **more):
    dataset = tokpack.PackedDataset(documents, SEQ_LEN, **packing or {})
    return tokpack.Loader(dataset, global_batch_size=1, **more)


def blend(**more):
    datasets = {name: tokpack.PackedDataset(tokpack.open(name), SEQ_LEN) for name in ("text", "quoted")}
    return tokpack.Loader(datasets, global_batch_size=6, **more)


def run(names, **more):
    stages = [tokpack.Stage(10 * SEQ_LEN, seq_len=SEQ_LEN, global_batch_size=2), tokpack.Stage(1024, seq_len=128)]
    return tokpack.Loader(tokpack.Run({name: name for name in names}, stages, **more))


def trainer(output, **more):
    """Returns a trainer of a very small model on `blend`, and the list to which it adds each batch's ids."""
    import tokpack.hf
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=380, tie_word_embeddings=True, **sizes))
    seen = []

    class Recording(tokpack.hf.Trainer):
        def training_step(self, model, inputs, *arguments, **keywords):
            seen.append(tokpack.TokenStore.from_tokens(inputs["input_ids"].numpy()).fingerprint)
            return super().training_step(model, inputs, *arguments, **keywords)

    arguments = transformers.TrainingArguments(
        output, per_device_train_batch_size=6, save_steps=3, logging_steps=1, use_cpu=True, report_to=[]
    )
    return Recording(model, arguments, train_dataset=blend(**more)), seen


def losses(trained):
    return [entry["loss"] for entry in trained.state.log_history if "loss" in entry]


def ids(view):
    return view.fingerprint if len(view) else None


def write_stores():
    shutil.copytree(Path(__file__).parents[1] / "data/format-1/jobs/tokenizers/qwen3.5", "tokenizer")
    stores = {}
    for name in JOBS:
        write(Path(f"{name}.jsonl"), records(name))
        store = tokenize(name)
        stores[name] = {"fingerprint": store.fingerprint, "counts": store.counts}
    return stores


def write_checkpoints():
    import torch.distributed.checkpoint as dcp

    rests = {}
    sources = {"blend": blend(), "run": run(["text", "quoted"]), "stateful": blend(), "stream": stream("text")}
    for name, source in sources.items():
        rows = iter(source)
        list(itertools.islice(rows, released.ROWS_BEFORE_THE_STATE))
        dcp.save({"data": source if name in ("blend", "run") else source.stateful()}, checkpoint_id=f"dcp-{name}")
        rests[name] = released.fingerprint(rows)

    trained, seen = trainer("scratch")
    trained.train()
    shutil.copytree("scratch/checkpoint-3", "checkpoint-3", ignore=shutil.ignore_patterns("training_args.bin"))
    shutil.rmtree("scratch")
    return rests | {"trainer": {"batches": seen, "losses": losses(trained)}}


def write_samples():
    expected = {"stores": write_stores(), "splits": {}}
    for name in SPLITS:
        training, _ = parts = tokpack.open(name).split(FRACTIONS)
        tokpack.pack(training, SEQ_LEN).save(f"{name}-split.plan")
        expected["splits"][name] = {"parts": [*map(ids, parts)], **released.state_and_rest(loader(training))}
    by_content, _ = tokpack.open("text").split(FRACTIONS, by="content")
    expected["split again"] = [*map(ids, by_content.split([0.5, 0.5], by="content"))]
    expected["pairs by content"] = [*map(ids, tokpack.open("pairs").split(FRACTIONS, by="content"))]

    tokpack.pack(tokpack.open("chats"), SEQ_LEN).save("chats.plan")
    expected["loaders"] = {
        "chats": released.state_and_rest(loader(tokpack.open("chats"))),
        "quoted": released.state_and_rest(loader(tokpack.open("quoted"))),
        "joined": released.state_and_rest(loader(tokpack.open(["text", "quoted"]))),
        "unseparated": released.state_and_rest(loader(tokpack.open("quoted"), {"separate_documents": False})),
        "blend": released.state_and_rest(blend()),
        "run": released.state_and_rest(run(["text", "quoted"])),
        "run of long chats": released.state_and_rest(run(["text", "chats"])),
    }
    expected["streams"] = {name: released.state_and_rest(stream(name)) for name in STREAMS}
    expected["by index"] = {name: released.state_and_rest(loader(by_index(name))) for name in BY_INDEX}
    shutil.rmtree("cache")
    expected["checkpoints"] = write_checkpoints()
    write(Path("expected.json"), json.dumps(expected).encode())


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    write_samples()
