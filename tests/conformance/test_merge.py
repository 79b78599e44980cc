"""`merge_attention`, `merge_top_k`, and a context sharded over ranks."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import oracle

from .harness import Call, assert_same_bits
from .harness.caches import key_scales, normal
from .harness.cases import (
    FLOAT_TYPES,
    attention_call,
    indexer_call,
    merge_attention_call,
    merge_top_k_call,
    with_gaps,
)


def shard(cache, rank, ranks):
    """The cache as a rank sees it: every other rank's pages are holes."""
    is_own = np.arange(cache.page_table.shape[1]) % ranks == rank
    return replace(cache, page_table=np.where(is_own, cache.page_table, np.int32(-1)))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("parts", "heads"), [(1, 16), (2, 128), (5, 12), (70, 1)])
def test_merge_attention(lib, rng, parts, heads, dtype):
    lib.check(merge_attention_call(rng, parts, heads=heads, dtype=FLOAT_TYPES[dtype]))


@pytest.mark.parametrize("marks", [[-np.inf], [np.inf], [-np.inf, np.inf]], ids=str)
@pytest.mark.parametrize("with_sinks", [False, True])
def test_empty_parts_are_ignored_whatever_they_hold(lib, rng, with_sinks, marks):
    call = merge_attention_call(rng, 3)
    is_empty = rng.random(call["lses"].shape) < 0.5
    is_empty[:, 0] = True
    call["lses"][is_empty], call["outs"][is_empty] = rng.choice(marks, is_empty.sum()), np.nan
    sinks = np.float32([np.inf, -np.inf, 200, -200, *normal(rng, 12, deviation=3)])
    lib.check(call.but(sinks=sinks if with_sinks else None))


def merge_constants(lib, outs, lses, dtype=np.float32):
    """The (out, lse) of one head whose parts each hold one value in all channels."""
    outs = np.repeat(np.array(outs, dtype).reshape(-1, 1, 1, 1), 512, axis=-1)
    out, lse = lib.run(Call("merge_attention", outs=outs, lses=np.float32(lses).reshape(-1, 1, 1)))
    (value,) = np.unique(out.astype(np.float64))
    return value, lse.item()


def test_an_lse_of_plus_infinity_marks_an_empty_part(lib):
    assert merge_constants(lib, [1, 0], [0, np.inf]) == (1, 0)
    assert merge_constants(lib, [7, 7], [np.inf, np.inf]) == (0, -np.inf)


@pytest.mark.parametrize(
    "lses", [[np.nan], [np.nan, 0], [0, np.nan], [np.inf, np.nan, -np.inf], [np.nan, 3e38]], ids=str
)
def test_an_lse_of_nan_shows(lib, lses):
    assert np.isnan(merge_constants(lib, [1] * len(lses), lses)).all()


@pytest.mark.parametrize("parts", [2, 3, 70])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_the_largest_outs_do_not_overflow(lib, rng, dtype, parts):
    largest = float(ml_dtypes.finfo(FLOAT_TYPES[dtype]).max)
    out, _ = merge_constants(lib, [largest] * parts, normal(rng, parts), FLOAT_TYPES[dtype])
    assert out == pytest.approx(largest, rel=1e-4)


def test_the_largest_lses(lib):
    huge = float(np.float32(3e38))
    assert merge_constants(lib, [5, 1, 9, 3], [-huge, huge, 0, huge]) == (2, huge)
    assert merge_constants(lib, [1, 3], [-huge, -huge]) == (2, -huge)


@pytest.mark.parametrize("shift", [-500, 500])
def test_lse_far_from_zero(lib, rng, shift):
    call = merge_attention_call(rng, 4)
    lib.check(call.but(lses=with_gaps(call["lses"] + shift), outs=with_gaps(call["outs"], 16, 8)))


@pytest.mark.parametrize("tied", [False, True], ids=["distinct", "tied"])
@pytest.mark.parametrize(
    ("parts", "count", "k"), [(1, 40, 40), (2, 2048, 2048), (8, 2048, 2048), (3, 7, 50), (4, 9, 0)]
)
def test_merge_top_k(lib, rng, parts, count, k, tied):
    call = merge_top_k_call(rng, parts, count, k)
    lib.check(call.but(scores=np.round(call["scores"])) if tied else call)


def test_merge_top_k_ignores_what_cannot_compete(lib, rng):
    call = merge_top_k_call(rng, 3, 60, 150)
    call["scores"][0, :, ::3], call["scores"][1, :, ::4] = np.nan, -np.inf
    call["indices"][:, 0] = -1
    lib.check(call.but(scores=with_gaps(call["scores"]), indices=with_gaps(call["indices"], 5)))


@pytest.mark.parametrize("chosen_on", ["any rank", "one rank"])
@pytest.mark.parametrize("ranks", [2, 3])
def test_shards_give_the_unsharded_result(lib, rng, ranks, chosen_on):
    requests = [(700, 2), (10, 1)]
    select = indexer_call(rng, requests, k=100, page_size=32).but(return_scores=True)
    if chosen_on == "one rank":
        select = select.but(weights=np.abs(select["weights"]))
        key_scales(select["cache"])[select["cache"].page_table[:, ::ranks]] *= 1000
    parts = [lib.run(select.but(cache=shard(select["cache"], r, ranks))) for r in range(ranks)]
    indices, _, scores = map(np.stack, zip(*parts, strict=True))
    selection = lib.run(Call("merge_top_k", scores=scores, indices=indices, k=100))
    assert_same_bits(selection, lib.check(select))

    whole = attention_call(rng, requests, page_size=32, dtype=FLOAT_TYPES["fp16"])
    cache, sinks = whole["keys"].cache, normal(rng, 16)
    keys = [oracle.Keys(shard(cache, rank, ranks), selection[0]) for rank in range(ranks)]
    outs, lses = map(np.stack, zip(*(lib.check(whole.but(keys=k)) for k in keys), strict=True))
    merged = lib.run(Call("merge_attention", outs=outs, lses=lses, sinks=sinks))
    lib.compare(whole.but(keys=oracle.Keys(cache, selection[0]), sinks=sinks), merged)


@pytest.mark.parametrize(("count", "k"), [(40, 100), (40, 300), (4000, 2048), (4000, 11_000)])
def test_merge_top_k_ranks_nan_and_minus_infinity_last(lib, rng, count, k):
    call = merge_top_k_call(rng, 3, count, k)
    is_unranked = rng.random(call["scores"].shape) < np.float32([0.1, 0.9, 1, 0.5])[:, None]
    call["scores"][is_unranked] = rng.choice(np.float32([np.nan, -np.inf, -3.4028235e38]), is_unranked.sum())
    lib.check(call)
