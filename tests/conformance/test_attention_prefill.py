"""Sparse prefill of many rows, where a GPU lets neighbouring tokens share their keys."""

import copy

import numpy as np
import pytest

import oracle
from oracle.masks import Full

from .harness import assert_same_bits
from .harness.caches import normal, punch_holes
from .harness.cases import attention_call, poison_unseen, sampled_rows
from .harness.compare import OUT_BOUND, assert_attention_close
from .test_hostile import corrupt

pytestmark = pytest.mark.gpu

# Decode rows, a prompt, an idle request, a later chunk, a short one and drafts.
MIXED = ((900, 1), (70, 1), (0, 301), (50, 0), (2500, 330), (20_000, 7), (600, 3))


def overlapping_call(rng, requests=MIXED, *, k=512, renewed=0.1, **options):
    """Each row lists the keys of the row before it in a new order, and replaces some."""
    call = attention_call(rng, requests, k=k, **options)
    indices = call["keys"].indices
    for token in call["batch"].tokens():
        if token.visible > k + 1 and token.row > call["batch"].row_offsets[token.request]:
            kept = rng.permutation(indices[token.row - 1])[: round(k * (1 - renewed))]
            own = indices[token.row]
            indices[token.row] = np.concatenate([kept, own[~np.isin(own, kept)]])[:k]
    return call


def check_all_rows(lib, rng, call):
    """The oracle checks some rows, and the kernels that take each row alone check all."""
    results = lib.check(call, rows=sampled_rows(rng, len(call["q"]), 10))
    alone = [result.astype(np.float64) for result in lib.run(call.but(splits=1))]
    assert_attention_close(results, alone, 2 * OUT_BOUND)  # Both are rounded.
    return results


@pytest.mark.parametrize("heads", [3, 8, 16, 24, 65])
@pytest.mark.parametrize("layout", ["bf16_576", "deepseek_v32"])
def test_heads(lib, rng, layout, heads):
    call = overlapping_call(rng, layout=layout, heads=heads, spare_rows=2)
    call = call.but(sinks=normal(rng, heads), return_max_logits=True)
    assert_same_bits(check_all_rows(lib, rng, call), lib.run(call))


@pytest.mark.parametrize("layout", ["bf16_512", "fp16_576", "fp8_576", "glm5_528", "deepseek_v4"])
def test_layouts(lib, rng, layout):
    dtype = np.float16 if layout.startswith("fp16") else oracle.BF16
    check_all_rows(lib, rng, poison_unseen(overlapping_call(rng, layout=layout, dtype=dtype, page_size=16)))


@pytest.mark.parametrize("layout", ["bf16_576", "deepseek_v32"])
@pytest.mark.parametrize(("context", "renewed"), [(3000, 1), (150_000, 0.05), (300_000, 0.05), (5_000_000, 0.05)])
def test_contexts_and_overlaps(lib, rng, layout, context, renewed):
    call = overlapping_call(rng, [(context, 270), (context, 270)], renewed=renewed, layout=layout, heads=8, pages=40)
    check_all_rows(lib, rng, call)


@pytest.mark.parametrize("layout", ["bf16_576", "deepseek_v32"])
@pytest.mark.parametrize("mask", [None, Full()], ids=["causal", "full"])
def test_repeated_wrong_and_cut_lists(lib, rng, layout, mask):
    call = overlapping_call(rng, layout=layout, include_new=True)
    indices = call["keys"].indices
    indices[::13, 5] = indices[::13, 4]
    indices[::3, 7], indices[::5, 8], indices[::2, 9] = -7, 2**30, 299
    lengths = np.where(rng.random(len(indices)) < 0.2, rng.integers(-1, 600, len(indices)), 512).astype(np.int32)
    check_all_rows(lib, rng, call.but(keys=oracle.Keys(call["keys"].cache, indices, lengths), mask=mask))


@pytest.mark.parametrize("layout", ["bf16_576", "deepseek_v32"])
def test_holes_and_a_request_past_its_table(lib, rng, layout):
    call = overlapping_call(rng, [(1500, 300), (1500, 300), (1000, 300)], layout=layout, capacity=1856)
    call["batch"].cache_lengths[1] = 1700
    call["keys"].cache.page_table[2, 3] = -1
    _, lse = lib.check(call, rows=[0, 299, 300, 599, 600, 751, 899])
    assert np.isnan(lse).any(axis=1).tolist() == [False] * 300 + [True] * 300 + [False] * 300


def test_one_scale_that_is_no_power_of_two_is_not_rounded(lib, rng):
    call = overlapping_call(rng, [(0, 512)], deviation=20)
    cache = call["keys"].cache
    cache.planes()["scales"].view(np.float32)[cache.page_table[0, 1:]] *= np.float32(1.0019)
    lib.check(call, rows=[100, 511])


def test_more_rows_than_one_series_of_launches_takes(lib, rng):
    check_all_rows(lib, rng, overlapping_call(rng, [(0, 1200)], k=8192, heads=2))


@pytest.mark.parametrize("layout", ["bf16_576", "deepseek_v32"])
def test_hostile_values(lib, rng, layout):
    sound = overlapping_call(rng, layout=layout, heads=8)
    for _ in range(3):
        call = copy.deepcopy(sound)
        punch_holes(rng, call["keys"].cache, ids=[-1, 2**30])
        for array in (call["batch"].row_offsets, call["batch"].cache_lengths, call["keys"].indices):
            corrupt(rng, array, 0.2)
        lib.survive(call, then=sound)
