"""Wrong values on the device. The harness fails any call that writes outside its outputs."""

import copy

import numpy as np
import pytest

import oracle

from .harness import Call
from .harness.caches import normal, punch_holes
from .harness.call import arrays_in
from .harness.cases import INT32_MAX, INT32_MIN, attention_call, extra_keys, indexer_call
from .harness.examples import BATCH_EXAMPLES, EXAMPLES, REQUESTS, ROWS

HOSTILE = np.int32([-1, -2, -(2**20), INT32_MIN, INT32_MAX, INT32_MAX - 3, 2**30, 2**26, 10**6])

every_batch_example = pytest.mark.parametrize("name", BATCH_EXAMPLES)


def caches_of(call):
    values = [value.cache if isinstance(value, oracle.Keys) else value for value in call.arguments.values()]
    return [value for value in values if isinstance(value, oracle.PagedCache)]


def corrupt(rng, array, share):
    """Replaces entries by hostile values, or by plausible ones that are out of order."""
    choices = np.where(
        rng.random(array.shape) < 0.5, rng.choice(HOSTILE, array.shape), rng.integers(0, 12, array.shape)
    )
    array[...] = np.where(rng.random(array.shape) < share, choices, array)


@pytest.mark.parametrize("name", [name for name in BATCH_EXAMPLES if name != "expand_pools"])
def test_pages_out_of_range_are_holes(lib, rng, name):
    call = BATCH_EXAMPLES[name](rng)
    for cache in caches_of(call):
        punch_holes(rng, cache, ids=[*HOSTILE, len(cache.data)])
    lib.check(call)


@every_batch_example
def test_lengths_past_the_page_table_and_below_zero(lib, rng, name):
    call = BATCH_EXAMPLES[name](rng)
    call["batch"].row_offsets[:] = 0, 2, 4, 6, 8
    call["batch"].cache_lengths[:] = 10**6, -1, 2**30, INT32_MIN
    lib.check(call)


@pytest.mark.parametrize("options", [{}, {"splits": 2}, {"batch_invariant": True}], ids=["fastest", "2", "invariant"])
@pytest.mark.parametrize(("layout", "heads"), [("deepseek_v32", 16), ("deepseek_v4", 64), ("bf16_576", 64)])
@pytest.mark.parametrize("k", [None, 200], ids=["dense", "sparse"])
def test_a_request_longer_than_its_page_table_gets_nan(lib, rng, k, layout, heads, options):
    call = attention_call(rng, [(62, 2), (20, 2), (63, 1)], k=k, layout=layout, heads=heads, capacity=64)
    call["batch"].cache_lengths[1] = 98
    results = lib.check(call.but(return_max_logits=True, **options))
    for result in results:
        is_nan = np.isnan(result.astype(np.float32)).reshape(5, -1)
        assert is_nan[2:4].all() and not is_nan[[0, 1, 4]].any()


@pytest.mark.parametrize("layout", ["deepseek_v4", "bf16_512"])
def test_dense_extra_keys_past_their_page_table_give_nan(lib, rng, layout):
    call = attention_call(rng, [(100, 3)], layout="deepseek_v4")
    extra = extra_keys(rng, call, layout)
    extra.lengths[:2] = extra.cache.capacity, extra.cache.capacity + 1
    _, lse = lib.check(call.but(extra=extra))
    assert np.isnan(lse).all(axis=1).tolist() == [False, True, False]


@pytest.mark.parametrize("kpool", [1, 4])
def test_a_request_longer_than_its_index_table_scores_nan(lib, rng, kpool):
    call = indexer_call(rng, [(9, 1), (9, 1)], kpool=kpool, capacity=64)
    call["batch"].cache_lengths[:] = 65 * kpool - 2, 65 * kpool - 1
    (scores,) = lib.check(call)
    assert np.isfinite(scores[0]).all() and np.isnan(scores[1]).all()


@pytest.mark.parametrize("include_new", [False, True])
@pytest.mark.parametrize("name", [name for name in BATCH_EXAMPLES if "append" not in name])
def test_one_bad_request_leaves_the_others_right(lib, rng, name, include_new):
    clean = BATCH_EXAMPLES[name](rng)
    clean["batch"].row_offsets[:] = 0, 2, 5, 6, 8
    clean["batch"].lengths_include_new = include_new
    clean["batch"].cache_lengths += 3
    good_rows = [0, 1, 5, 6, 7]
    for length in (INT32_MAX, INT32_MAX - 3, 777):
        call = copy.deepcopy(clean)
        call["batch"].cache_lengths[1] = length
        for array in arrays_in(call.arguments):
            if array.dtype == np.int32 and len(array) in (REQUESTS, ROWS):
                is_spared = array is call["batch"].cache_lengths
                corrupt(rng, array[1:2] if len(array) == REQUESTS else array[2:5], 0 if is_spared else 0.7)
        lib.compare(clean, lib.run(call), rows=good_rows)


@pytest.mark.parametrize("name", ["append", "append_pooled"])
def test_one_bad_request_writes_to_no_page_but_its_own(lib, rng, name):
    call = BATCH_EXAMPLES[name](rng)
    call["batch"].row_offsets[:] = 0, 2, 5, 6, 8
    for length in (INT32_MAX, INT32_MAX - 3):
        call["batch"].cache_lengths[1] = length
        if name == "append_pooled":
            call["tail_slots"][1] = -1
        lib.check(call)


@every_batch_example
@pytest.mark.parametrize(
    "offsets",
    [
        [8, 6, 4, 2, 0],
        [0, 8, 0, 8, 8],
        [-5, -1, 3, 3, 100],
        [0, 1, 2, 3, INT32_MAX],
        [INT32_MIN, INT32_MAX, INT32_MIN, 4, INT32_MAX],
        [0, 2**30, 2**30 + 9, 5, 8],
    ],
    ids=["descending", "overlapping", "outside", "endless", "extreme", "far"],
)
def test_row_offsets_out_of_order(lib, rng, name, offsets):
    call = BATCH_EXAMPLES[name](rng)
    hostile = copy.deepcopy(call)
    hostile["batch"].row_offsets[:] = offsets
    lib.survive(hostile, then=call)


@pytest.mark.randomized
def test_random_corruption_of_every_integer(lib, rng):
    for example in EXAMPLES.values():
        call = example(rng)
        hostile = copy.deepcopy(call)
        for array in arrays_in(hostile.arguments):
            if array.dtype == np.int32 and rng.random() < 0.6:
                corrupt(rng, array, rng.choice([0.1, 0.5, 1]))
        lib.survive(hostile, then=call)


def test_sampling_parameters_that_are_not_numbers(lib, rng):
    odd = np.float32([np.nan, np.inf, -np.inf, 1e-45, -0.0, 0.5])
    parameters = {name: rng.choice(odd, 100) for name in ("temperature", "top_p", "min_p")}
    tokens, _ = lib.run(Call("sample", logits=normal(rng, (100, 3000)), seed=0, **parameters))
    assert ((tokens >= 0) & (tokens < 3000)).all()
