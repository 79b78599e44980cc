"""`append_pooled` and `expand_pools`."""

from itertools import permutations

import numpy as np
import pytest

from .harness import Call, assert_same_bits
from .harness.caches import INDEX_LAYOUTS, normal, punch_holes
from .harness.cases import (
    FLOAT_TYPES,
    INT32_MAX,
    INT32_MIN,
    MIXED,
    make_batch,
    pooled_call,
    row_count,
    with_gaps,
)


def after_steps(lib, call, steps):
    """The cache and the tail after (first position, keys, gates) for each step of one request."""
    cache, tail = call["cache"], call["tail"]
    for first, keys, gates in steps:
        batch = make_batch([(first, len(keys))])
        cache, tail = lib.run(call.but(cache=cache, tail=tail, keys=keys, gates=gates, batch=batch))
    return [cache, tail]


def in_steps(lib, call, steps):
    return after_steps(lib, call, steps)[0]


def step(call, first, end):
    return first, call["keys"][first:end], call["gates"][first:end]


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("kpool", "ring"), [(2, 2), (3, 7), (4, 4), (4, 8), (16, 19)])
def test_pool_and_ring_sizes(lib, rng, kpool, ring, dtype):
    requests = [*MIXED, (3, 1), (5, 50)]
    lib.check(pooled_call(rng, requests, kpool=kpool, ring=ring, dtype=FLOAT_TYPES[dtype]))


@pytest.mark.parametrize("hadamard", [False, True])
@pytest.mark.parametrize("scale_rule", ["pow2", "amax"])
@pytest.mark.parametrize("layout", INDEX_LAYOUTS)
@pytest.mark.parametrize("pages", [{"page_size": 3, "page_gap": 4}, {"page_size": 8}], ids=["odd", "aligned"])
def test_stored_as_append_stores(lib, rng, pages, layout, scale_rule, hadamard):
    """One gate in each pool and channel is so large that the pooled value is exactly its key."""
    call = pooled_call(rng, [(0, 40)], layout=layout, **pages)
    winners = rng.integers(0, 4, (10, 1, call["keys"].shape[1]))
    call["gates"][(winners == np.arange(4)[:, None]).reshape(40, -1)] = 1000
    call = call.but(scale_rule=scale_rule, hadamard=hadamard)
    assert_same_bits(lib.run(call)[0], call.expected()[0])


@pytest.mark.parametrize(("layout", "dtype"), [("index_128", "f32"), ("index_128", "bf16"), ("index_32", "fp16")])
def test_uneven_requests_of_many_pools(lib, rng, layout, dtype):
    requests = [(3, 1001), (2, 1), (0, 0), (5, 602), (7, 2)]
    lib.check(pooled_call(rng, requests, layout=layout, dtype=FLOAT_TYPES[dtype], ring=5))


def test_strided_arguments(lib, rng):
    call = pooled_call(rng, include_new=True)
    lib.check(call.but(**{name: with_gaps(call[name], 16, 8) for name in ("keys", "gates", "tail")}))


@pytest.mark.parametrize("name", ["keys", "gates", "ape", "tail"])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_alignment_does_not_change_the_bytes(lib, rng, dtype, name):
    call = pooled_call(rng, [(3, 50), (6, 2)], dtype=FLOAT_TYPES[dtype]).but(scale_rule="amax")
    assert_same_bits(lib.run(call.but(**{name: with_gaps(call[name])})), lib.run(call))


@pytest.mark.parametrize(("keys", "gates"), list(permutations(FLOAT_TYPES, 2)))
def test_gates_of_another_type_than_the_keys_are_refused(lib, rng, keys, gates):
    call = pooled_call(rng, [(3, 6)], dtype=FLOAT_TYPES[keys])
    with pytest.raises(TypeError, match="gates has type"):
        lib.run(call.but(gates=call["gates"].astype(FLOAT_TYPES[gates])))


@pytest.mark.parametrize("kpool", [4, 6])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("name", "value"), [("keys", np.inf), ("keys", -np.inf), ("gates", np.inf), ("gates", np.nan)])
def test_infinity_in_a_pool_reads_back_as_nan(lib, rng, name, value, dtype, kpool):
    call = pooled_call(rng, [(0, 2 * kpool)], kpool=kpool, dtype=FLOAT_TYPES[dtype])
    call[name][kpool + 1, 9] = value
    cache, _ = lib.run(call)
    pooled = cache.read(cache.slots_of(0, [0, 1]))
    assert np.argwhere(~np.isfinite(pooled)).tolist() == np.argwhere(np.isnan(pooled)).tolist() == [[1, 9]]


@pytest.mark.parametrize("kpool", [4, 6])
def test_gates_of_minus_infinity_leave_members_out(lib, rng, kpool):
    call = pooled_call(rng, [(0, 5 * kpool)], kpool=kpool)
    call["gates"][np.arange(5 * kpool) % kpool < kpool - 2] = -np.inf
    lib.check(call)


def test_tail_slots(lib, rng):
    call = pooled_call(rng, [(3, 6)] * 7)
    lib.check(call.but(tail_slots=np.int32([4, -1, 0, 7, INT32_MAX, 6, INT32_MIN])))


def test_requests_past_the_last_tail_slot_are_skipped(lib, rng):
    call = pooled_call(rng, [(3, 6)] * 3)
    lib.check(call.but(tail=call["tail"][:2].copy()))


def test_padding_rows_and_holes(lib, rng):
    call = pooled_call(rng, [(70, 40), (5, 4), (5, 7), (5, 4)], include_new=True, page_size=2)
    call["batch"].cache_lengths[1:] = -1, 5, 0
    punch_holes(rng, call["cache"])
    lib.check(call)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("ring", [4, 7])
def test_a_prompt_cut_at_every_offset_gives_the_same_bytes(lib, rng, ring, dtype):
    call = pooled_call(rng, [(0, 18)], ring=ring, dtype=FLOAT_TYPES[dtype]).but(scale_rule="amax")
    call["tail"][...] = np.nan
    whole, _ = lib.check(call)
    for cut in range(1, 18):
        assert_same_bits(in_steps(lib, call, [step(call, 0, cut), step(call, cut, 18)]), whole)
    assert_same_bits(in_steps(lib, call, [step(call, at, at + 1) for at in range(18)]), whole)


@pytest.mark.parametrize("committed", [3, 4, 5, 6])
@pytest.mark.parametrize("max_drafts", [1, 3, 6])
def test_rejected_drafts_are_undone(lib, rng, max_drafts, committed):
    call = pooled_call(rng, [(0, 12)], ring=4 + max_drafts)
    drafts = (committed, *normal(rng, (2, max_drafts, 128), call["keys"].dtype))
    with_drafts = [step(call, 0, committed), drafts, step(call, committed, 12)]
    assert_same_bits(in_steps(lib, call, with_drafts), lib.check(call)[0])


def test_a_ring_too_short_for_the_drafts_is_refused(lib, rng):
    call = pooled_call(rng, [(0, 3)], ring=4)
    with pytest.raises(ValueError, match="max_drafts 3 need a ring of at least 7"):
        lib.run(call.but(max_drafts=3))
    with pytest.raises(ValueError, match="max_drafts is -1"):
        lib.run(call.but(max_drafts=-1))
    del call.arguments["max_drafts"]
    with pytest.raises(TypeError, match="max_drafts"):
        lib.run(call)


@pytest.mark.parametrize(
    ("packed", "expected"),
    [
        (False, [4, 5, 6, 7, 0, 1, 2, 3, -1, -1, -1, -1, 8, 9, -1]),
        (True, [4, 5, 6, 7, 0, 1, 2, 3, 8, 9, -1, -1, -1, -1, -1]),
    ],
)
def test_expansion_example(lib, packed, expected):
    call = Call("expand_pools", pool_ids=np.int32([[1, 0, -1]]), batch=make_batch([(9, 1)]), kpool=4)
    assert lib.run(call.but(always_select_tail=True, packed=packed))[0].tolist() == [expected]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("tail", [False, True])
@pytest.mark.parametrize(("kpool", "count"), [(1, 9), (3, 33), (4, 0), (4, 512), (4, 1100), (64, 5)])
def test_expansion(lib, rng, kpool, count, tail, packed):
    ids = rng.integers(0, 2000, (row_count(MIXED) + 2, count), dtype=np.int32)
    invalid = rng.random(ids.shape) < 0.3
    ids[invalid] = rng.choice([-1, -2, INT32_MIN], invalid.sum())
    batch = make_batch(MIXED, include_new=True)
    batch.cache_lengths[1] = 2
    call = Call("expand_pools", pool_ids=with_gaps(ids), batch=batch, kpool=kpool)
    lib.check(call.but(always_select_tail=tail, packed=packed))
