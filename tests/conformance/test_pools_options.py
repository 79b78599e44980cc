"""`append_pooled` by the mean, with overlap, with a norm and a rotation, and into every format."""

from itertools import pairwise

import numpy as np
import pytest

from .harness import assert_same_bits
from .harness.caches import LAYOUTS, normal, punch_holes
from .harness.cases import FLOAT_TYPES, MIXED, pooled_call, row_count, with_gaps
from .harness.prepared import compressor_call, random_norm, random_rotation
from .test_pools import after_steps

# Requests that begin inside their first, second and later pools, and some that wrap around the ring.
REQUESTS = (*MIXED, (3, 1), (2, 13), (5, 50), (11, 2), (4, 4))
LONG_REQUESTS = ((0, 256), (127, 1), (300, 1), (250, 7), (100, 430), (128, 0))


def cut_at(call, cuts):
    return [(a, call["keys"][a:b], None if call["gates"] is None else call["gates"][a:b]) for a, b in pairwise(cuts)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_format(lib, rng, layout):
    lib.check(pooled_call(rng, REQUESTS, layout=layout))
    lib.check(compressor_call(rng, REQUESTS, layout=layout))


@pytest.mark.parametrize("gated", [False, True], ids=["mean", "gated"])
@pytest.mark.parametrize("overlap", [False, True], ids=["apart", "overlapping"])
@pytest.mark.parametrize("kpool", [1, 2, 3, 4, 8, 21])
def test_pool_sizes(lib, rng, kpool, overlap, gated):
    for drafts, dtype in enumerate(FLOAT_TYPES.values()):
        options = {"kpool": kpool, "overlap": overlap, "gated": gated, "drafts": drafts, "dtype": dtype}
        lib.check(compressor_call(rng, REQUESTS, layout="bf16_128", **options))


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("layout", ["deepseek_v4", "deepseek_v32", "index_32"])
def test_pools_of_128(lib, rng, layout, dtype):
    lib.check(compressor_call(rng, LONG_REQUESTS, kpool=128, layout=layout, dtype=FLOAT_TYPES[dtype]))


def test_gates_without_ape(lib, rng):
    call = compressor_call(rng, REQUESTS, kpool=2).but(kpool=2)
    assert_same_bits(lib.check(call.but(ape=None)), lib.run(call.but(ape=np.zeros_like(call["ape"]))))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("layout", ["index_128", "split_32"])
def test_hadamard_comes_last(lib, rng, layout, dtype):
    call = compressor_call(rng, REQUESTS, layout=layout, dtype=FLOAT_TYPES[dtype]).but(hadamard=True, scale_rule="amax")
    lib.check(call)
    lib.check(call.but(norm=None, rotation=None, scale_rule="pow2"))


@pytest.mark.parametrize("layout", ["bf16_256", "fp8_128", "bf16_576"])
def test_other_norms_and_rotations(lib, rng, layout):
    call = pooled_call(rng, REQUESTS, layout=layout, gated=False, page_size=3, page_gap=4)
    rotation = random_rotation(rng, 64, False, "first", inverse=True)
    lib.check(call.but(norm=random_norm(rng, 64, "layer", np.float32, unit_offset=True, start=8, end=72)))
    lib.check(call.but(rotation=rotation))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_pool_is_rotated_at_its_first_position(lib, rng, dtype):
    call = compressor_call(rng, REQUESTS, layout="bf16_128")
    call["batch"].cache_starts = rng.integers(-20, 100, len(REQUESTS), dtype=np.int32)
    from_batch = lib.check(call)
    positions = np.zeros(row_count(REQUESTS), dtype)
    for token in call["batch"].tokens():
        positions[token.row] = token.start + token.position
    call["rotation"].positions = positions
    assert_same_bits(lib.run(call), from_batch)
    rows, limits = len(call["rotation"].table), np.iinfo(dtype)
    positions[:] = rng.choice([limits.min, -1, 2, 3, rows + 2, rows + 3, limits.max], len(positions))
    lib.check(call)


def test_padding_holes_and_tail_slots(lib, rng):
    call = compressor_call(rng, [(70, 40), (5, 4), (5, 7), (5, 4), (6, 9), (6, 9)], include_new=True, page_size=2)
    call["batch"].cache_lengths[1:4] = -1, 5, 0
    punch_holes(rng, call["cache"])
    lib.check(call.but(tail_slots=np.int32([5, 4, 3, 2, -1, 0])))


@pytest.mark.parametrize("name", ["keys", "gates", "ape", "tail"])
@pytest.mark.parametrize("kpool", [2, 4, 21])
def test_alignment_does_not_change_the_bytes(lib, rng, kpool, name):
    call = compressor_call(rng, REQUESTS, kpool=kpool)
    assert_same_bits(lib.run(call.but(**{name: with_gaps(call[name])})), lib.run(call))


@pytest.mark.parametrize(("gated", "drafts"), [(True, 0), (True, 3), (False, 0)])
def test_overlapping_pools_cut_at_every_offset_give_the_same_bytes(lib, rng, gated, drafts):
    call = compressor_call(rng, [(0, 22)], layout="bf16_64", gated=gated, drafts=drafts, dtype=np.float32)
    call["tail"][...] = np.nan
    whole = lib.check(call)
    for cuts in [*([0, cut, 22] for cut in range(1, 22)), range(23)]:
        assert_same_bits(after_steps(lib, call, cut_at(call, cuts)), whole)


def test_long_pools_give_the_same_bytes_however_they_are_cut(lib, rng):
    call = compressor_call(rng, [(0, 400)], kpool=128, drafts=0, layout="fp16_512", dtype=np.float32)
    call["tail"][...] = np.nan
    whole = lib.check(call)
    for cuts in ([0, 1, 127, 128, 129, 400], [0, 100, 383, 384, 400]):
        assert_same_bits(after_steps(lib, call, cut_at(call, cuts)), whole)


@pytest.mark.parametrize("drafts", [1, 3, 6])
def test_rejected_drafts_are_undone(lib, rng, drafts):
    call = compressor_call(rng, [(0, 20)], drafts=drafts, layout="index_64")
    whole, _ = lib.check(call)
    for committed in range(6, 13):
        before, after = cut_at(call, [0, committed, 20])
        rejected = (committed, *normal(rng, (2, drafts, 128), call["keys"].dtype))
        assert_same_bits(after_steps(lib, call, [before, rejected, after])[0], whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_drafts": 2}, "overlapping pools of 4 tokens with max_drafts 2 need a ring of at least 10"),
        ({"overlap": False}, "keys has width 1024, but a deepseek_v4 cache has width 512"),
        ({"gates": None}, "ape is given, but there are no gates"),
        ({"gates": None, "ape": None}, "tail has 2 planes, but a tail without gates has 1"),
        ({"ape": None, "kpool": None}, "kpool is required without ape"),
        ({"kpool": 2}, "ape has 4 rows, but a pool of kpool has 2"),
        ({"hadamard": True}, "hadamard is for an index_fp8 or index_fp4 cache only"),
    ],
)
def test_a_wrong_call_is_refused(lib, rng, change, message):
    with pytest.raises(ValueError, match=message):
        lib.run(compressor_call(rng, [(3, 6)]).but(**change))
