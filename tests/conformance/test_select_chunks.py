"""`select` on batches whose scores exceed its workspace. A request alone fits, and must give the same bits.

Many idle requests make a call look like a decode step, whose rows `sm90` packs.
"""

import numpy as np
import pytest

from oracle.masks import Tree

from .harness import assert_same_bits
from .harness.caches import punch_holes, random_cache
from .harness.cases import INT32_MAX, indexer_call, random_parents, select_call_with_scores, totals, with_requests
from .harness.hard_rows import HARD_ROWS

pytestmark = pytest.mark.gpu

# 117 million scores, where the workspace holds 67 million.
REQUESTS = [(2**20 - 45, 45), (30, 2), (700_001, 3), (0, 50), (400_000, 56), (9000, 1), (0, 0), (900_000, 50)]
IDLE = [(0, 0)] * 60


def large_call(rng, requests=REQUESTS, **options):
    return indexer_call(rng, requests + IDLE, **{"heads": 16, "k": 256, "capacity": 2**20, "pages": 1500} | options)


def check_each_alone(lib, call, mask_for=None):
    results = lib.run(call.but(mask=mask_for(slice(None))) if mask_for else call)
    for request in np.flatnonzero(np.diff(call["batch"].row_offsets)):
        alone, rows = with_requests(call, [request])
        expected = lib.run(alone.but(mask=mask_for(rows)) if mask_for else alone)
        assert_same_bits([result[rows] for result in results], expected)


@pytest.mark.parametrize(("heads", "page_size", "k"), [(16, 64, 256), (32, 16, 2048), (64, 61, 5000), (128, 64, 20)])
def test_heads_and_pages(lib, rng, heads, page_size, k):
    call = large_call(rng, heads=heads, page_size=page_size, k=k, capacity=2**20 // page_size * page_size + page_size)
    punch_holes(rng, call["cache"], share=0.1)
    check_each_alone(lib, call.but(return_scores=k == 256))


@pytest.mark.parametrize("return_scores", [False, True])
def test_packed_rows_that_fit(lib, rng, return_scores):
    requests = [(2**20 - 2, 2), (3, 4), *[(int(cached), 3) for cached in rng.integers(0, 70_000, 6)], (9000, 50)]
    parents = np.concatenate([random_parents(rng, [request]) for request in requests])
    call = large_call(rng, requests).but(return_scores=return_scores)
    check_each_alone(lib, call, (lambda rows: Tree(parents[rows])) if return_scores else None)


def test_ranges_and_nan(lib, rng):
    call = large_call(rng)
    call["weights"][::7, 3] = np.nan
    starts, ends = np.sort(rng.integers(0, 2**20, (2, len(call["q"])), np.int32), axis=0)
    check_each_alone(lib, call.but(starts=starts, ends=ends))


@pytest.mark.parametrize("expand", [False, True])
def test_pools_and_slots(lib, rng, expand):
    requests = [(3 * cached, new) for cached, new in REQUESTS]
    call = large_call(rng, requests, kpool=3).but(expand=expand, always_select_tail=expand, return_scores=True)
    lengths = totals(requests + IDLE, 1 if expand else 3)
    check_each_alone(lib, call.but(slots_in=random_cache(rng, "index_128", lengths, pages=100)))


@pytest.mark.parametrize("name", HARD_ROWS)
def test_hard_rows(lib, rng, name):
    """Every other row ends too early to be searched by groups."""
    scores = HARD_ROWS[name](rng)[:8]
    scores = np.tile(scores, -(-140_000 // scores.shape[1]))
    call = select_call_with_scores(rng, scores, k=2048, heads=1, new=4)
    call = call.but(causal=False, ends=np.resize(np.int32([120_001, 30_001]), len(call["q"])), return_scores=False)
    copies, rows = with_requests(call, np.arange(128) % len(scores))
    assert_same_bits(lib.run(copies), [result[rows] for result in call.expected()[:2]])


def test_trees(lib, rng):
    parents = np.concatenate([random_parents(rng, [request]) for request in REQUESTS])
    check_each_alone(lib, large_call(rng).but(return_scores=True), lambda rows: Tree(parents[rows]))


@pytest.mark.parametrize("length", [5000, 600_000, INT32_MAX - 300])
def test_requests_whose_rows_overlap(lib, rng, length):
    """The harness fails a call that writes outside its outputs and workspace."""
    call = large_call(rng, [(2**20 - 30, 30)] * 8)
    call["batch"].row_offsets[:9] = 0, 200, 3, 240, -5, 100, 2**20, 7, 230
    call["batch"].cache_lengths[:8:2] = length
    indices, lengths = lib.run(call)
    assert ((lengths >= 0) & (lengths <= 256)).all()
    assert ((indices >= -1) & (indices < 2**20)).all()
