"""Liger's own kernels under `hf.Trainer`. Triton's interpreter runs them on a CPU."""

import os

import pytest
import tokpack
import torch
import transformers
from architectures import documents, error_of, loss_one_by_one, tiny_pretrained, with_gradients

# Triton reads this when a kernel is defined.
os.environ["TRITON_INTERPRET"] = "1"


# Liger replaces a model's classes for good, so each case has a kind of its own.
@pytest.mark.parametrize(("kind", "config"), [("qwen3", {}), ("llama", {"fused_linear_cross_entropy": True})])
def test_a_step_with_ligers_kernels_has_the_loss_and_gradients_of_the_documents(tmp_path, kind, config):
    store = documents([21, 9, 14, 5])
    model = tiny_pretrained(kind, num_hidden_layers=2)
    expected = with_gradients(model, loss_one_by_one(model, store))
    model.zero_grad()
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    plain_sgd = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "per_device_train_batch_size": 1}
    # The interpreter cannot run the kernel for SwiGLU, so this has those for the norms and the rotation.
    liger = {"use_liger_kernel": True, "liger_kernel_config": config | {"swiglu": False}}
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, save_strategy="no", **plain_sgd, **liger)
    loader = tokpack.Loader(tokpack.PackedDataset(store, 32), global_batch_size=2, epochs=1)
    loss = tokpack.hf.Trainer(model, args, train_dataset=loader).train().training_loss

    gradients = before - torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    assert "Liger" in model.model.layers[0].input_layernorm._get_name()
    assert error_of(torch.cat([torch.tensor([loss]), gradients]), expected) < 1e-4
