"""Two ranks give the loss and gradients that one process gets from the documents one by one."""

import pytest
from architectures import error_of
from sharded_ranks import WAYS, cases, results_of

WITHOUT_DEEPSPEED = [way for way in WAYS if "zero" not in way]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return results_of(WITHOUT_DEEPSPEED, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(("way", "kind", "batch_size"), cases(WITHOUT_DEEPSPEED))
def test_two_ranks_equal_one_with_accumulation_and_with_a_rank_that_has_no_target(results, way, kind, batch_size):
    expected, ranks = results
    assert max(error_of(rank[way, kind, batch_size], expected[kind]) for rank in ranks) < 1e-4
