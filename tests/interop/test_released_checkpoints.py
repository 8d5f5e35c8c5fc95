"""The checkpoints that commit 07f6e9b wrote through PyTorch and transformers. `released_defaults.py` has the jobs."""

import json
import shutil
from pathlib import Path

import pytest
import released
import released_defaults as jobs
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

SAMPLES = Path(__file__).parents[1] / "data/format-1/defaults"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())["checkpoints"]
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:the rules for")


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "defaults"))


@pytest.mark.parametrize("name", ["run", "stateful", "stream"])
def test_a_distributed_checkpoint_resumes(name):
    makers = {"run": lambda: jobs.run(["text", "quoted"]), "stream": lambda: jobs.stream("text")}
    source = makers[name]() if name in makers else jobs.blend(drop_last=True)
    dcp.load({"data": source if name == "run" else source.stateful()}, checkpoint_id=f"dcp-{name}")
    assert released.fingerprint(source) == EXPECTED[name]


def test_a_checkpoint_of_a_bare_blend_resumes_after_the_upgrade_step():
    loader = jobs.blend(drop_last=True)
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load({"data": loader}, checkpoint_id="dcp-blend")
    dcp_to_torch_save("dcp-blend", "whole.pt")
    loader.load_state_dict(torch.load("whole.pt")["data"])
    assert released.fingerprint(loader) == EXPECTED["blend"]


def test_a_trainers_checkpoint_resumes_exactly_with_the_upgrade_steps():
    trainer, seen = jobs.trainer("resumed", epochs=1, drop_last=True)
    trainer.train(resume_from_checkpoint="checkpoint-3")
    assert seen == EXPECTED["trainer"]["batches"][3:]
    assert jobs.losses(trainer) == pytest.approx(EXPECTED["trainer"]["losses"], abs=1e-4)


def test_a_trainers_checkpoint_resumes_without_them_and_trains_the_last_rows_too():
    trainer, seen = jobs.trainer("resumed", epochs=1)
    trainer.train(resume_from_checkpoint="checkpoint-3")
    assert seen[:-1] == EXPECTED["trainer"]["batches"][3:]
