"""Attention over a request's whole context."""

import numpy as np
import pytest

from .harness.caches import LATENT_LAYOUTS, MAIN_LAYOUTS, PAGE_SIZES, punch_holes
from .harness.cases import (
    DECODE,
    FLOAT_TYPES,
    HEAD_COUNTS,
    INT32_MAX,
    attention_call,
    poison_unseen,
)


@pytest.mark.parametrize("heads", HEAD_COUNTS)
def test_heads(lib, rng, heads):
    lib.check(attention_call(rng, [(200, 1), (62, 3)], heads=heads, layout="bf16_576"))


@pytest.mark.parametrize("heads", [8, 64])
@pytest.mark.parametrize("layout", LATENT_LAYOUTS)
def test_formats(lib, rng, layout, heads):
    dtype = FLOAT_TYPES["fp16" if layout.startswith("fp16") else "bf16"]
    lib.check(attention_call(rng, [(200, 1), (63, 2)], heads=heads, layout=layout, dtype=dtype))


@pytest.mark.parametrize("page_size", [*PAGE_SIZES, 256])
@pytest.mark.parametrize("layout", MAIN_LAYOUTS)
def test_page_sizes(lib, rng, layout, page_size):
    lib.check(attention_call(rng, DECODE, layout=layout, page_size=page_size))


@pytest.mark.parametrize("include_new", [False, True])
@pytest.mark.parametrize("heads", [8, 20, 64])
def test_decode_drafts_and_prefill_in_one_batch(lib, rng, heads, include_new):
    lib.check(attention_call(rng, heads=heads, layout="bf16_576", include_new=include_new))


@pytest.mark.parametrize("drafts", [2, 3, 7])
@pytest.mark.parametrize("heads", [1, 8, 12, 16, 20, 32])
def test_tokens_that_share_a_tile_keep_their_positions(lib, rng, heads, drafts):
    lib.check(attention_call(rng, [(126, drafts), (0, drafts)], heads=heads, layout="bf16_576"))


@pytest.mark.parametrize("layout", ["bf16_576", "deepseek_v32"])
def test_prefill_of_several_tiles(lib, rng, layout):
    lib.check(attention_call(rng, [(0, 70), (50, 83)], heads=4, layout=layout))


def test_every_length_around_a_tile(lib, rng):
    lengths = [*range(18), 31, 32, 33, 62, 63, 64, 65, 126, 127, 128, 129, 255, 256]
    lib.check(attention_call(rng, [(length, 1) for length in lengths], heads=8))


def test_a_bare_cache_means_dense_keys(lib, rng):
    call = attention_call(rng, DECODE)
    lib.check(call.but(keys=call["keys"].cache))


@pytest.mark.parametrize("heads", [8, 64])
def test_lengths_cut_each_row(lib, rng, heads):
    call = attention_call(rng, [(140, 8)], heads=heads)
    call["keys"].lengths = np.int32([0, 130, 1, 64, 148, 65, INT32_MAX, -1])
    lib.check(poison_unseen(call))


@pytest.mark.parametrize("page_size", PAGE_SIZES)
@pytest.mark.parametrize("layout", ["bf16_576", "deepseek_v32"])
def test_holes(lib, rng, layout, page_size):
    call = attention_call(rng, heads=8, layout=layout, page_size=page_size)
    punch_holes(rng, call["keys"].cache, share=0.5)
    lib.check(poison_unseen(call))


@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("layout", MAIN_LAYOUTS)
def test_stale_memory(lib, rng, layout, heads):
    lib.check(poison_unseen(attention_call(rng, [(130, 2), (0, 1)], heads=heads, layout=layout)))


def test_requests_may_share_pages(lib, rng):
    lib.check(attention_call(rng, DECODE, pages=3))
