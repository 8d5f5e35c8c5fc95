"""`tokpack.hf.Trainer` and the collator, on one process."""

import itertools

import pytest
import tokpack
import torch
import transformers
from architectures import documents, loss_one_by_one, tiny_pretrained
from common import write
from tiny_models import tiny
from tokpack import Loader, PackedDataset
from tokpack.hf import Collator, Trainer


@pytest.fixture
def arguments(tmp_path):
    defaults = {"use_cpu": True, "per_device_train_batch_size": 2, "disable_tqdm": True, "logging_steps": 1}
    return lambda **settings: transformers.TrainingArguments(tmp_path / "out", **defaults | settings)


@pytest.fixture
def rows(chat_store):
    return PackedDataset(chat_store, 128)


def recording(model):
    """Returns the model, and a list that gets the keywords of each call that trains it."""
    calls = []
    model.register_forward_pre_hook(
        lambda _, positional, keywords: calls.append(keywords) if torch.is_grad_enabled() else None, with_kwargs=True
    )
    return model, calls


def ids(batches):
    return [row for batch in batches for row in batch["input_ids"].tolist()]


class Wrapper(torch.nn.Module):
    """Takes any keyword, and passes on too few to be told a step's targets."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **fields):
        return self.inner(**{name: fields.get(name) for name in ("input_ids", "labels", "position_ids")})


class NarrowWrapper(Wrapper):
    def forward(self, input_ids, labels=None, position_ids=None):
        return self.inner(input_ids, labels=labels, position_ids=position_ids)


@pytest.mark.parametrize("wrap", [lambda model: model, Wrapper, NarrowWrapper], ids=["plain", "wrapped", "narrow"])
@pytest.mark.parametrize("padding_free", [True, False])
def test_every_target_of_a_step_weighs_the_same(chat_store, arguments, wrap, padding_free):
    def loader():
        dataset = PackedDataset(chat_store.select(range(22)), 128)
        assert len(dataset) % 8 in range(1, 7), "the last step must have a micro-batch of nothing but padding"
        options = {"seed": 0, "drop_last": False, "padding_free": padding_free, "return_tensors": "pt"}
        return Loader(dataset, global_batch_size=8, **options)

    expected = tiny("llama")
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.5)
    expected_losses = []
    for batch in loader():
        loss = expected(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected_losses.append(loss.item())

    model = tiny("llama")
    args = arguments(optim="sgd", learning_rate=0.5, lr_scheduler_type="constant", max_grad_norm=0, num_train_epochs=1)
    trainer = Trainer(wrap(model), args, train_dataset=loader())
    trainer.train()
    assert [entry["loss"] for entry in trainer.state.log_history[:-1]] == pytest.approx(expected_losses, abs=1e-5)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert args.gradient_accumulation_steps == 1


def test_the_loader_sets_the_epochs_and_each_call_is_a_new_run(rows, arguments):
    model, calls = recording(tiny("llama"))
    held_out = Loader.for_evaluation(rows, global_batch_size=12)
    args = arguments(num_train_epochs=2, eval_strategy="epoch", save_strategy="no")
    trainer = Trainer(model, args, None, Loader(rows, global_batch_size=16, epochs=2), {"chats": held_out})
    trainer.train()
    expected = ids(Loader(rows, global_batch_size=16, epochs=2, seed=args.seed))
    assert ids(calls) == expected
    assert sum("eval_chats_loss" in entry for entry in trainer.state.log_history) == 2
    trainer.train()
    assert ids(calls) == 2 * expected


@pytest.mark.parametrize("step", [1, 5, 6, 9])
def test_a_run_resumes_in_any_epoch_with_another_micro_batch(rows, arguments, tmp_path, step):
    def train(size, checkpoint):
        model, calls = recording(tiny("llama", attention_dropout=0.0))
        args = arguments(save_steps=1, per_device_train_batch_size=size)
        trainer = Trainer(model, args, train_dataset=Loader(rows, global_batch_size=16, epochs=2))
        trainer.train(checkpoint)
        return ids(calls), model.state_dict()

    unbroken, weights = train(8, None)
    resumed, resumed_weights = train(4, str(tmp_path / f"out/checkpoint-{step}"))
    assert resumed == unbroken[16 * step :]
    torch.testing.assert_close(resumed_weights, weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_a_resume_passes_over_a_checkpoint_that_a_kill_left_unfinished(rows, arguments, tmp_path, is_cut_off):
    def train(checkpoint):
        model, calls = recording(tiny("llama", attention_dropout=0.0))
        trainer = Trainer(model, arguments(save_steps=2, max_steps=4), train_dataset=Loader(rows, global_batch_size=8))
        trainer.train(checkpoint)
        return ids(calls)

    def spoil(step):
        state = tmp_path / f"out/checkpoint-{step}/trainer_state.json"
        state.write_text(state.read_text()[:20]) if is_cut_off else state.unlink()
        return str(state.parent)

    unbroken = train(None)
    with pytest.raises(tokpack.MismatchError, match="Resume from an earlier checkpoint"):
        train(spoil(4))
    with pytest.warns(UserWarning, match="checkpoint-4 was not saved to its end"):
        assert train(True) == unbroken[16:]
    spoil(2)
    spoil(4)
    with pytest.raises(tokpack.MismatchError, match="train without resume_from_checkpoint"):
        train(True)


@pytest.mark.parametrize("moment", ["on_step_begin", "on_substep_end", "on_pre_optimizer_step", "on_step_end"])
def test_a_checkpoint_in_the_middle_of_a_step_loses_no_batch(rows, arguments, moment):
    def trainer(**settings):
        args = arguments(max_steps=4, save_strategy="no")
        return Trainer(tiny("llama"), args, train_dataset=Loader(rows, global_batch_size=8), **settings)

    def save_as_on_preemption(callback, args, state, control, **unused):
        if state.global_step == 2 and not saved:
            saved.append(unbroken._save_checkpoint(unbroken.model, None))

    saved = []
    unbroken = trainer(callbacks=[type("Saver", (transformers.TrainerCallback,), {moment: save_as_on_preemption})])
    unbroken.train()
    resumed = trainer()
    resumed.train(True)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_the_loss_of_experts_does_not_grow_with_the_micro_batches(rows, arguments):
    model = tiny("mixtral", output_router_logits=True, router_aux_loss_coef=0.1)
    held_out = Loader.for_evaluation(rows, global_batch_size=8)
    trainers = (Trainer(model, arguments(per_device_eval_batch_size=size), eval_dataset=held_out) for size in (8, 1))
    whole, divided = (trainer.evaluate()["eval_loss"] for trainer in trainers)
    assert divided == pytest.approx(whole, abs=0.02)


def test_an_evaluation_is_checked_for_leaks_and_a_used_loader_is_warned_of(rows, arguments):
    with pytest.raises(tokpack.MismatchError, match="max_documents=1"):
        Trainer(tiny("bloom"), arguments()).evaluate(Loader.for_evaluation(rows, global_batch_size=8))
    loader = Loader(rows, global_batch_size=2)
    next(iter(loader))
    with pytest.warns(UserWarning, match=r"seek\(0\)"):
        Trainer(tiny("llama"), arguments(max_steps=1), train_dataset=loader).train()


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_stream_that_workers_read_refuses_to_save_its_own_state(tmp_path, byte_tokenizer, start):
    stream = tokpack.StreamingDataset(write(tmp_path / "a.jsonl", ["text"] * 9), tokenizer=byte_tokenizer, seq_len=8)
    assert stream.stateful().state_dict()
    next(iter(torch.utils.data.DataLoader(stream, num_workers=1, multiprocessing_context=start)))
    for saved in stream, stream.stateful():
        with pytest.raises(ValueError, match="num_workers=0"):
            saved.state_dict()


def test_a_checkpoint_from_other_data_or_another_trainer_is_refused(chat_store, rows, arguments, tmp_path):
    Trainer(tiny("llama"), arguments(max_steps=2), train_dataset=Loader(rows, global_batch_size=2)).train()
    model, calls = recording(tiny("llama"))
    other = Loader(PackedDataset(chat_store.select(range(100)), 128), global_batch_size=2)
    with pytest.raises(tokpack.MismatchError, match=r"checkpoint-2.*number of documents was 150"):
        Trainer(model, arguments(max_steps=4), train_dataset=other).train(True)
    (tmp_path / "out/checkpoint-2/tokpack_loader.json").unlink()
    with pytest.raises(tokpack.MismatchError, match="ignore_data_skip=True"):
        Trainer(model, arguments(max_steps=4), train_dataset=other).train(True)
    Trainer(model, arguments(max_steps=4, ignore_data_skip=True), train_dataset=other).train(True)
    other.seek(0)
    assert ids(calls) == ids(other)[:4]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"per_device_train_batch_size": 3}, "must divide each rank's 8 rows"),
        ({"gradient_accumulation_steps": 2}, "make 4 micro-batches"),
        ({"num_train_epochs": 2}, "epochs=1"),
        ({"max_steps": 1000}, "loader ends at step"),
    ],
)
def test_settings_that_the_loader_would_override_are_refused(rows, arguments, settings, message):
    with pytest.raises(ValueError, match=message):
        Trainer(tiny("llama"), arguments(**settings), train_dataset=Loader(rows, global_batch_size=8, epochs=1)).train()


def test_data_of_another_kind_is_refused(chat_store, rows, arguments):
    loader = Loader(rows, global_batch_size=8)
    with pytest.raises(TypeError, match=r"must be a tokpack\.Loader"):
        Trainer(tiny("llama"), arguments(), train_dataset=rows)
    with pytest.raises(ValueError, match="for_evaluation"):
        Trainer(tiny("llama"), arguments(), train_dataset=loader, eval_dataset=loader)
    with pytest.raises(ValueError, match='format="hf"'):
        Trainer(
            tiny("llama"),
            arguments(),
            None,
            Loader(PackedDataset(chat_store, 128, format="shifted"), global_batch_size=2),
        )
    with pytest.raises(TypeError, match=r"tokpack\.hf\.Trainer"):
        transformers.Trainer(tiny("llama"), arguments(max_steps=1), train_dataset=loader).train()


@pytest.mark.parametrize("kind", ["bloom", "mpt"])
def test_a_leaking_model_trains_only_on_one_document_in_a_row(chat_store, rows, arguments, kind):
    model, calls = recording(tiny(kind))
    with pytest.raises(tokpack.MismatchError, match="max_documents=1"):
        Trainer(model, arguments(max_steps=1), train_dataset=Loader(rows, global_batch_size=2)).train()
    assert not calls
    alone = Loader(PackedDataset(chat_store, 128, max_documents=1), global_batch_size=2)
    Trainer(model, arguments(max_steps=1), train_dataset=alone).train()
    assert len(calls) == 1


def test_a_model_that_is_not_to_be_prepared_is_only_checked(rows, arguments):
    def train(model):
        return Trainer(model, arguments(max_steps=1), None, Loader(rows, global_batch_size=4), prepare=False).train()

    with pytest.raises(tokpack.MismatchError, match=r"hf\.prepare"):
        train(tiny("lfm2"))
    model = tiny("llama")
    assert train(model).global_step == 1 and not any("forward" in vars(module) for module in model.modules())


def test_the_check_can_be_turned_off(rows, arguments):
    loader = Loader(rows, global_batch_size=2)
    assert Trainer(tiny("bloom"), arguments(max_steps=1), None, loader, check_separation=False).train().global_step == 1


def test_a_subclass_gets_the_segments_and_predictions_have_every_row(rows, arguments):
    class BySample(Trainer):
        def compute_loss(self, model, inputs, *more, **keywords):
            totals.append(float(inputs.loss_weights("sample").sum()))
            return super().compute_loss(model, inputs, *more, **keywords)

    totals = []
    trainer = BySample(tiny("llama"), arguments(max_steps=1), train_dataset=Loader(rows, global_batch_size=6))
    trainer.train()
    assert len(totals) == 3 and sum(totals) == pytest.approx(1)
    predicted = trainer.predict(Loader.for_evaluation(rows, global_batch_size=8))
    assert predicted.label_ids[: len(rows)].tolist() == [row["labels"].tolist() for row in rows]
    assert "test_loss" in predicted.metrics


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1}, {"num_workers": 1, "multiprocessing_context": "spawn"}])
def test_a_collated_stream_keeps_its_boundaries_on_one_process(tmp_path, byte_tokenizer, workers):
    from accelerate import Accelerator

    path = write(tmp_path / "data.jsonl", ["word" * (number % 5 + 1) for number in range(60)])
    stream = tokpack.StreamingDataset(path, tokenizer=byte_tokenizer, seq_len=64)
    batches = torch.utils.data.DataLoader(stream, batch_size=2, collate_fn=Collator(), **workers)
    prepared = [batch["cu_seq_lens_q"].tolist() for batch in Accelerator(cpu=True).prepare(batches)]
    assert prepared == [batch["cu_seq_lens_q"].tolist() for batch in batches]
    assert len(prepared[0]) > 3


def test_a_loader_in_several_workers_is_refused(rows):
    class Wrapper(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (batch.step for batch in Loader(rows, global_batch_size=50))

    assert list(torch.utils.data.DataLoader(Wrapper(), batch_size=None, num_workers=1)) == [0, 1]
    with pytest.raises(ValueError, match="every batch would come 2 times"):
        list(torch.utils.data.DataLoader(Wrapper(), batch_size=None, num_workers=2))


def test_a_batch_of_tensors_keeps_its_changes_and_its_gradients(rows):
    batch = next(iter(Loader(rows, global_batch_size=4, padding_free=True, return_tensors="pt")))
    values = torch.ones(batch["labels"].shape, dtype=torch.bfloat16, requires_grad=True)
    batch["values"] = values
    sums = torch.cat([micro.sum_by_segment(micro["values"]) for micro in batch.micro_batches(1)])
    assert sums.dtype == torch.float32
    assert sums.tolist() == batch.sum_by_segment(batch["labels"] != -100).tolist()
    sums.sum().backward()
    assert torch.equal(values.grad.bool(), batch["labels"] != -100)
    parts = [batch.context_slice(rank, 7) for rank in range(7)]
    assert sum(part["values"].float().sum() for part in parts) == values.numel()
    assert sum((part["shift_labels"] != -100).sum() for part in parts) == batch.global_targets


def staged(store):
    """Returns a run with a batch-size ramp, and then longer rows."""
    stages = [
        tokpack.Stage(3 * 128 * 3, seq_len=128, global_batch_size=3, weights={"a": 3, "b": 1}),
        tokpack.Stage(3 * 128 * 8, global_batch_size=8),
        tokpack.Stage(3 * 512 * 2, seq_len=512, global_batch_size=2, weights={"b": 1}),
    ]
    return tokpack.Run(dict(zip("ab", store.split([0.5, 0.5]), strict=True)), stages)


@pytest.mark.parametrize("wrap", [lambda model: model, NarrowWrapper], ids=["plain", "narrow"])
def test_each_stage_of_a_run_has_its_own_micro_batches(chat_store, arguments, wrap):
    expected = tiny("llama")
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.5)
    for batch in Loader(staged(chat_store), return_tensors="pt"):
        expected(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    model, calls = recording(tiny("llama"))
    args = arguments(optim="sgd", learning_rate=0.5, lr_scheduler_type="constant", max_grad_norm=0)
    trainer = Trainer(wrap(model), args, train_dataset=Loader(staged(chat_store)))
    trainer.train()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-5, rtol=0)
    if wrap is not NarrowWrapper:
        assert [call["input_ids"].shape for call in calls] == [(1, 128)] * 9 + [(2, 128)] * 12 + [(1, 512)] * 6
    assert (trainer.state.global_step, trainer.state.epoch) == (9, 3)


@pytest.mark.parametrize("step", [1, 3, 5, 6, 8, 9])
def test_a_run_with_a_skip_resumes_in_any_stage(chat_store, arguments, tmp_path, step):
    def train(size, checkpoint):
        loader = Loader(staged(chat_store))

        class Skipper(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **unused):
                loader.skip(2 if state.global_step == 4 else 0)

        model, calls = recording(tiny("llama", attention_dropout=0.0))
        args = arguments(save_steps=1, per_device_train_batch_size=size)
        trainer = Trainer(model, args, train_dataset=loader, callbacks=[Skipper()])
        trainer.train(checkpoint)
        assert trainer.state.global_step == 9
        loader.seek(step if checkpoint else 0)
        assert ids(calls) == (ids(loader) if loader.step < 9 else [])
        return model.state_dict(), ids(calls)

    weights, unbroken = train(4, None)
    assert unbroken != ids(Loader(staged(chat_store)))
    torch.testing.assert_close(train(1, str(tmp_path / f"out/checkpoint-{step}"))[0], weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("is_a_run", [True, False])
def test_a_skip_before_a_resume_is_kept_or_refused(chat_store, rows, arguments, tmp_path, is_a_run):
    def loader_at(step, skipped):
        loader = Loader(staged(chat_store)) if is_a_run else Loader(rows, global_batch_size=8, epochs=None, seed=0)
        loader.seek(step)
        loader.skip(skipped)
        return loader

    def train(loader, step):
        model, calls = recording(tiny("llama"))
        trainer = Trainer(model, arguments(save_steps=1, max_steps=8), train_dataset=loader)
        trainer.train(step and str(tmp_path / f"out/checkpoint-{step}"))
        return ids(calls)

    train(loader_at(0, 0), None)
    with pytest.raises(tokpack.MismatchError, match=r"loader\.seek\(4\) before skip"):
        train(loader_at(0, 2), 4)
    expected = list(itertools.islice(loader_at(4, 2), 4))
    assert train(loader_at(4, 2), 4) == ids(expected)
    assert train(loader_at(4, 2), 6) == ids(expected[2:])


def test_a_skip_that_ends_the_epochs_early_is_named(rows, arguments):
    loader = Loader(rows, global_batch_size=16)

    class Skipper(transformers.TrainerCallback):
        def on_train_begin(self, *unused, **also_unused):
            loader.skip(2)

    with pytest.warns(UserWarning, match="before the learning rate's schedule did"):
        Trainer(tiny("llama"), arguments(num_train_epochs=1), train_dataset=loader, callbacks=[Skipper()]).train()


@pytest.mark.parametrize(
    ("settings", "own", "expected"),
    [
        ({}, {}, {"epochs": 3, "seed": 42}),
        ({"num_train_epochs": 2, "seed": 1}, {}, {"epochs": 2, "seed": 1}),
        ({"num_train_epochs": 1, "seed": 1, "data_seed": 2}, {}, {"epochs": 1, "seed": 2}),
        ({"seed": 1}, {"epochs": 1, "seed": 0}, {"epochs": 1, "seed": 0}),
        ({}, {"shuffle": False}, {"epochs": 3, "shuffle": False}),
    ],
)
def test_a_loader_has_the_trainers_epochs_and_seed_unless_it_has_its_own(
    rows, arguments, caplog, settings, own, expected
):
    model, calls = recording(tiny("llama"))
    args = arguments(per_device_train_batch_size=32, **settings)
    Trainer(model, args, train_dataset=Loader(rows, global_batch_size=32, **own)).train()
    assert ids(calls) == ids(Loader(rows, global_batch_size=32, **expected))
    assert "epochs" not in caplog.text


@pytest.mark.parametrize("settings", [{"max_steps": 7}, {"num_train_epochs": 2.4}])
def test_steps_or_a_part_of_an_epoch_go_on_through_the_epochs(rows, arguments, settings):
    model, calls = recording(tiny("llama"))
    loader = Loader(rows, global_batch_size=32)
    Trainer(model, arguments(per_device_train_batch_size=32, **settings), train_dataset=loader).train()
    steps = settings.get("max_steps") or -(-2.4 * len(rows) // 32)
    assert ids(calls) == ids(itertools.islice(Loader(rows, global_batch_size=32, epochs=None, seed=42), int(steps)))
    assert steps > len(rows) / 32 and loader.step == steps
    loader.seek(0)
    assert len(loader) == -(-len(rows) // 32)


def test_a_checkpoints_seed_wins_over_the_trainers(rows, arguments, tmp_path):
    Trainer(tiny("llama"), arguments(max_steps=2, seed=1), train_dataset=Loader(rows, global_batch_size=2)).train()
    model, calls = recording(tiny("llama"))
    Trainer(model, arguments(max_steps=4, seed=2), train_dataset=Loader(rows, global_batch_size=2)).train(True)
    assert ids(calls) == ids(Loader(rows, global_batch_size=2, seed=1))[4:8]


@pytest.mark.parametrize("is_scaled", [None, False, True])
@pytest.mark.parametrize("accepts_loss_kwargs", [False, True])
def test_the_loss_is_right_however_a_subclass_says_that_it_is_scaled(arguments, is_scaled, accepts_loss_kwargs):
    model = tiny_pretrained("llama")
    model.accepts_loss_kwargs = accepts_loss_kwargs
    expected = loss_one_by_one(model, documents()).item()
    loader = Loader(PackedDataset(documents(), 168), global_batch_size=4, epochs=1)
    subclass = type("Subclass", (Trainer,), {"loss_is_scaled_for_ga": is_scaled})
    output = subclass(model, arguments(per_device_train_batch_size=1), None, loader).train()
    assert output.training_loss == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", ["deepseek_v32", "glm_moe_dsa", "gemma4", "lfm2", "mamba"])
def test_sparse_attention_towers_and_hybrids_train_on_several_rows_at_once(arguments, kind):
    audio = {"audio_config": {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}}
    model = tiny_pretrained(kind, **audio if kind == "gemma4" else {})
    assert kind != "gemma4" or any(isinstance(module, torch.nn.Conv1d) for module in model.modules())
    expected = loss_one_by_one(model, documents()).item()
    loader = Loader(PackedDataset(documents(), 168), global_batch_size=4, epochs=1)
    assert Trainer(model, arguments(), None, loader).train().training_loss == pytest.approx(expected, abs=1e-5)


def test_a_model_with_an_audio_tower_is_no_hybrid_and_can_share_prefixes():
    audio = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = tiny_pretrained("gemma4", audio_config=audio)
    masks = [[0, 0, 0, 1, 1], [0, 0, 0, 1]]
    pair = tokpack.TokenStore.from_tokens([[3, 4, 5, 6, 7], [3, 4, 5, 8]], loss_masks=masks, pairs=True)
    batches = [
        next(iter(Loader(PackedDataset(pair, 16, share_prefix=each), global_batch_size=1))) for each in (True, False)
    ]
    torch.testing.assert_close(*(tokpack.hf.log_probs(model, batch) for batch in batches))


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_an_expert_model_resumes_exactly_and_loads_its_best_weights(rows, arguments, tmp_path, kind):
    def train(checkpoint=None, **settings):
        model = tiny_pretrained(kind)
        args = arguments(max_steps=4, save_steps=2, learning_rate=0.01, **settings)
        held_out = Loader.for_evaluation(PackedDataset(documents(), 168), global_batch_size=2)
        Trainer(model, args, None, Loader(rows, global_batch_size=2), held_out).train(checkpoint)
        return model.state_dict()

    second_step = tmp_path / "out/checkpoint-2"
    torch.testing.assert_close(train(), train(str(second_step)), rtol=0, atol=0)
    by_earliest = {
        "metric_for_best_model": "epoch",
        "greater_is_better": False,
        "eval_strategy": "steps",
        "eval_steps": 2,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "evaluate", lambda self, **unused: {"eval_epoch": self.state.epoch})
        best = train(load_best_model_at_end=True, **by_earliest)
    saved = transformers.AutoModelForCausalLM.from_pretrained(second_step).state_dict()
    torch.testing.assert_close(best, saved, rtol=0, atol=0)


def test_a_tokenizer_that_gives_other_ids_is_refused_and_the_cure_works(arguments, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chats = [{"messages": [{"role": "user", "content": "Count:\n\n1 2  3"}, {"role": "assistant", "content": "4"}]}]

    def trainer(store):
        loader = Loader(PackedDataset(store, 128), global_batch_size=2)
        return Trainer(tiny("llama"), arguments(), None, loader, processing_class=tokenizer)

    with pytest.raises(tokpack.MismatchError, match=r"other ids for 1 of 1.*processing_class itself") as raised:
        trainer(tokpack.tokenize(chats, tmp_path / "by name", tokenizer=name))
    assert raised.value.reason == "other_tokenizer"
    assert trainer(tokpack.tokenize(chats, tmp_path / "cured", tokenizer=tokenizer)).processing_class is tokenizer
    assert trainer(documents()).processing_class is tokenizer


@pytest.mark.parametrize(("count", "size", "drop_last"), [(10, 4, True), (9, 8, True), (23, 4, False), (3, 8, False)])
@pytest.mark.parametrize("resumes_at", [None, 1])
def test_each_epoch_ends_with_its_last_whole_step(chat_store, arguments, tmp_path, count, size, drop_last, resumes_at):
    class Recorder(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **unused):
            ends[state.epoch] = state.global_step

    def train(checkpoint=None):
        rows = PackedDataset(chat_store.select(range(count)), 128, max_documents=1)
        args = arguments(num_train_epochs=5, per_device_train_batch_size=size, save_steps=1)
        loader = Loader(rows, global_batch_size=size, drop_last=drop_last)
        Trainer(tiny("llama"), args, None, loader, callbacks=[Recorder]).train(checkpoint)
        return len(loader)

    ends = {}
    steps = train()
    if resumes_at:
        ends = {}
        train(str(tmp_path / f"out/checkpoint-{resumes_at}"))
    all_ends = [0, *(epoch * count // size for epoch in range(1, 5)), steps]
    later = range(1, 6)
    assert ends == {
        epoch: all_ends[epoch] for epoch in later if all_ends[epoch] > max(all_ends[epoch - 1], resumes_at or 0)
    }


def test_a_dataset_is_evaluated_by_the_mean_over_all_its_targets(arguments):
    model = tiny_pretrained("llama")
    metrics = Trainer(model, arguments(per_device_eval_batch_size=2)).evaluate(PackedDataset(documents(), 168))
    assert metrics["eval_loss"] == pytest.approx(loss_one_by_one(model, documents()).item(), abs=1e-5)
