"""transformers' own `Trainer` and TRL's train tokpack's rows exactly, or refuse before the first step."""

import pickle

import datasets
import pytest
import tokpack
import torch
import transformers
import trl
from architectures import SEQ_LEN, documents, loss_one_by_one, tiny_pretrained, whole_batch
from common import write
from preferences import counting_pairs
from tokpack import PackedDataset
from tokpack.hf import Collator


@pytest.fixture
def settings(tmp_path):
    """One step, with all rows in one batch."""
    quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    return {"output_dir": tmp_path, "max_steps": 1, "per_device_train_batch_size": 16, **quiet}


@pytest.fixture
def tokenizer(byte_tokenizer):
    return transformers.AutoTokenizer.from_pretrained(byte_tokenizer, pad_token="<eos>")


@pytest.fixture
def train(settings):
    def with_trainer(model, data, trainer_class=transformers.Trainer, **keywords):
        args = transformers.TrainingArguments(**settings)
        return trainer_class(model, args, train_dataset=data, **keywords).train().training_loss

    return with_trainer


@pytest.fixture
def train_with_trl(settings, tokenizer):
    def with_recipe(model, table, **changes):
        as_they_are = {"packing": False, "max_length": None, "dataset_kwargs": {"skip_prepare_dataset": True}}
        config = trl.SFTConfig(bf16=False, router_aux_loss_coef=0, **as_they_are | changes, **settings)
        return trl.SFTTrainer(model, config, train_dataset=table, processing_class=tokenizer).train().training_loss

    return with_recipe


FORMS = {
    "rows": lambda rows: rows,
    "subset": lambda rows: torch.utils.data.Subset(rows, range(len(rows))),
    "table": lambda rows: rows.to_hf(),
    "table, split": lambda rows: rows.to_hf().shuffle(0).train_test_split(1)["train"],
    "table, pickled": lambda rows: pickle.loads(pickle.dumps(rows.to_hf())),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("collator", ["from the tokenizer", "for language modeling"])
def test_a_collator_that_would_spoil_the_rows_is_refused(train, tokenizer, form, collator):
    model = tiny_pretrained("llama")
    model.register_forward_pre_hook(lambda *unused: pytest.fail("it trained"))
    keywords = {"processing_class": tokenizer}
    if collator == "for language modeling":
        keywords["data_collator"] = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    with pytest.raises(ValueError, match=r"(adds an attention_mask|replaces the labels).*tokpack\.hf\.Trainer"):
        train(model, FORMS[form](PackedDataset(documents(), SEQ_LEN)), **keywords)


def test_a_table_without_a_collator_and_a_stream_with_a_wrong_one_are_refused(
    train, tokenizer, tmp_path, byte_tokenizer
):
    with pytest.raises(ValueError, match=r"no position_ids.*SFTTrainer"):
        train(tiny_pretrained("llama"), PackedDataset(documents(), SEQ_LEN).to_hf())
    stream = tokpack.StreamingDataset(write(tmp_path / "a.jsonl", ["text"] * 9), tokenizer=byte_tokenizer, seq_len=16)
    with pytest.raises(ValueError, match="adds an attention_mask"):
        train(tiny_pretrained("llama"), stream, processing_class=tokenizer)


@pytest.mark.parametrize("kind", ["llama", "lfm2", "jamba", "mamba"])
@pytest.mark.parametrize("collator", [Collator(), None], ids=["its collator", "the default"])
def test_transformers_trainer_is_exact(train, kind, collator):
    model = tiny_pretrained(kind)
    expected = loss_one_by_one(model, documents()).item()
    assert train(model, PackedDataset(documents(), SEQ_LEN), data_collator=collator) == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize("kind", ["llama", "lfm2", "jamba", "mamba", "qwen3_5_text"])
def test_trls_trainer_is_exact(train_with_trl, kind):
    model = tiny_pretrained(kind)
    expected = loss_one_by_one(model, documents()).item()
    assert train_with_trl(model, PackedDataset(documents(), SEQ_LEN).to_hf()) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("trainer", ["transformers", "trl"])
def test_a_model_that_leaks_is_refused_and_trains_on_one_document_in_a_row(train, train_with_trl, trainer):
    def loss(**packing):
        rows = PackedDataset(documents(), SEQ_LEN, **packing)
        return train_with_trl(model, rows.to_hf()) if trainer == "trl" else train(model, rows, data_collator=Collator())

    model = tiny_pretrained("bloom")
    expected = loss_one_by_one(model, documents()).item()
    with pytest.raises(tokpack.MismatchError, match="max_documents=1"):
        loss()
    assert loss(max_documents=1) == pytest.approx(expected, abs=1e-5)


def test_a_model_that_names_no_positions_trains_on_one_document_in_a_row(train):
    model = tiny_pretrained("mamba")
    expected = loss_one_by_one(model, documents()).item()
    rows = PackedDataset(documents(), SEQ_LEN, max_documents=1)
    assert train(model, rows, data_collator=Collator()) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", ["lfm2", "granitemoehybrid", "nemotron_h", "falcon_h1", "qwen3_5_text"])
def test_a_hybrid_that_is_not_prepared_raises_on_a_batch_as_it_comes(kind):
    for batch in (whole_batch(documents()), Collator()(list(PackedDataset(documents(), SEQ_LEN)))):
        with pytest.raises(ValueError, match="can't keep packed sequences apart"):
            tiny_pretrained(kind)(**batch)


def test_pairs_are_refused_unless_a_subclass_has_its_own_loss(train, tmp_path, byte_tokenizer):
    class OnlyLogs(transformers.Trainer):
        def log(self, *arguments, **keywords):
            super().log(*arguments, **keywords)

    class Prefers(OnlyLogs):
        def compute_loss(self, model, inputs, **unused):
            return -tokpack.hf.log_probs(model, inputs).view(-1, 2).diff().mean()

    rows = PackedDataset(counting_pairs(tmp_path, byte_tokenizer), 256)
    with pytest.raises(ValueError, match="rejected side"):
        train(tiny_pretrained("llama"), rows, OnlyLogs, data_collator=Collator())
    assert train(tiny_pretrained("llama"), rows, Prefers, data_collator=Collator()) != 0


def test_a_callback_may_read_rows_that_the_trainer_does_not(train, tokenizer):
    class Reader(transformers.TrainerCallback):
        def on_step_end(self, *unused, **also_unused):
            lengths.append(len(PackedDataset(documents(), SEQ_LEN)[0]["input_ids"]))

    lengths = []
    train(
        tiny_pretrained("llama"),
        [{"input_ids": [3, 4], "labels": [3, 4]}],
        processing_class=tokenizer,
        callbacks=[Reader],
    )
    assert lengths == [SEQ_LEN]


def test_the_collator_says_what_rows_without_positions_need():
    with pytest.raises(ValueError, match="remove_unused_columns=False"):
        Collator()([{"input_ids": [3, 4], "labels": [3, 4]}])


def test_rows_that_trl_prepares_again_stay_exact_or_are_refused(train_with_trl):
    model = tiny_pretrained("jamba")
    expected = loss_one_by_one(model, documents()).item()
    table = PackedDataset(documents(), SEQ_LEN).to_hf()
    for changes in ({"packing": True, "max_length": 512}, {"max_length": 100}):
        with pytest.raises(ValueError, match=r"already packed.*packing=False"):
            train_with_trl(model, table, dataset_kwargs=None, **changes)
    with_defaults = train_with_trl(model, table.map(lambda row: row), dataset_kwargs=None, max_length=1024)
    assert with_defaults == pytest.approx(expected, abs=1e-5)


def test_a_table_from_disk_is_exact_on_a_prepared_model(train_with_trl, tmp_path):
    model = tiny_pretrained("jamba")
    expected = loss_one_by_one(model, documents()).item()
    PackedDataset(documents(), SEQ_LEN).to_hf().save_to_disk(tmp_path / "table")
    found = train_with_trl(tokpack.hf.prepare(model), datasets.load_from_disk(tmp_path / "table"))
    assert found == pytest.approx(expected, abs=1e-5)


def test_a_collator_that_numbers_the_positions_anew_is_refused(train):
    with pytest.raises(ValueError, match="numbers the positions anew"):
        rows = PackedDataset(documents(), SEQ_LEN)
        train(tiny_pretrained("llama"), rows, data_collator=transformers.DataCollatorWithFlattening())


def test_labels_that_are_already_shifted_are_refused(train):
    model = tiny_pretrained("llama")
    rows = PackedDataset(documents(), SEQ_LEN, format="shifted")
    with pytest.raises(ValueError, match='format="hf"'):
        train(model, rows, data_collator=Collator())
    with pytest.raises(ValueError, match='format="hf"'):
        tokpack.hf.loss(model, Collator()(list(rows)))
    with pytest.raises(ValueError, match="context slice"):
        tokpack.hf.loss(model, whole_batch(documents()).context_slice(1, 2))
