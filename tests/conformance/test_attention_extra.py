"""A second set of keys in the same softmax, as DeepSeek-V4 uses it."""

import numpy as np
import pytest

import oracle
from oracle.masks import Bias, Padding, SlidingWindow

from .harness.caches import normal, punch_holes, random_cache
from .harness.cases import (
    INT32_MAX,
    as_slots,
    attention_call,
    extra_keys,
    poison_unseen,
)

REQUESTS = ((600, 1), (1, 4), (130, 2))

both_kinds = pytest.mark.parametrize("k", [None, 100], ids=["dense", "sparse"])


def windowed_call(rng, k, *, layout="deepseek_v4", extra_layout=None, heads=16, **extra_options):
    call = attention_call(rng, REQUESTS, heads=heads, layout=layout, spare_rows=1)
    extra = extra_keys(rng, call, extra_layout or layout, k=k, **extra_options)
    return call.but(extra=extra, mask=SlidingWindow(128), sinks=normal(rng, heads))


@both_kinds
@pytest.mark.parametrize("heads", [8, 20, 64, 128])
def test_window_and_compressed_entries(lib, rng, heads, k):
    lib.check(windowed_call(rng, k, heads=heads).but(return_max_logits=True))


@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize(
    ("layout", "extra_layout"),
    [
        ("bf16_512", "deepseek_v4"),
        ("deepseek_v4", "bf16_512"),
        ("glm5_528", "fp8_512"),
        ("deepseek_v32", "fp16_576"),
        ("fp8_576", "deepseek_v32"),
    ],
)
def test_its_own_format(lib, rng, layout, extra_layout, heads):
    lib.check(windowed_call(rng, 100, layout=layout, extra_layout=extra_layout, heads=heads))


@both_kinds
@pytest.mark.parametrize("page_size", [1, 2, 61, 64])
def test_its_own_page_size(lib, rng, page_size, k):
    lib.check(windowed_call(rng, k, page_size=page_size))


@both_kinds
@pytest.mark.parametrize("splits", [1, 2, 5, 19])
def test_splits(lib, rng, splits, k):
    lib.check(windowed_call(rng, k).but(splits=splits))


@both_kinds
def test_holes_and_stale_memory(lib, rng, k):
    call = windowed_call(rng, k, page_gap=4)
    punch_holes(rng, call["extra"].cache)
    lib.check(poison_unseen(call))


@both_kinds
def test_indices_are_bounded_by_the_page_table_alone(lib, rng, k):
    call = attention_call(rng, [(2, 3)], layout="deepseek_v4", spare_rows=1)
    cache = random_cache(rng, "deepseek_v4", [96], 32, capacity=96)
    indices = k and rng.integers(-5, 110, (4, k), dtype=np.int32)
    lib.check(call.but(extra=oracle.Keys(cache, indices, np.int32([90, INT32_MAX, -1, 50]))))


@both_kinds
@pytest.mark.parametrize("hides", ["everything", "by bias"])
def test_no_mask_applies(lib, rng, hides, k):
    call = windowed_call(rng, k)
    masks = {"everything": Padding(np.int32([0, 0, 0])), "by bias": Bias(normal(rng, (8, 16, 9)))}
    lib.check(call.but(mask=masks[hides]))


@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("slots_for", ["keys", "extra", "both"])
def test_slots(lib, rng, slots_for, heads):
    call = attention_call(rng, REQUESTS, heads=heads, k=128, layout="deepseek_v4")
    call = call.but(extra=extra_keys(rng, call, "deepseek_v4", k=90))
    call["extra"].lengths = rng.integers(0, 91, 7, dtype=np.int32)
    names = ["keys", "extra"] if slots_for == "both" else [slots_for]
    call = call.but(**{name: as_slots(call[name], call["batch"]) for name in names})
    lib.check(call.but(batch=None) if slots_for == "both" else call)
