"""The stated bounds at their limits: wide logits, any scale, and values far from 1."""

import numpy as np
import pytest

from oracle import BF16

from .harness.caches import MAIN_LAYOUTS, multiply_rows
from .harness.cases import FLOAT_TYPES, attention_call, extra_keys

few_and_many_heads = pytest.mark.parametrize("heads", [16, 64])


def times_power_of_two(q, exponent):
    return (q.astype(np.float32) * np.exp2(np.float32(exponent))).astype(q.dtype)


@few_and_many_heads
@pytest.mark.parametrize("layout", [*MAIN_LAYOUTS, "fp16_576"])
def test_logits_of_deviation_3(lib, rng, layout, heads):
    lib.check(attention_call(rng, [(1100, 1), (5, 2)], heads=heads, layout=layout, deviation=3))


@few_and_many_heads
@pytest.mark.parametrize("layout", ["deepseek_v32", "glm5_656", "fp8_512"])
def test_scales_that_are_no_power_of_two(lib, rng, layout, heads):
    options = {"heads": heads, "k": 600, "layout": layout, "deviation": 3, "scale_rule": "amax"}
    lib.check(attention_call(rng, [(900, 1), (5, 2)], **options))


def test_readers_accept_negative_and_zero_scales(lib, rng):
    call = attention_call(rng, [(200, 2)])
    scales = call["keys"].cache.planes()["scales"].view(np.float32)
    scales *= rng.choice(np.float32([1, -1, 0]), scales.shape)
    lib.check(call)


@few_and_many_heads
@pytest.mark.parametrize("exponent", [-60, -20, 20, 60])
@pytest.mark.parametrize("layout", MAIN_LAYOUTS)
def test_huge_and_tiny_values(lib, rng, layout, exponent, heads):
    call = attention_call(rng, [(140, 1)], heads=heads, layout=layout, deviation=3)
    cache = call["keys"].cache
    multiply_rows(cache, np.arange(cache.slot_count), exponent)
    lib.check(call.but(q=times_power_of_two(call["q"], -exponent)))


@pytest.mark.parametrize("exponent", [-8, 11])
@pytest.mark.parametrize("layout", ["fp16_576", "bf16_576", "deepseek_v32"])
def test_fp16_near_the_ends_of_its_range(lib, rng, layout, exponent):
    call = attention_call(rng, [(140, 1)], layout=layout, dtype=FLOAT_TYPES["fp16"], deviation=3)
    cache = call["keys"].cache
    multiply_rows(cache, np.arange(cache.slot_count), exponent)
    lib.check(call.but(q=times_power_of_two(call["q"], -exponent)))


@pytest.mark.parametrize("exponent", [-30, 30])
@pytest.mark.parametrize("layout", ["deepseek_v32", "fp16_576"])
def test_the_softmax_scale_may_undo_huge_and_tiny_queries(lib, rng, layout, exponent):
    call = attention_call(rng, [(140, 1)], layout=layout, deviation=3)
    q = times_power_of_two(call["q"], exponent)
    lib.check(call.but(q=q, scale=call["scale"] * 2.0**-exponent))


@few_and_many_heads
def test_heads_and_tokens_of_very_different_sizes(lib, rng, heads):
    call = attention_call(rng, [(140, 3)], heads=heads, deviation=3)
    q = times_power_of_two(call["q"], -rng.integers(0, 40, (3, heads, 1)))
    q[0, 1] = 0
    lib.check(call.but(q=q))


@few_and_many_heads
@pytest.mark.parametrize("order", ["growing", "shrinking", "shuffled"])
@pytest.mark.parametrize("layout", ["deepseek_v32", "deepseek_v4"])
def test_rows_of_very_different_sizes(lib, rng, layout, order, heads):
    call = attention_call(rng, [(319, 1)], heads=heads, layout=layout, deviation=3)
    cache = call["keys"].cache
    entries = {"growing": np.arange(320), "shrinking": np.arange(320)[::-1]}
    groups = np.split(entries.get(order, rng.permutation(320)), 5)
    for group, exponent in zip(groups, [-40, -20, -8, -3, 0], strict=True):
        multiply_rows(cache, cache.slots_of(0, group), exponent)
    lib.check(call)


@pytest.mark.parametrize("k", [None, 64], ids=["dense", "sparse"])
@pytest.mark.parametrize("layout", ["deepseek_v32", "deepseek_v4"])
def test_a_huge_row_does_not_drown_the_tokens_that_cannot_see_it(lib, rng, layout, k):
    call = attention_call(rng, [(40, 4)], heads=8, k=k, layout=layout)
    cache = call["keys"].cache
    multiply_rows(cache, cache.slots_of(0, [43]), 30)
    call["q"][3] = times_power_of_two(call["q"][3], -30)
    if k:
        call["keys"].indices[...] = np.arange(k)
    lib.check(call)


def test_extra_keys_of_another_size(lib, rng):
    call = attention_call(rng, [(300, 2)], layout="deepseek_v4", deviation=3)
    extra = extra_keys(rng, call, "deepseek_v4", k=64)
    multiply_rows(call["keys"].cache, np.arange(call["keys"].cache.slot_count), -24)
    lib.check(call.but(extra=extra))


@few_and_many_heads
@pytest.mark.parametrize("splits", [None, 1])
@pytest.mark.parametrize("shape", ["rising", "falling", "far below zero", "far above zero"])
def test_the_running_maximum(lib, rng, shape, splits, heads):
    """The last rope channel adds a chosen amount to each key's logits."""
    call = attention_call(rng, [(383, 1)], heads=heads)
    cache, ramp = call["keys"].cache, np.linspace(-5, 5, 384)
    added = {"rising": ramp, "falling": -ramp, "far below zero": -120, "far above zero": 120}[shape]
    rope = cache.planes()["plain"].view(BF16)
    pages, within = np.divmod(cache.slots_of(0, np.arange(384)), cache.page_size)
    rope[pages, within, -1] = added / call["scale"] / 8
    call["q"][..., -1] = 8
    lib.check(call.but(splits=splits, return_max_logits=True))


@pytest.mark.parametrize("scale", [0.0, -0.135234])
def test_the_softmax_scale_may_be_zero_or_negative(lib, rng, scale):
    lib.check(attention_call(rng, [(100, 3)]).but(scale=scale, return_max_logits=True))
