"""`tokpack.lightning.DataModule`, on one process."""

import types

import lightning
import pytest
import tokpack
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from tiny_models import tiny
from tokpack import Loader, PackedDataset
from tokpack.lightning import DataModule
from torch.distributed.utils import _to_kwargs


class Recorder(lightning.LightningModule):
    def __init__(self, estimates_steps=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.estimates_steps = estimates_steps
        self.trained = []
        self.validated = []

    def training_step(self, batch, index):
        self.trained.append(described(batch))
        return self.weight.sum()

    def validation_step(self, batch, index):
        self.validated += batch.documents.tolist()

    def configure_optimizers(self):
        if self.estimates_steps:
            assert self.trainer.estimated_stepping_batches > 0
        return torch.optim.SGD(self.parameters(), lr=0.1)


def described(batch):
    return batch.step, batch.global_targets, batch["input_ids"].tolist(), batch.segment_ids.tolist()


@pytest.fixture
def rows(chat_store):
    return PackedDataset(chat_store, 128)


@pytest.fixture
def trainer(tmp_path):
    def make(**settings):
        saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        return lightning.Trainer(accelerator="cpu", callbacks=saving, **quiet | settings)

    return make


@pytest.mark.parametrize("epochs", [None, 1])
@pytest.mark.parametrize("estimates_steps", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"precision": "64-true", "max_epochs": 1}, {"accumulate_grad_batches": 2, "val_check_interval": 2}]
)
def test_a_run_resumes_at_its_batch_with_its_attributes(rows, trainer, tmp_path, epochs, estimates_steps, settings):
    def fit(steps, checkpoint=None):
        model = Recorder(estimates_steps)
        held_out = Loader.for_evaluation(rows, global_batch_size=50)
        data = DataModule(Loader(rows, global_batch_size=2, epochs=epochs), held_out)
        trainer(max_steps=steps, **settings).fit(model, data, ckpt_path=checkpoint)
        return model.trained

    batches = settings.get("accumulate_grad_batches", 1)
    expected = [described(batch) for batch in Loader(rows, global_batch_size=2)]
    assert fit(7) == expected[: 7 * batches]
    assert fit(9, tmp_path / "step=5.ckpt") == expected[5 * batches : 9 * batches]


@pytest.mark.parametrize("accumulated", [1, 2, 3])
@pytest.mark.parametrize("cause", ["failure", "validation"])
def test_a_checkpoint_in_the_middle_of_a_step_loses_no_batch(rows, tmp_path, accumulated, cause):
    steps = -(-len(rows) // 8)

    class Counter(Recorder):
        """Each of its weights counts how often a batch was trained."""

        def __init__(self, fails_at=None):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(steps))
            self.fails_at = fails_at

        def training_step(self, batch, index):
            if batch.step == self.fails_at:
                raise InterruptedError
            return -10 * accumulated * self.weight[batch.step]

        def on_validation_end(self):
            if self.trainer.global_step and not checkpoint.exists():
                self.trainer.save_checkpoint(checkpoint)

    def fit(model, **settings):
        data = DataModule(Loader(rows, global_batch_size=8), Loader.for_evaluation(rows, global_batch_size=100))
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False, "max_epochs": 1}
        trainer = lightning.Trainer(accelerator="cpu", accumulate_grad_batches=accumulated, **quiet, **settings)
        try:
            trainer.fit(model, data, ckpt_path=checkpoint if checkpoint.exists() else None)
        except InterruptedError:
            trainer.save_checkpoint(checkpoint)
        return model.weight.tolist()

    checkpoint = tmp_path / "middle.ckpt"
    fit(Counter(fails_at=5)) if cause == "failure" else fit(Counter(), val_check_interval=5)
    assert fit(Counter()) == pytest.approx([1] * steps)


def test_each_validation_has_every_row_and_training_ends_with_the_loader(chat_store, rows, trainer):
    model = Recorder()
    data = DataModule(Loader(rows, global_batch_size=16), val=Loader.for_evaluation(rows, global_batch_size=7))
    fitting = trainer(val_check_interval=2)
    fitting.fit(model, data)
    assert len(model.trained) == -(-len(rows) // 16) and fitting.current_epoch == 1
    every_document = rows.plan.documents.tolist()
    after_the_sanity_check = model.validated[rows.plan.offsets[14] :]
    assert after_the_sanity_check == every_document * -(-len(model.trained) // 2)


def test_a_run_that_is_shorter_than_the_trainer_asks_for_is_warned_of(rows, trainer):
    with pytest.warns(UserWarning, match="give the Loader more epochs"):
        trainer(max_epochs=3).fit(Recorder(), DataModule(Loader(rows, global_batch_size=16, epochs=1)))


def test_loaders_that_do_not_suit_are_refused(rows, trainer):
    with pytest.raises(ValueError, match="for_evaluation"):
        DataModule(val=Loader(rows, global_batch_size=2))
    with pytest.raises(ValueError, match="rank 1 of 2"):
        trainer().fit(Recorder(), DataModule(Loader(rows, global_batch_size=2, dp_rank=1, dp_world_size=2)))


def test_an_endless_loader_without_the_data_module_is_refused(rows, trainer):
    class Plain(Recorder):
        def training_step(self, batch, index):
            return self.weight.sum()

    with pytest.raises(ValueError, match="DataModule"):
        trainer(max_steps=1, limit_val_batches=0).fit(Plain(), Loader(rows, global_batch_size=2, epochs=None))


def test_the_attributes_outlast_the_move_that_ddp_makes_on_a_gpu(rows):
    batch = next(iter(DataModule(Loader(rows, global_batch_size=2)).train_dataloader()))
    [[moved]], _ = _to_kwargs((batch,), {}, torch.device("cpu"), False)
    assert moved is not batch and isinstance(moved, tokpack.Batch)
    assert described(moved) == described(batch)


@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_run_in_stages_resumes_and_ends_the_training(chat_store, trainer, tmp_path, step):
    stages = [
        tokpack.Stage(1024, seq_len=128, global_batch_size=2),
        tokpack.Stage(3072, seq_len=256, global_batch_size=3),
    ]
    run = tokpack.Run({"chats": chat_store}, stages)

    def fit(checkpoint=None):
        model = Recorder()
        trainer(accumulate_grad_batches=2).fit(model, DataModule(Loader(run)), ckpt_path=checkpoint)
        return model.trained

    expected = [described(batch) for batch in Loader(run)]
    assert fit() == expected
    assert fit(tmp_path / f"step={step}.ckpt") == expected[2 * step :]


def test_a_skip_before_a_resume_is_kept_and_an_ended_epoch_is_named(chat_store, trainer, tmp_path):
    def loader(steps, skipped=0):
        made = Loader(
            tokpack.Run({"chats": chat_store}, [tokpack.Stage(steps * 256, seq_len=128, global_batch_size=2)])
        )
        made.seek(2 if skipped else 0)
        made.skip(skipped)
        return made

    first = trainer(max_epochs=1)
    first.fit(Recorder(), DataModule(loader(4)))
    first.save_checkpoint(tmp_path / "ended.ckpt")
    trainer().fit(model := Recorder(), DataModule(loader(4, 3)), ckpt_path=tmp_path / "step=2.ckpt")
    assert model.trained == [described(batch) for batch in loader(4, 3)]
    with pytest.warns(UserWarning, match="2 batches left.*Set max_steps"):
        trainer(max_epochs=1).fit(Recorder(), DataModule(loader(6)), ckpt_path=tmp_path / "ended.ckpt")
    trainer(max_steps=6).fit(model := Recorder(), DataModule(loader(6)), ckpt_path=tmp_path / "ended.ckpt")
    assert model.trained == [described(batch) for batch in loader(6)][4:]


@pytest.mark.parametrize("accumulated", [1, 2])
@pytest.mark.parametrize("resumes_at", [None, 2, 3, 4, 7])
def test_a_loader_with_no_epochs_has_the_trainers(chat_store, trainer, tmp_path, accumulated, resumes_at):
    rows = PackedDataset(chat_store.select(range(22)), 128, max_documents=1)

    def fit(checkpoint=None):
        model = Recorder(estimates_steps=True)
        fitting = trainer(max_epochs=3, accumulate_grad_batches=accumulated, num_sanity_val_steps=0)
        data = DataModule(Loader(rows, global_batch_size=4), Loader.for_evaluation(rows, global_batch_size=50))
        fitting.fit(model, data, ckpt_path=checkpoint)
        assert fitting.global_step == -(-17 // accumulated) <= fitting.estimated_stepping_batches <= 18 // accumulated
        return model

    expected = [described(batch) for batch in Loader(rows, global_batch_size=4, epochs=3)]
    model = fit()
    assert len(expected) == 17 and model.trained == expected and len(model.validated) == 3 * 22
    if resumes_at:
        assert fit(tmp_path / f"step={resumes_at}.ckpt").trained == expected[resumes_at * accumulated :]


def test_max_steps_goes_on_through_the_epochs_in_the_order_of_lightnings_seed(rows, trainer, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    lightning.seed_everything(7)
    loader = Loader(rows, global_batch_size=32)
    trainer(max_steps=4).fit(model := Recorder(), DataModule(loader))
    assert model.trained == [described(batch) for batch in Loader(rows, global_batch_size=32, epochs=2, seed=7)][:4]
    assert len(rows) / 32 < 4 == len(loader)
    loader.seek(0)
    assert len(loader) == -(-len(rows) // 32)


def test_the_loss_counts_the_data_parallel_ranks_and_not_all_processes(rows):
    """Under tensor parallelism, Lightning's strategy gives fewer replicas than `world_size`."""
    data = DataModule(Loader(rows, global_batch_size=4, dp_rank=0, dp_world_size=1))
    replicas = {"rank": 1, "num_replicas": 2}
    data.trainer = types.SimpleNamespace(
        world_size=8, max_epochs=1, distributed_sampler_kwargs=replicas, should_stop=True
    )
    batch = next(iter(data.train_dataloader()))
    model = tiny("llama")
    share = model(**batch, num_items_in_batch=batch.global_targets).loss
    assert tokpack.hf.loss(model, batch).item() == pytest.approx(2 * share.item())
