"""A JAX model that reads the `maxtext` format by MaxText's rules."""

import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tokpack

WIDTH = 16
SEQ_LEN = 192


def summed_loss(parameters, batch):
    """Attention stays within `inputs_segmentation`, and the loss counts where `targets_segmentation` is not 0."""
    hidden = parameters["tokens"][batch["inputs"]] + parameters["positions"][batch["inputs_position"]]
    segments = batch["inputs_segmentation"]
    is_seen = (segments[:, :, None] == segments[:, None, :]) & jnp.tri(segments.shape[1], dtype=bool)
    scores = jnp.where(is_seen, hidden @ parameters["attention"] @ hidden.swapaxes(1, 2), -jnp.inf)
    logits = (hidden + jax.nn.softmax(scores) @ hidden) @ parameters["tokens"].T
    losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), batch["targets"][..., None], axis=-1)[..., 0]
    return (losses * (batch["targets_segmentation"] != 0)).sum()


def alone(ids, mask):
    fields = {
        "inputs": ids[:-1],
        "inputs_position": np.arange(len(ids) - 1),
        "inputs_segmentation": np.ones(len(ids) - 1, int),
        "targets": ids[1:],
        "targets_segmentation": mask[1:],
    }
    return {name: values[None] for name, values in fields.items()}


@pytest.mark.parametrize("align", [1, 8])
def test_the_loss_on_packed_rows_is_that_of_the_documents_one_by_one(chat_store, align):
    shapes = {"tokens": (chat_store.vocab_size, WIDTH), "positions": (SEQ_LEN, WIDTH), "attention": (WIDTH, WIDTH)}
    generator = np.random.default_rng(0)
    parameters = {name: jnp.asarray(generator.normal(0, 0.4, shape), jnp.float32) for name, shape in shapes.items()}
    dataset = tokpack.PackedDataset(chat_store, SEQ_LEN, format="maxtext", align=align)
    batch = next(iter(tokpack.Loader(dataset, global_batch_size=3)))

    loss = jax.jit(summed_loss)
    one_by_one = [loss(parameters, alone(chat_store[at], chat_store.loss_mask(at))) for at in batch.documents]
    assert len(one_by_one) > 6
    assert float(loss(parameters, dict(batch))) == pytest.approx(float(sum(one_by_one)), rel=1e-5)


JOINS_LATE = """
import sys, jax, tokpack
rows = tokpack.PackedDataset(tokpack.TokenStore.from_tokens([[1, 2]] * 4), 2)
early = tokpack.Loader(rows, global_batch_size=2)
on_loopback = {"cluster_detection_method": "deactivate", "coordinator_bind_address": sys.argv[1]}
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), **on_loopback)
for read in (lambda: next(iter(early)), lambda: tokpack.Loader(rows, global_batch_size=2)):
    try:
        read()
    except ValueError as error:
        print(error)
"""


def test_jaxs_processes_must_name_their_ranks_even_if_they_join_after_the_loader_is_made(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = [[sys.executable, "-c", JOINS_LATE, address, str(rank)] for rank in range(2)]
    for process in [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]:
        assert process.communicate(timeout=120)[0].count("both dp_rank and dp_world_size") == 2
