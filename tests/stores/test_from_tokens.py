"""Ids that a caller holds, in each form."""

import numpy as np
import pyarrow
import pytest
import tokpack
from common import documents


def ragged(dtype, count=300):
    generator = np.random.default_rng(0)
    # The longest are more than one thread copies at a time.
    lengths = generator.choice([0, 1, 40, 700_000], count, p=[0.2, 0.2, 0.59, 0.01])
    return [generator.integers(0, min(np.iinfo(dtype).max, 2**31), length).astype(dtype) for length in lengths]


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint32", "uint16", "int16", "uint64"])
def test_arrays_of_any_type_and_layout_keep_their_ids(dtype):
    arrays = ragged(dtype)
    swapped = [each.astype(each.dtype.newbyteorder()) for each in arrays]
    for given in (
        arrays,
        [each[::2] for each in arrays],
        swapped,
        [*arrays, [1, 2]],
    ):
        store = tokpack.TokenStore.from_tokens(given)
        assert all(np.array_equal(got, own) for got, own in zip(store, given, strict=True))


@pytest.mark.parametrize(("bad", "dtype"), [(-100, "int64"), (-1, "int32"), (2**31, "int64"), (2**31, "uint32")])
def test_an_id_out_of_range_is_refused_wherever_it_is(bad, dtype):
    for given in [*ragged(dtype), np.array([1, bad], dtype)], [[1, 2], [3, bad]]:
        with pytest.raises(ValueError, match=str(bad)):
            tokpack.TokenStore.from_tokens(given)


@pytest.mark.parametrize("number", [2**63, 2**64 + 5, -(2**63) - 1])
def test_an_integer_of_over_63_bits_is_refused(number):
    with pytest.raises(ValueError, match="over 63 bits"):
        tokpack.TokenStore.from_tokens([[1, number]])


@pytest.mark.parametrize(
    "given",
    [[np.array([1, 2], "uint64"), np.array([3], "int64")], [[1, np.uint64(2)], [3]], pyarrow.array([[1, 2], [3]])],
    ids=["arrays", "lists", "Arrow"],
)
def test_integers_that_have_no_type_in_common_are_taken(given):
    assert documents(tokpack.TokenStore.from_tokens(given)) == [[1, 2], [3]]


@pytest.mark.parametrize(("given", "cause"), [(["ab"], "not text"), ([[1], b"ab"], "not text"), ([[1.0]], "float64")])
def test_text_and_floats_are_refused_as_such(given, cause):
    with pytest.raises(TypeError, match=cause):
        tokpack.TokenStore.from_tokens(given)


def test_a_store_does_not_change_with_the_array_that_it_was_made_of():
    flat = np.arange(1, 7, dtype=np.int32)
    forms = [(flat, [0, 3, 6]), (flat.reshape(2, 3), None), ([flat[:3], flat[3:]], None)]
    stores = [tokpack.TokenStore.from_tokens(given, offsets=offsets) for given, offsets in forms]
    rows = [tokpack.pack_tokens(given, 6, offsets=offsets, seed=None) for given, offsets in forms]
    flat[:] = 0
    assert all(documents(store) == [[1, 2, 3], [4, 5, 6]] for store in stores)
    assert all(own["input_ids"].tolist() == [[1, 2, 3, 4, 5, 6]] for own in rows)
