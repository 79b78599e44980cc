"""Many lines over 16-bit keys, in items of many tiles. The GPU kernels share such tiles among blocks."""

import numpy as np
import pytest

from oracle.masks import Padding, SlidingWindow

from .harness import assert_same_bits
from .harness.caches import punch_holes
from .harness.cases import FLOAT_TYPES, attention_call, extra_keys, poison_unseen

pytestmark = pytest.mark.gpu

LENGTHS = (5000, 0, 63, 2900, 640, 4100)


def long_call(rng, tokens=2, heads=128, layout="bf16_576", **options):
    return attention_call(rng, [(length, tokens) for length in LENGTHS], heads=heads, layout=layout, **options)


@pytest.mark.parametrize(("heads", "tokens"), [(128, 1), (128, 2), (128, 3), (96, 2), (64, 4), (40, 2), (16, 8)])
def test_tokens_that_share_a_team(lib, rng, heads, tokens):
    lib.check(long_call(rng, tokens, heads, deviation=3).but(return_max_logits=True))


def test_a_team_may_get_fewer_tokens_than_usual(lib, rng):
    requests = list(zip(LENGTHS, [1, 3, 0, 5, 2, 1], strict=True))
    lib.check(attention_call(rng, requests, heads=128, layout="bf16_576"))


@pytest.mark.parametrize("splits", [None, 1])
@pytest.mark.parametrize("page_size", [1, 16, 24, 61, 256])
def test_runs_of_keys_may_be_cut_by_pages_and_holes(lib, rng, page_size, splits):
    call = long_call(rng, page_size=page_size)
    punch_holes(rng, call["keys"].cache)
    lib.check(poison_unseen(call.but(splits=splits)))


@pytest.mark.parametrize("k", [None, 700], ids=["dense", "sparse"])
@pytest.mark.parametrize("strides", [{"offset": 4}, {"row_gap": 4}, {"row_gap": 16}, {"page_gap": 48}], ids=str)
@pytest.mark.parametrize("layout", ["bf16_576", "fp16_512"])
def test_strides(lib, rng, layout, strides, k):
    lib.check(long_call(rng, k=k, layout=layout, dtype=FLOAT_TYPES[layout[:4]], **strides).but(splits=1))


@pytest.mark.parametrize("splits", [None, 1])
def test_hidden_tiles_between_seen_ones(lib, rng, splits):
    mask = SlidingWindow(700) | Padding(np.int32([200, 0, 5, 64, 1, 130]))
    lib.check(poison_unseen(long_call(rng).but(mask=mask, splits=splits)))


def test_dense_extra_keys_come_from_their_own_cache(lib, rng):
    call = long_call(rng)
    lib.check(call.but(extra=extra_keys(rng, call, "bf16_576")))


def test_the_largest_logit_keeps_rising(lib, rng):
    call = attention_call(rng, [(1022, 2)], heads=128, layout="bf16_576")
    cache = call["keys"].cache
    pages, within = np.divmod(cache.slots_of(0, np.arange(1024)), cache.page_size)
    cache.data[pages, within, -1] = np.linspace(-60, 60, 1024) / call["scale"] / 8
    call["q"][:, ::3, -1] = 8
    results = lib.check(call.but(splits=1, return_max_logits=True))
    assert_same_bits(lib.run(call.but(splits=1)), results[:2])
