"""Calls at the limits of docs/limits.md. tests/cpp/errors_test.cc has those past them."""

import numpy as np
import pytest

import sparsemla

from .harness import Call, assert_same_bits
from .harness.caches import normal
from .harness.cases import (
    append_call,
    attention_call,
    indexer_call,
    make_batch,
    merge_attention_call,
    merge_top_k_call,
    pooled_call,
)
from .test_huge import MAX_WORKSPACE, untouched

COLUMNS, ROWS, PARTS = 2**24, 16_000_000, 1024
PAST_A_GRID_AXIS = 66_000


def test_top_k_and_sample_on_the_widest_row(lib):
    x, best = np.full((1, COLUMNS), -100, np.float16), np.int32([[COLUMNS - 1, 0, COLUMNS // 2 + 1]])
    x[0, best] = 100, 2, 1
    assert_same_bits(lib.run(Call("top_k", x=x, k=3)), [x[0, best], best])
    assert lib.run(Call("sample", logits=x, top_p=0.9, seed=0))[0] == COLUMNS - 1


def test_sparse_attention_at_the_end_of_the_longest_context(lib, rng):
    call = attention_call(rng, [(50, 1)], k=40, capacity=COLUMNS, pages=9)
    call["batch"].cache_lengths[:] = COLUMNS - 1
    call["keys"].indices[:] += COLUMNS - 51
    lib.check(call)


def test_select_at_the_end_of_the_longest_context(lib, rng):
    call = indexer_call(rng, [(COLUMNS - 1, 1)], heads=2, k=20, pages=9, capacity=COLUMNS, layout="index_32")
    first_pages = call.but(batch=make_batch([(127, 1)]))
    call["cache"].page_table[0, -2:] = call["cache"].page_table[0, :2]
    indices, lengths = lib.run(call.but(starts=np.int32([COLUMNS - 128])))
    assert_same_bits([indices - (COLUMNS - 128), lengths], lib.run(first_pages))


def test_the_most_parts(lib, rng):
    lib.check(attention_call(rng, [(300, 1)], heads=2).but(splits=PARTS))
    lib.check(merge_attention_call(rng, PARTS, heads=1))
    lib.check(merge_top_k_call(rng, PARTS, 3, 100))


def test_the_largest_pool(lib, rng):
    lib.check(pooled_call(rng, [(1000, 1100)], kpool=1024, ring=1024))


def test_ranking_workspaces_at_the_limits(lib):
    def size(op, *args, **options):
        return sparsemla.workspace_size(op, *args, **options, backend=lib.backend)

    x, integers = untouched(lib, (2, COLUMNS), np.float32), untouched(lib, (2, COLUMNS), np.int32)
    assert size(sparsemla.top_k, x, COLUMNS) <= MAX_WORKSPACE
    assert size(sparsemla.top_k, integers, 8_000_000) <= MAX_WORKSPACE
    assert size(sparsemla.top_k, integers, COLUMNS) <= MAX_WORKSPACE + 1024
    assert size(sparsemla.sample, x, seed=0) <= MAX_WORKSPACE
    assert size(sparsemla.merge_top_k, x[None], integers[None], COLUMNS) <= MAX_WORKSPACE


@pytest.mark.gpu
def test_top_k_and_sample_on_the_most_rows(lib, rng):
    x = normal(rng, (ROWS, 2))
    best = x.argmax(axis=1).astype(np.int32)
    assert_same_bits(lib.run(Call("top_k", x=x, k=1))[1][:, 0], best)
    assert_same_bits(lib.run(Call("sample", logits=x, temperature=0.0, seed=0))[0], best)


@pytest.mark.gpu
def test_more_requests_than_a_grid_axis_holds(lib, rng):
    requests, rows = [(5, 1)] * PAST_A_GRID_AXIS, [0, 65_535, 65_536, PAST_A_GRID_AXIS - 1]
    lib.check(attention_call(rng, requests, heads=1, pages=9), rows=rows)
    lib.check(indexer_call(rng, requests, heads=1, k=3, pages=9, page_size=8), rows=rows)
    lib.check(append_call(rng, requests, layout="index_32", page_size=8))
