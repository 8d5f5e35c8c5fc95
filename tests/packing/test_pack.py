"""One suite of properties for every strategy and policy, and the fast packers held to the reference."""

import hashlib
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import tokpack
from hypothesis import given, settings
from hypothesis import strategies as st
from tokpack import TokenStore, reference

pytestmark = pytest.mark.filterwarnings("ignore::tokpack.TokenLossWarning")

EOS = 1


@st.composite
def cases(draw, strategies=("best-fit", "tight", "next-fit", "concat")):
    """Documents in which every token is unique, their masks, a seq_len and options."""
    align = draw(st.sampled_from([1, 1, 2, 5]))
    seq_len, strategy = align * draw(st.integers(1, 24)), draw(st.sampled_from(strategies))
    lengths = draw(st.lists(st.integers(0, seq_len) | st.integers(0, 3 * seq_len + 1), max_size=40))
    sequences = np.split(np.arange(sum(lengths)) + 2, np.cumsum(lengths))[:-1]
    generator, share = np.random.default_rng(draw(st.integers(0, 99))), draw(st.sampled_from([None, 0.15, 0.7]))
    masks = None if share is None else [generator.random(length) < share for length in lengths]
    options = {
        "strategy": strategy,
        "overflow": draw(st.sampled_from(["auto", "split", "truncate", "terminate", "drop", "error"])),
        "seed": draw(st.none() | st.integers(0, 2**64 - 1)),
        "max_documents": None if strategy == "concat" else draw(st.none() | st.integers(1, 4)),
        "align": align,
        "window": draw(st.none() | st.integers(1, 12)),
    }
    return sequences, masks, seq_len, options


def or_refusal(work):
    try:
        return work()
    except tokpack.PlanError:
        return None


@settings(max_examples=1000)
@given(cases())
def test_every_token_is_packed_once_or_counted(case):
    sequences, masks, seq_len, options = case
    store = TokenStore.from_tokens(sequences, loss_masks=masks, eos_id=EOS)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan = or_refusal(lambda: tokpack.pack(store, seq_len, **options))
    if plan is None:
        assert masks is not None or (options["overflow"] in ("error", "drop") and store.lengths.max() > seq_len)
        return
    stats, align = plan.stats, options["align"]
    packed = [token for pack in plan for document, start, end in pack for token in sequences[document][start:end]]
    assert len(packed) == len(set(packed)) == stats.tokens_packed == stats.tokens_in - stats.tokens_dropped
    assert stats.tokens_in == store.lengths.sum() and stats.padding == len(plan) * seq_len - len(packed)
    assert stats.documents_dropped == len(store) - len(set(plan.documents))
    assert len(caught) == (stats.tokens_dropped > 0)
    assert stats.lower_bound <= len(plan)
    if masks is None and options["overflow"] in ("auto", "split"):
        assert stats.tokens_dropped == 0
    for pack in plan:
        assert 0 < sum(-((start - end) // align) * align for _, start, end in pack) <= seq_len
        assert len(pack) <= (options["max_documents"] or seq_len)
        assert masks is None or any(masks[document][start + 1 : end].any() for document, start, end in pack)
        if options["window"] and options["strategy"] != "concat":
            assert len({document // options["window"] for document, _, _ in pack}) == 1
    if options["strategy"] == "tight":
        assert len(plan) <= len(tokpack.pack(store, seq_len, **options | {"strategy": "best-fit"}))
    if options["strategy"] == "concat" and align == 1:
        assert all(sum(end - start for _, start, end in pack) == seq_len for pack in list(plan)[:-1])


TWINS = cases(("best-fit", "next-fit", "concat"))


@settings(max_examples=1000)
@given(TWINS)
def test_pack_equals_the_reference(case):
    sequences, masks, seq_len, options = case
    documents = TokenStore.from_tokens(sequences, loss_masks=masks) if masks else [len(ids) for ids in sequences]
    fast, slow = (or_refusal(lambda: each.pack(documents, seq_len, **options)) for each in (tokpack, reference))  # noqa: B023
    assert (fast is None) == (slow is None)
    if fast is not None:
        assert fast.stats == slow.stats
        for name in ("offsets", "documents", "starts", "lengths"):
            np.testing.assert_array_equal(getattr(fast, name), getattr(slow, name), strict=True)


@settings(max_examples=500)
@given(TWINS, st.booleans(), st.sampled_from([None, 0]))
def test_pack_tokens_equals_the_reference(case, separate_documents, pad_id):
    sequences, masks, seq_len, options = case
    options = options | {"loss_masks": masks, "eos_id": EOS, "separate_documents": separate_documents, "pad_id": pad_id}
    fast, slow = (or_refusal(lambda: each.pack_tokens(sequences, seq_len, **options)) for each in (tokpack, reference))  # noqa: B023
    np.testing.assert_equal(fast, slow)


@given(
    st.lists(st.integers(0, 3), max_size=200),
    st.sampled_from(["u1", "i1", "u2", "i2", "u4", ">i4", "u8", "i8"]),
    st.sampled_from([None, 0, 1]),
)
def test_scan_boundaries_equals_the_reference(tokens, dtype, bos_id):
    for array in (np.array(tokens, dtype), np.array(tokens, dtype)[::2]):
        found = tokpack.scan_boundaries(array, 0, bos_id)
        np.testing.assert_array_equal(found, reference.scan_boundaries(array, 0, bos_id), strict=True)


def test_scan_boundaries_by_example():
    assert tokpack.scan_boundaries([5, 0, 1, 6, 0, 7], 0).tolist() == [0, 2, 5, 6]
    assert tokpack.scan_boundaries([5, 0, 1, 6, 0, 7], 0, bos_id=1).tolist() == [0, 2, 6]
    with pytest.raises(ValueError, match="does not fit in uint16"):
        tokpack.scan_boundaries(np.zeros(3, np.uint16), 65_536)


@pytest.mark.parametrize(
    ("name", "bound", "best_fit", "tight"),
    [("wikipedia", 8_135_727, 8_138_483, 8_135_750), ("squad", 39_775, 40_631, 40_631)],
)
def test_the_published_histograms(name, bound, best_fit, tight):
    counts = json.loads((Path(__file__).parents[1] / "data/length-histograms.json").read_text())[name]
    lengths = np.repeat(np.arange(1, len(counts) + 1), counts)
    plan = tokpack.pack(lengths, len(counts))
    assert (plan.stats.lower_bound, len(plan)) == (bound, best_fit)
    assert (np.bincount(plan.documents) == 1).all() and np.array_equal(plan.lengths, lengths[plan.documents])
    assert len(tokpack.pack(lengths, len(counts), strategy="tight")) <= tight


SHAPES = {
    "web": (lambda random, count: random.lognormal(6.2, 1.1, count).clip(1), 4096, 0.0005),
    "chat": (lambda random, count: random.lognormal(6.4, 0.5, count).clip(16, 2048), 2048, 0.0005),
    "reasoning": (lambda random, count: random.lognormal(7.7, 0.35, count).clip(64, 8192), 8192, 0.0005),
    "narrow": (lambda random, count: random.normal(1100, 250, count).clip(64, 4096), 4096, 0.0005),
    "thirds": (lambda random, count: random.integers(1024, 2049, count), 4096, 0.04),
}


@pytest.mark.parametrize("name", SHAPES)
def test_tight_comes_close_to_the_bound(name):
    draw, seq_len, max_excess = SHAPES[name]
    lengths = draw(np.random.default_rng(7), 1_000_000).astype(np.int64)
    plan, other_seed = (tokpack.pack(lengths, seq_len, strategy="tight", seed=seed) for seed in (0, 1))
    assert len(plan) == len(other_seed) <= plan.stats.lower_bound * (1 + max_excess)
    assert np.add.reduceat(plan.lengths, plan.offsets[:-1]).max() <= seq_len
    assert np.array_equal(np.bincount(plan.documents, plan.lengths), lengths)
    assert (plan.documents == other_seed.documents).mean() < 0.01


@pytest.mark.parametrize("strategy", ["best-fit", "tight", "next-fit", "concat"])
def test_any_seq_len(strategy):
    plan = tokpack.pack([2**31 - 1, 2**30, 2**30 - 1, 5], 2**31 - 1, strategy=strategy, seed=None)
    assert (len(plan), plan.stats.tokens_dropped) == (3, 0)


GOLDEN = {
    "best-fit": "b0bf6a80d8bfa6ae",
    "tight": "820c0037711e21d4",
    "next-fit": "ecd6d9f1eb607a71",
    "concat": "62f3975870972e9e",
}


@pytest.mark.parametrize("strategy", GOLDEN)
def test_released_plans_never_change(strategy):
    plan = tokpack.pack(np.arange(20_000) ** 2 % 389 + np.arange(20_000) % 7 * 60 + 150, 800, strategy=strategy, seed=5)
    digest = hashlib.sha256(plan.offsets.tobytes() + plan.documents.tobytes() + plan.fingerprint.encode())
    assert digest.hexdigest()[:16] == GOLDEN[strategy]


@pytest.mark.parametrize(
    ("options", "on_one_thread"),
    [
        ({}, "0f2d4cebcb5c60be"),
        ({"seed": None}, "89d376191dcbe253"),
        ({"align": 8, "max_documents": 3}, "a8509e747e4757ba"),
        ({"window": 550_000}, "2880ef4a08a3ed10"),
    ],
)
def test_threads_give_the_plan_that_the_first_release_made_on_one(options, on_one_thread, tmp_path):
    lengths = np.random.RandomState(0).geometric(1 / 300, 1_200_000) - 1
    for output in (None, tmp_path / "plan"):
        plan = tokpack.pack(lengths, 1024, output=output, **options)
        arrays = (plan.offsets, plan.documents, plan.starts, plan.lengths)
        assert hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16] == on_one_thread


@pytest.mark.parametrize(
    ("lengths", "options", "error", "message"),
    [
        ([-1], {}, ValueError, "document 0 has length -1"),
        ([1.5], {}, TypeError, "must be integers"),
        ([1], {"align": 3}, ValueError, "must divide"),
        ([1], {"strategy": "best"}, ValueError, "'best-fit'"),
        ([1], {"seed": -1}, ValueError, "seed"),
        ([1], {"strategy": "concat", "max_documents": 2}, ValueError, "max_documents"),
        ([1, 9], {"overflow": "error"}, tokpack.PlanError, "document 1 has 9 tokens"),
        ([9], {"overflow": "drop"}, tokpack.PlanError, "nothing is left"),
    ],
)
def test_refusals(lengths, options, error, message):
    with pytest.raises(error, match=message):
        tokpack.pack(lengths, 8, **options)
