"""Attention over listed keys."""

import numpy as np
import pytest

import oracle

from .harness.caches import LATENT_LAYOUTS, MAIN_LAYOUTS, PAGE_SIZES, punch_holes
from .harness.cases import (
    DECODE,
    FLOAT_TYPES,
    HEAD_COUNTS,
    INT32_MAX,
    INT32_MIN,
    as_slots,
    attention_call,
    poison_unseen,
)


@pytest.mark.parametrize("heads", HEAD_COUNTS)
def test_heads(lib, rng, heads):
    lib.check(attention_call(rng, [(400, 1), (70, 2)], heads=heads, k=200))


@pytest.mark.parametrize("heads", [8, 64])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("layout", LATENT_LAYOUTS)
def test_formats(lib, rng, layout, dtype, heads):
    lib.check(attention_call(rng, DECODE, heads=heads, k=150, layout=layout, dtype=FLOAT_TYPES[dtype]))


@pytest.mark.parametrize("page_size", PAGE_SIZES)
@pytest.mark.parametrize("layout", MAIN_LAYOUTS)
def test_page_sizes(lib, rng, layout, page_size):
    lib.check(attention_call(rng, DECODE, k=150, layout=layout, page_size=page_size))


@pytest.mark.parametrize("k", [0, 1, 7, 63, 64, 65, 129, 2048, 2051])
@pytest.mark.parametrize("heads", [16, 64])
def test_any_number_of_columns(lib, rng, heads, k):
    lib.check(attention_call(rng, [(2500, 1), (30, 1)], heads=heads, k=k))


@pytest.mark.parametrize("include_new", [False, True])
@pytest.mark.parametrize("heads", [8, 20, 64])
def test_decode_drafts_and_prefill_in_one_batch(lib, rng, heads, include_new):
    lib.check(attention_call(rng, heads=heads, k=80, include_new=include_new))


@pytest.mark.parametrize("heads", [16, 64])
def test_lengths_cut_each_row(lib, rng, heads):
    call = attention_call(rng, [(300, 9)], heads=heads, k=130)
    call["keys"].lengths = np.int32([0, 1, 63, 64, 65, 130, 131, INT32_MAX, -1])
    lib.check(call)


@pytest.mark.parametrize("physical", [False, True])
@pytest.mark.parametrize("heads", [16, 64])
def test_invalid_entries_are_skipped_wherever_they_stand(lib, rng, heads, physical):
    call = attention_call(rng, [(300, 5)], heads=heads, k=200)
    keys = as_slots(call["keys"], call["batch"]) if physical else call["keys"]
    limit = keys.cache.slot_count if physical else 305
    invalid = rng.random(keys.indices.shape) < 0.3
    invalid[1, :128] = invalid[2, 64:192] = invalid[3] = invalid[4, :-1] = True
    keys.indices[invalid] = rng.choice([-1, -2, limit, 2**24, INT32_MAX, INT32_MIN], invalid.sum())
    lib.check(call.but(keys=keys))


def test_a_repeated_entry_counts_twice(lib, rng):
    call = attention_call(rng, [(9, 2)], k=100)
    call["keys"].indices[...] = rng.integers(0, 4, (2, 100))
    lib.check(call)


def test_the_default_mask_hides_listed_keys_from_the_future(lib, rng):
    call = attention_call(rng, [(60, 8)], k=80)
    call["keys"].indices[...] = rng.permutation(80)
    lib.check(call)


@pytest.mark.parametrize("page_size", [1, 61, 64])
@pytest.mark.parametrize("layout", ["deepseek_v32", "deepseek_v4"])
def test_slots_need_neither_batch_nor_page_table(lib, rng, layout, page_size):
    call = attention_call(rng, DECODE, k=100, layout=layout, page_size=page_size)
    keys = as_slots(call["keys"], call["batch"])
    keys.cache.page_table = None
    keys.lengths = np.int32([70, 100, 3])
    lib.check(call.but(keys=keys, batch=None))


def test_slots_are_not_bounded_by_the_request(lib, rng):
    call = attention_call(rng, [(500, 1), (0, 2)], k=64, spare_rows=1)
    cache = call["keys"].cache
    slots = rng.integers(0, cache.slot_count, (4, 64), dtype=np.int32)
    lib.check(call.but(keys=oracle.Keys(cache, slots, physical=True)))


@pytest.mark.parametrize("page_size", [1, 32, 61])
def test_holes(lib, rng, page_size):
    call = attention_call(rng, k=80, page_size=page_size)
    punch_holes(rng, call["keys"].cache)
    lib.check(call)


@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("layout", MAIN_LAYOUTS)
def test_stale_memory(lib, rng, layout, heads):
    call = attention_call(rng, DECODE, heads=heads, k=100, layout=layout)
    call["keys"].indices[:, 10:90:7] = -1
    call["keys"].lengths = np.int32([90, 40, 100])
    lib.check(poison_unseen(call))


# On an H100 or H200 a block's share of a row is then one tile, one and a half, and so on up to more than four.
@pytest.mark.parametrize("tokens", [2, 4, 6, 8, 10, 16, 20])
@pytest.mark.parametrize(("layout", "heads"), [("deepseek_v32", 16), ("deepseek_v4", 7)])
def test_parts_of_every_size(lib, rng, layout, heads, tokens):
    call = attention_call(rng, [(2500, 1), (1100, tokens - 1)], heads=heads, k=2040, layout=layout, deviation=3.0)
    lib.check(poison_unseen(call).but(return_max_logits=True))
