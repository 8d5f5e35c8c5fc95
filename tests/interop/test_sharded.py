"""Two ranks give the loss and gradients that one process gets from the documents one by one."""

from pathlib import Path

import pytest
import tokpack
import torch
from architectures import SEQ_LEN, documents, error_of, loss_one_by_one, tiny_pretrained, with_gradients
from launching import torchrun
from sharded_ranks import BATCH_SIZES, WAYS

KINDS = ["qwen2", "gemma2", "qwen3_5_text", "jamba"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """What each kind of model must give, and what each rank gave."""
    assert len(tokpack.PackedDataset(documents(), SEQ_LEN)) in (3, 4)
    models, output = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("ranks")
    expected = {}
    for kind in KINDS:
        model = tiny_pretrained(kind, tie_word_embeddings=False, num_key_value_heads=2, vocab_size=256)
        model.save_pretrained(models / kind)
        expected[kind] = with_gradients(model, loss_one_by_one(model, documents()))
    run = torchrun(2, Path(__file__).with_name("sharded_ranks.py"), models, output)
    run.communicate(timeout=400)
    assert run.returncode == 0
    return expected, [torch.load(output / f"{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("batch_size", BATCH_SIZES)
@pytest.mark.parametrize(
    ("kind", "way"),
    [(kind, way) for kind in KINDS for way in [*WAYS, "trainer"] if way != "tensor parallel" or kind in KINDS[:2]],
)
def test_two_ranks_equal_one_with_accumulation_and_with_a_rank_that_has_no_target(results, kind, way, batch_size):
    expected, ranks = results
    for rank in ranks:
        assert error_of(rank[kind, way, batch_size], expected[kind]) < 1e-4
