"""`check_separation`, on real architectures."""

import copy

import pytest
import tokpack
import torch
from tiny_models import tiny
from tokpack.hf import Collator, check_separation


@pytest.fixture
def batch_of(chat_store):
    def batch(packing=None, **options):
        dataset = tokpack.PackedDataset(chat_store, 200, **(packing or {}))
        return next(iter(tokpack.Loader(dataset, global_batch_size=3, **options)))

    return batch


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gemma3_text"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_keeps_to_the_boundaries_passes(chat_store, batch_of, kind, dtype):
    rows = tokpack.PackedDataset(chat_store, 200)
    model = tiny(kind).to(dtype)
    for attention in ("sdpa", "eager"):
        model.set_attn_implementation(attention)
        for batch in (batch_of(), batch_of(padding_free=True, return_tensors="pt"), Collator()([rows[0], rows[1]])):
            assert check_separation(model, batch) is None


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("lfm2", {}, "hf.prepare"),
        ("lfm2", {"seq_idx": False}, "recurrent layers run across.*hf.prepare"),
        ("lfm2", {"seq_idx": True, "padding_free": True}, "hf.prepare"),
        ("qwen3_5_text", {}, "hf.prepare"),
        ("qwen3_5_text", {"seq_idx": True, "padding_free": True}, "hf.prepare"),
        ("bloom", {}, "Bloom.*max_documents=1"),
        ("minimax", {}, "max_documents=1"),
        ("mpt", {}, "max_documents=1"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_leaks_is_refused_with_the_cause(batch_of, kind, options, cause, dtype):
    with pytest.raises(tokpack.MismatchError, match=cause) as raised:
        check_separation(tiny(kind).to(dtype), batch_of(**options))
    assert raised.value.reason == "not_separated"


def test_a_hybrid_that_is_given_only_positions_is_caught_by_its_outputs(batch_of):
    batch = batch_of()
    with pytest.raises(tokpack.MismatchError, match="moved the outputs"):
        check_separation(tiny("qwen3_5_text"), {name: batch[name] for name in ("input_ids", "position_ids", "labels")})


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_what_a_batch_adds_or_lacks_is_named(batch_of, kind):
    model = tiny(kind).bfloat16()
    batch = batch_of(return_tensors="pt")
    with pytest.raises(tokpack.MismatchError, match="has an attention_mask"):
        check_separation(model, batch | {"attention_mask": torch.ones_like(batch["input_ids"])})
    with pytest.raises(tokpack.MismatchError, match="use_cache=False"):
        check_separation(model, batch | {"use_cache": True})
    with pytest.raises(tokpack.MismatchError, match="separate_documents=True"):
        check_separation(model, batch_of({"separate_documents": False}))
    del batch["position_ids"]
    with pytest.raises(tokpack.MismatchError, match="no position_ids"):
        check_separation(model, batch)


def test_a_default_cache_is_warned_of_if_the_batch_does_not_turn_it_off(batch_of):
    batch = batch_of()
    del batch["use_cache"]
    with pytest.warns(UserWarning, match="use_cache=False"):
        check_separation(tiny("llama", use_cache=True), batch)


@pytest.mark.parametrize("kind", ["bloom", "lfm2"])
def test_the_cure_of_one_document_in_a_row_passes(batch_of, kind):
    assert check_separation(tiny(kind), batch_of({"max_documents": 1})) is None


@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text", "minimax"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cure_of_preparing_the_model_passes(batch_of, kind, dtype):
    assert check_separation(tokpack.hf.prepare(tiny(kind).to(dtype)), batch_of()) is None


def test_a_batch_of_one_document_proves_nothing(batch_of):
    with pytest.raises(ValueError, match="fewer than two documents"):
        check_separation(tiny("bloom"), batch_of({"max_documents": 1}).micro_batches(1)[0])


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_the_model_the_batch_and_the_random_state_are_left_as_they_were(batch_of, kind):
    model = tiny(kind, attention_dropout=0.5).train()
    model.lm_head.eval()
    model.register_forward_hook(lambda *unused: (torch.rand(1), None)[1])
    batch = batch_of(return_tensors="pt")

    def state():
        modes = [module.training for module in model.modules()]
        return copy.deepcopy([model.state_dict(), modes, torch.get_rng_state(), dict(batch)])

    before = state()
    try:
        check_separation(model, batch)
    except tokpack.MismatchError:
        assert kind == "bloom"
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
