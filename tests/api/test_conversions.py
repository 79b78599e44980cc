"""What the Python layer copies and converts, so that the C++ API can take it."""

import ml_dtypes
import numpy as np
import pytest

import sparsemla
from conformance.harness import assert_same_bits
from conformance.harness.examples import EXAMPLES

from .kinds import except_caches
from .test_frameworks import RETURNING, ROW


def with_gaps(kind):
    return lambda array: kind.put(np.repeat(array, 2, axis=-1))[..., ::2]


def misaligned(kind):
    return lambda array: kind.put(np.concatenate([array[..., :1], array], axis=-1))[..., 1:]


def transposed(kind):
    return lambda array: kind.put(array.swapaxes(0, -1)).swapaxes(0, -1)


LAYOUTS = [with_gaps, misaligned, transposed]


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_inputs_in_any_layout(strided, rng, name, layout):
    call = EXAMPLES[name](rng)
    assert_same_bits(strided.run(call, except_caches(call, layout(strided), strided.put)), strided.run(call))


@pytest.mark.parametrize("name", RETURNING)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_outputs_in_any_layout(strided, rng, name, layout):
    call = EXAMPLES[name](rng)
    assert_same_bits(strided.run(call, out=strided.outputs(call, layout(strided))), strided.run(call))


@pytest.mark.parametrize("name", EXAMPLES)
def test_int64_in_place_of_int32(kind, rng, name):
    call = EXAMPLES[name](rng)

    def widened(array):
        holds_indices = array.dtype == np.int32 and array is not call.get("allowed")
        return kind.put(array.astype(np.int64) if holds_indices else array)

    assert_same_bits(kind.run(call, widened), kind.run(call))


@pytest.mark.parametrize(
    "slots", [np.int64([1, 2**32 + 1, -(2**32) + 1, 2**63 - 1]), np.uint32([1, 2**31, 2**31 + 1, 2**32 - 1])]
)
def test_a_slot_outside_int32_is_invalid(kind, slots):
    cache = sparsemla.PagedCache(kind.put(np.ones((1, 4, 512), np.float16)), "fp16")
    assert kind.get(sparsemla.gather(cache, kind.put(slots)))[:, 0].tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("page", [np.int64([[2**32]]), np.int64([[-(2**32) - 1]]), np.uint32([[2**32 - 1]])])
def test_a_page_outside_int32_is_neither_page_0_nor_a_hole(kind, page):
    cache = sparsemla.PagedCache(kind.put(np.ones((1, 4, 512), np.float16)), "fp16", kind.put(page))
    batch = sparsemla.Batch(kind.put(np.int32([0, 1])), kind.put(np.int32([0])))
    with pytest.raises(ValueError, match="page_table"):
        sparsemla.validate(batch, cache)


def test_numpy_strides_that_are_negative_or_split_an_element(rng):
    x = rng.standard_normal((4, 30)).astype(np.float32)
    records = np.zeros(4, [("tag", np.uint8), ("row", np.float32, 30)])
    records["row"] = x
    for view in (x[::-1], x[:, ::-1], records["row"]):
        assert_same_bits(list(sparsemla.top_k(view, 5)), list(sparsemla.top_k(view.copy(), 5)))


@pytest.mark.parametrize("layout", [lambda kind: kind.put, transposed])
def test_more_axes_than_the_cpp_api_has(strided, rng, layout):
    x = rng.standard_normal((2, 3, 1, 2, 1, 1, 2, 1, 2, 7)).astype(np.float32)
    tensor, best = layout(strided)(x), x.argmax(-1).astype(np.int32)
    np.testing.assert_array_equal(strided.get(sparsemla.top_k(tensor, 1)[1]), best[..., None], strict=True)
    np.testing.assert_array_equal(strided.get(sparsemla.sample(tensor, top_k=1)[0]), best, strict=True)


def test_one_row_of_logits_gives_results_of_rank_0(kind):
    token, valid = kind.fetch(sparsemla.sample(kind.put(ROW), temperature=0))
    assert (token.shape, token.item(), valid.item()) == ((), 1, True)


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_sampling_parameters_of_any_floating_type(kind, rng, dtype):
    logits = kind.put(rng.standard_normal((32, 100)).astype(np.float32))
    expected = kind.fetch(sparsemla.sample(logits, temperature=0.5, seed=1))
    for temperature in (np.full(32, 0.5, dtype), np.array(0.5, dtype)):
        assert_same_bits(kind.fetch(sparsemla.sample(logits, temperature=kind.put(temperature), seed=1)), expected)


@pytest.mark.parametrize(
    "seed", [np.array(-5, np.int32), np.array(2**32 - 5, np.uint32), np.array(-5), np.array(2**64 - 5, np.uint64)]
)
def test_a_seed_means_the_same_as_a_tensor_and_as_a_number(kind, seed):
    logits = kind.put(np.zeros((32, 100), np.float32))
    draws = [
        kind.get(sparsemla.sample(logits, seed=given)[0]) for given in (kind.put(seed), seed[()], int(seed) % 2**64)
    ]
    assert draws[0].tolist() == draws[1].tolist() == draws[2].tolist()


def test_a_top_k_beyond_int32_keeps_all():
    logits = np.zeros((32, 100), np.float32)
    assert_same_bits(list(sparsemla.sample(logits, top_k=2**32 + 1, seed=1)), list(sparsemla.sample(logits, seed=1)))


@pytest.mark.parametrize("dtype", [np.int8, np.bool_, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_a_packed_cache_of_any_one_byte_type(kind, dtype):
    cache = sparsemla.PagedCache(kind.put(np.zeros((1, 2, 656), dtype)), "deepseek_v32")
    slots = kind.put(np.int32([1]))
    sparsemla.append(cache, kind.put(np.full((1, 576), 1.5, np.float32)), slots=slots)
    assert (kind.get(sparsemla.gather(cache, slots)) == 1.5).all()


def test_a_subclass_may_compute_a_member():
    class Halved(sparsemla.PagedCache):
        scale = property(lambda self: 0.5, lambda self, value: None)

    data = np.full((1, 2, 512), 3, ml_dtypes.float8_e4m3fn)
    assert (sparsemla.gather(sparsemla.PagedCache(data, "fp8"), np.int32([1])) == 3).all()
    assert (sparsemla.gather(Halved(data, "fp8"), np.int32([1])) == 1.5).all()


def test_a_deleted_member_is_an_attribute_error():
    cache = sparsemla.PagedCache(np.zeros((1, 2, 512), np.float16), "fp16")
    del cache.page_table
    with pytest.raises(AttributeError, match="page_table"):
        sparsemla.gather(cache, np.int32([1]))
