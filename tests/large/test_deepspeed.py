"""Under DeepSpeed's ZeRO, two ranks give the loss and gradients of one."""

import pytest
from architectures import error_of
from sharded_ranks import WAYS, cases, results_of

WITH_DEEPSPEED = [way for way in WAYS if "zero" in way]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return results_of(WITH_DEEPSPEED, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(("way", "kind", "batch_size"), cases(WITH_DEEPSPEED))
def test_each_stage_of_zero_equals_one_process(results, way, kind, batch_size):
    expected, ranks = results
    assert max(error_of(rank[way, kind, batch_size], expected[kind]) for rank in ranks) < 1e-4
