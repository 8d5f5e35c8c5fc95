"""What a notebook shows of the adapters, and of batches of tensors."""

import pytest
import tokpack
import transformers
from tiny_models import tiny
from tokpack import Loader, PackedDataset
from tokpack.lightning import DataModule


@pytest.fixture
def rows():
    return PackedDataset(tokpack.TokenStore.from_tokens([[5, 6, 7, 8]] * 4), 8)


def test_a_trainer_shows_its_model_and_its_loader(rows, tmp_path):
    model, loader = tiny("llama"), Loader(rows, global_batch_size=2)
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, per_device_train_batch_size=2)
    trainer = tokpack.hf.Trainer(model, arguments, train_dataset=loader)
    assert repr(trainer) == f"<Trainer of a {type(model).__name__}, on {loader!r}>"


def test_a_data_module_shows_the_loaders_that_it_has(rows):
    train, val = Loader(rows, global_batch_size=2), Loader.for_evaluation(rows, global_batch_size=2)
    module = DataModule(train, val)
    assert repr(module) == f"DataModule(train={train!r}, val=[{val!r}])"
    assert repr(module.val_dataloader()) == f"[<Batches of <Feed for rank 0 of 1, from {val!r}>>]"


def test_a_batch_of_tensors_shows_their_device(rows):
    batch = next(iter(Loader(rows, global_batch_size=2))).to("cpu")
    assert repr(batch).splitlines()[1].split(maxsplit=1) == ["input_ids", "torch.int64 (2, 8) on cpu"]
