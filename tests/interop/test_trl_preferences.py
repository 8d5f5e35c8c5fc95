"""Preference data beside TRL's own trainers, and the examples that train on it."""

import random
import re
from pathlib import Path

import datasets
import launching
import numpy as np
import pytest
import tokpack
import transformers
import trl
from chats import WEATHER, reply, system, user
from common import GPT2, mixed_texts
from launching import EXAMPLES, torchrun
from preferences import counting_pairs, perturbed, sharpened
from small_chats import PLAIN
from tiny_model import tiny_llama, tiny_reward_model
from train_dpo import DpoTrainer
from train_kto import KtoTrainer
from train_reward import RewardTrainer

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
SMOLLM2, SMOLLM3 = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"
ON_CPU = {"use_cpu": True, "bf16": False, "max_length": None, "report_to": "none", "gradient_checkpointing": False}


def records_of(as_chats, is_explicit, count=150):
    """Returns pairs of awkward text. Their replies may begin alike, with a space, or within the prompt's last word."""
    generator = random.Random(0)
    # Tags would end a reply early, or be taken for reasoning.
    texts = (re.sub("[<>]", "", text) for text in mixed_texts(5 * count, max_fragments=12))
    records = []
    for number in range(count):
        prompt = next(texts) + generator.choice(["", " ", "\n", " the"])
        start = generator.choice(["", " ", "\n", "re", " It is "])
        chosen, rejected = start + "y" + next(texts), start + "n" + next(texts)
        if as_chats:
            history = [[], [system("Be brief.")], [user(next(texts)), reply(next(texts))]][number % 3]
            prompt, chosen, rejected = [*history, user(prompt)], [reply(chosen)], [reply(rejected)]
        explicit = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        records.append(explicit if is_explicit else {"chosen": prompt + chosen, "rejected": prompt + rejected})
    return records


def trls(kind, records, tokenizer, folder, model, reference=None, **settings):
    """Returns one of TRL's trainers, which has prepared the records."""
    config = getattr(trl, f"{kind}Config")(folder, **ON_CPU, **settings)
    dataset = records if isinstance(records, datasets.Dataset) else datasets.Dataset.from_list(records)
    keywords = {"args": config, "train_dataset": dataset, "processing_class": tokenizer}
    return getattr(trl, f"{kind}Trainer")(model, **keywords, **({"ref_model": reference} if reference else {}))


@pytest.mark.parametrize("is_explicit", [True, False], ids=["explicit", "implicit"])
@pytest.mark.parametrize(
    ("name", "as_chats", "template"),
    [(GPT2, False, None), (SMOLLM3, False, None), (SMOLLM2, True, None), (SMOLLM3, True, "qwen2_5")],
)
def test_ids_are_trls_and_masks_lack_only_what_follows_the_end_marker(
    tokenize, tmp_path, name, as_chats, template, is_explicit
):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    records = records_of(as_chats, is_explicit)
    if template:
        tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text()
        records = [{**record, "tools": [WEATHER]} for record in records]
    store = tokenize(records, tokenizer=tokenizer, as_chat=False)
    theirs = trls("DPO", records, tokenizer, tmp_path, tiny_llama(9), tiny_llama(9)).train_dataset
    assert len(store) == 2 * len(theirs) == 2 * len(records)
    for number, row in enumerate(theirs):
        for document, side in enumerate([row["chosen_ids"], row["rejected_ids"]], start=2 * number):
            assert store[document].tolist() == row["prompt_ids"] + side
            mask = [False] * len(row["prompt_ids"]) + [True] * len(side)
            if as_chats:
                assert tokenizer.decode(side[-2:]) == "<|im_end|>\n"
                mask[-1] = False
            assert store.loss_mask(document).tolist() == mask


@pytest.fixture
def tokenizer(byte_tokenizer):
    tokenizer = transformers.AutoTokenizer.from_pretrained(byte_tokenizer)
    # It writes nothing after the end marker, so the masks are the same.
    tokenizer.chat_template = PLAIN
    return tokenizer


def trls_loss(trainer):
    """Returns the loss of all the data in one batch."""
    return trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset))).item()


def our_loss(trainer_class, store, folder, *arguments, **packing):
    rows = tokpack.PackedDataset(store, 640, **packing)
    args = transformers.TrainingArguments(folder, per_device_eval_batch_size=len(rows), use_cpu=True)
    loader = tokpack.Loader.for_evaluation(rows, global_batch_size=len(rows))
    return trainer_class(*arguments, args=args).evaluate(loader)["eval_loss"]


@pytest.mark.parametrize("share_prefix", [False, True])
@pytest.mark.parametrize("as_chats", [False, True])
def test_the_dpo_loss_is_trls(run, tokenizer, tmp_path, as_chats, share_prefix):
    records = records_of(as_chats, True, 12)
    model = sharpened(tiny_llama(257))
    ours = our_loss(
        DpoTrainer, run(*records, as_chat=False), tmp_path, model, perturbed(model), share_prefix=share_prefix
    )
    theirs = trls_loss(trls("DPO", records, tokenizer, tmp_path, model, perturbed(model)))
    print(f"losses: {ours:.7f} and {theirs:.7f}")
    assert ours == pytest.approx(theirs, abs=1e-5) and abs(ours - np.log(2)) > 1e-3


def test_the_kto_loss_is_trls(run, tokenizer, tmp_path):
    pairs = records_of(True, True, 12)
    records = [
        {"prompt": pair["prompt"], "completion": pair["chosen"], "label": at % 3 > 0} for at, pair in enumerate(pairs)
    ]
    reference = sharpened(tiny_llama(257))
    model = perturbed(reference)
    losses = []
    # The reference point is clamped at 0, so it counts in only one of the two.
    for models in (model, reference), (reference, model):
        theirs = trls("KTO", records, tokenizer, tmp_path, *models, per_device_train_batch_size=len(records))
        # The order decides which prompt gets which other reply, and TRL has shuffled.
        store = run(*theirs.train_dataset.select_columns(list(records[0])), shape="unpaired")
        losses.append(our_loss(KtoTrainer, store, tmp_path, *models, strategy="next-fit", seed=None))
        assert losses[-1] == pytest.approx(trls_loss(theirs), abs=1e-5)
    assert abs(sum(losses) - 1) > 1e-3


def test_trls_reward_trainer_takes_to_hf_and_has_our_loss(run, tokenizer, tmp_path):
    records = [{**record, "margin": at / 8} for at, record in enumerate(records_of(True, True, 12))]
    store = run(*records)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    model = sharpened(tiny_reward_model(258))
    ours = our_loss(RewardTrainer, store, tmp_path, model, True, share_prefix=True)
    from_text = trls("Reward", records, tokenizer, tmp_path, model)
    for table in store.to_hf(), store.to_hf(tmp_path / "pairs.arrow"):
        assert table.to_dict() == from_text.train_dataset.select_columns(table.column_names).to_dict()
        assert table.column_names == ["chosen_ids", "rejected_ids", "margin"]
        assert trls_loss(trls("Reward", table, tokenizer, tmp_path, model)) == pytest.approx(ours, abs=1e-5)


def test_a_plain_loss_refuses_preference_data(tmp_path, byte_tokenizer):
    rows = tokpack.PackedDataset(counting_pairs(tmp_path, byte_tokenizer), 256)
    args = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=2, use_cpu=True)
    with pytest.raises(ValueError, match="would train on the rejected side"):
        tokpack.hf.Trainer(tiny_llama(257), args, train_dataset=tokpack.Loader(rows, global_batch_size=2))
    with pytest.raises(ValueError, match="would train on the rejected side"):
        transformers.Trainer(tiny_llama(257), args, tokpack.hf.Collator(), rows).train()


@pytest.mark.parametrize(
    ("example", "data", "options"),
    [("dpo", "pairs", {}), ("reward", "pairs", {}), ("kto", "unpaired", {"shape": "unpaired"})],
)
def test_each_example_learns_on_two_ranks(tokenize, tmp_path, example, data, options):
    store = tokenize(EXAMPLES / f"{data}.jsonl", chat_template=PLAIN, **options)
    run = torchrun(
        2, launching.__file__, tmp_path, -1, EXAMPLES / f"train_{example}.py", store.path, tmp_path / "out", 12
    )
    losses = list(map(float, re.findall(r"'loss': '?([\d.]+)", run.communicate(timeout=300)[0])))
    assert run.returncode == 0 and losses[-1] < 0.95 * losses[0]
