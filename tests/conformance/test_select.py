"""`select` equals `top_k` of the same back end's scores, expanded and turned into slots."""

import numpy as np
import pytest

from .harness import assert_same_bits
from .harness.caches import (
    INDEX_LAYOUTS,
    PAGE_SIZES,
    poison_all_but,
    punch_holes,
    random_cache,
)
from .harness.cases import (
    INT32_MAX,
    MIXED,
    indexer_call,
    select_call_with_scores,
    totals,
    with_gaps,
    with_requests,
)
from .harness.hard_rows import HARD_ROWS

LONG = ((5000, 1), (2046, 4), (0, 2), (3000, 3))


@pytest.mark.parametrize("heads", [1, 12, 16, 32, 64, 128])
def test_heads(lib, rng, heads):
    call = indexer_call(rng, [(3000, 1), (700, 3)], heads=heads, k=512)
    lib.check(call.but(return_scores=True))


@pytest.mark.parametrize("k", [0, 1, 31, 100, 2048, 2049, 4500, 6000])
def test_any_k(lib, rng, k):
    lib.check(indexer_call(rng, LONG, heads=16, k=k).but(return_scores=True))


@pytest.mark.parametrize("include_new", [False, True])
@pytest.mark.parametrize("causal", [True, False])
def test_decode_drafts_and_prefill_in_one_batch(lib, rng, causal, include_new):
    lib.check(indexer_call(rng, k=64, include_new=include_new).but(causal=causal))


@pytest.mark.parametrize("heads", [32, 64])
def test_prefill(lib, rng, heads):
    lib.check(indexer_call(rng, [(0, 140), (400, 70)], heads=heads, k=100))


@pytest.mark.parametrize("layout", INDEX_LAYOUTS)
def test_layouts(lib, rng, layout):
    lib.check(indexer_call(rng, k=40, layout=layout, page_gap=4))


@pytest.mark.parametrize("k", [40, 256])
@pytest.mark.parametrize("page_size", PAGE_SIZES)
def test_holes_are_never_selected(lib, rng, page_size, k):
    call = indexer_call(rng, k=k, page_size=page_size)
    punch_holes(rng, call["cache"])
    lib.check(call)


@pytest.mark.parametrize("kpool", [1, 4])
def test_ranges(lib, rng, kpool):
    starts = np.int32([0, 1, 64, 129, 300, -5, INT32_MAX, 200])
    ends = np.int32([1, INT32_MAX, 128, 531, 300, 77, INT32_MAX, -1])
    lib.check(indexer_call(rng, [(2500, 8)], k=64, kpool=kpool).but(starts=starts, ends=ends))


@pytest.mark.parametrize(
    "options",
    [{}, {"always_select_tail": True}, {"expand": False}, {"causal": False}],
    ids=["expanded", "tail", "unexpanded", "not_causal"],
)
@pytest.mark.parametrize("kpool", [2, 3, 4, 16])
def test_pools(lib, rng, kpool, options):
    lib.check(indexer_call(rng, k=10, kpool=kpool, page_size=16).but(return_scores=True, **options))


def test_512_pools_and_the_tail_make_2051_columns(lib, rng):
    call = indexer_call(rng, LONG, k=512, kpool=4).but(always_select_tail=True)
    indices, lengths = lib.check(call)
    assert indices.shape[1] == lengths.max() == 2051


def test_the_tail_is_empty_without_pools(lib, rng):
    lib.check(indexer_call(rng, k=16).but(always_select_tail=True))


@pytest.mark.parametrize("page_size", PAGE_SIZES)
@pytest.mark.parametrize(("kpool", "expand"), [(1, True), (4, True), (4, False)])
def test_slots(lib, rng, kpool, expand, page_size):
    call = indexer_call(rng, k=20, kpool=kpool).but(expand=expand, always_select_tail=expand)
    latents = random_cache(rng, "deepseek_v4", totals(MIXED, 1 if expand else kpool), page_size)
    lib.check(call.but(slots_in=latents))


def test_an_index_without_a_slot_becomes_minus_one_where_it_stands(lib, rng):
    latents = random_cache(rng, "deepseek_v32", [128] * len(MIXED), 8, capacity=128)
    punch_holes(rng, latents, ids=(-1, 10**6))
    lib.check(indexer_call(rng, k=50).but(slots_in=latents))


@pytest.mark.parametrize("kpool", [1, 4])
def test_padding_rows(lib, rng, kpool):
    requests = [(70, 2), (5, 2), (5, 3), (5, 1)]
    call = indexer_call(rng, requests, k=8, kpool=kpool, include_new=True, spare_rows=3)
    call["batch"].cache_lengths[1:] = -1, 1, 0
    _, lengths, _ = lib.check(call.but(always_select_tail=True, return_scores=True))
    assert lengths.nonzero()[0].tolist() == [0, 1, 6]


@pytest.mark.parametrize("k", [50, 2048])
def test_a_nan_query_still_gets_a_full_selection(lib, rng, k):
    call = indexer_call(rng, [(20_000, 2), (30, 1)], heads=16, k=k)
    call["q"].view(np.uint8)[[0, 2], 5, 7] = 0x7F
    indices, lengths, scores = lib.check(call.but(return_scores=True))
    assert lengths.tolist() == [k, k, 31] and (indices[0] == np.arange(k)).all() and np.isnan(scores[0]).all()


@pytest.mark.parametrize("columns", [900, 40_000, 300_000])
@pytest.mark.parametrize("ranked", [0, 100, 511, 512])
def test_nan_and_minus_infinity_rank_last_and_holes_never(lib, rng, ranked, columns):
    scores = rng.choice(np.float32([np.nan, -np.inf]), (2, columns))
    scores[:, rng.choice(columns, ranked, replace=False)] = rng.choice(np.float32([1, -3e38, np.inf]), ranked)
    call = select_call_with_scores(rng, scores, k=512, heads=16)
    call["cache"].page_table[1, ::3] = -1
    lib.check(call.but(starts=np.int32([0, 70]), slots_in=call["cache"]))


def test_pools_with_nan_scores_are_expanded(lib, rng):
    call = indexer_call(rng, [(3001, 2)], k=600, kpool=4)
    call["weights"][0, 0] = np.nan
    lib.check(call.but(always_select_tail=True))


def test_stale_memory(lib, rng):
    call = indexer_call(rng, [(130, 2)], k=100)
    poison_all_but(call["cache"], call["cache"].slots_of(0, np.arange(132)))
    lib.check(call)


def test_a_page_table_far_wider_than_the_context(lib, rng):
    lib.check(indexer_call(rng, [(900, 2), (5, 1)], k=256, capacity=2**20, pages=20))


@pytest.mark.gpu
@pytest.mark.parametrize("return_scores", [False, True])
@pytest.mark.parametrize(
    "requests",
    [
        [(0, 700)],
        [(100, 1)] * 200,
        [(3000, 1)] * 90 + [(2**20 - 2, 2)] + [(5, 1)] * 70 + [(40_000, 333), (0, 0), (400_000, 21), (0, 301)],
        [(300_000, 500)],
    ],
    ids=["prompt", "all short", "mixed", "long"],
)
def test_chunks_follow_the_lengths_in_a_wide_table(lib, rng, requests, return_scores):
    call = indexer_call(rng, requests, heads=16, k=256, capacity=2**20, pages=1500, spare_rows=3)
    call = call.but(return_scores=return_scores)
    results = lib.run(call)
    for request in sorted({0, len(requests) - 1, *range(89, min(len(requests), 92)), *range(len(requests))[-4::2]}):
        alone, rows = with_requests(call, [request])
        if len(rows):
            lib.compare(alone, [result[rows] for result in results], sorted({0, len(rows) // 2, len(rows) - 1}))
    seen = [token.visible for token in call["batch"].tokens()]
    assert results[1].tolist() == [*np.minimum(seen, 256), 0, 0, 0]


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("kpool", [1, 4])
def test_rows_on_both_sides_of_k(lib, rng, kpool, causal):
    requests = [(50 * kpool - 5, 12), (50 * kpool - 3, 3), (51 * kpool - 1, 1), (0, 2)]
    lib.check(indexer_call(rng, requests, k=50, kpool=kpool).but(causal=causal))


@pytest.mark.parametrize("page_size", [16, 32, 48])
@pytest.mark.parametrize("new", [1, 3, 5, 6, 11])
@pytest.mark.parametrize("heads", [32, 64])
def test_drafts_on_small_pages_with_holes(lib, rng, heads, new, page_size):
    call = indexer_call(rng, [(5000, new), (700, new)], heads=heads, k=300, page_size=page_size)
    punch_holes(rng, call["cache"])
    lib.check(call)


def test_strided_outputs(lib, rng):
    call = indexer_call(rng, k=33).but(return_scores=True)
    indices, lengths, scores = call.empty_outputs()
    lib.check(call, out=[with_gaps(indices), lengths, with_gaps(scores, 5)])


@pytest.mark.parametrize("name", HARD_ROWS)
def test_hard_rows(lib, rng, name):
    call = select_call_with_scores(rng, HARD_ROWS[name](rng)[:8], k=2048, heads=1)
    assert_same_bits(lib.run(call)[:2], call.expected()[:2])


@pytest.mark.gpu
@pytest.mark.parametrize("name", HARD_ROWS)
def test_hard_rows_in_prefill(lib, rng, name):
    call = select_call_with_scores(rng, HARD_ROWS[name](rng)[:4], k=2048, heads=32, new=150)
    lib.check(call, rows=list(range(0, len(call["q"]), 37)))


@pytest.mark.gpu
@pytest.mark.parametrize(("columns", "new"), [(30_000, 1), (70_000, 12), (540_000, 1)])
def test_long_rows_in_ranges(lib, rng, columns, new):
    """Where good scores lie close together, a block gets most of them and the best groups are a poor guide."""
    noise = rng.standard_normal((3, columns), np.float32)
    scores = np.stack([noise[0], np.sort(noise[1]), noise[2] + 9 * np.sin(np.arange(columns, dtype=np.float32) / 999)])
    call = select_call_with_scores(rng, scores, k=2048, heads=1, new=new)
    starts, margins = rng.integers(0, 1000, (2, 3 * new), np.int32)
    call = call.but(starts=starts, ends=columns - margins, return_scores=False)
    assert_same_bits(lib.run(call), call.expected()[:2])


@pytest.mark.parametrize("heads", [32, 64])
def test_a_request_alone_and_among_19_others(lib, rng, heads):
    others = [(int(length), 1) for length in rng.integers(0, 900, 18)]
    call = indexer_call(rng, [*others[:7], (2100, 2), *others[7:], (0, 70)], heads=heads, k=256)
    call = call.but(return_scores=True)
    alone, rows = with_requests(call, [7])
    assert_same_bits([result[rows] for result in lib.run(call)], lib.check(alone))
