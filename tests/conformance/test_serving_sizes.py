"""Calls as large as a server's: more blocks than a GPU has SMs, and many tiles for each block."""

import numpy as np
import pytest

from oracle.masks import SlidingWindow

from .harness import Call, assert_same_bits
from .harness.caches import normal
from .harness.cases import (
    FLOAT_TYPES,
    attention_call,
    extra_keys,
    indexer_call,
    sampled_rows,
    with_requests,
)
from .harness.compare import assert_attention_close

pytestmark = pytest.mark.gpu


def check_copies(lib, call, copies):
    """Runs `copies` of every request in one batch, so that the oracle's few rows check them all."""
    requests = list(range(len(call["batch"].cache_lengths)))
    large, rows = with_requests(call, requests * copies)
    assert_attention_close(lib.run(large), [result[rows] for result in call.expected()])


@pytest.mark.parametrize(
    ("heads", "requests", "copies"),
    [
        (16, [(131_071, 1)], 1),
        (16, [(32_766, 2), (9000, 2)], 2),
        (8, [(131_070, 2), (700, 2), (5000, 2)], 11),
        (16, [(32_766, 2), (3000, 1), (100, 2)], 60),
        (32, [(32_767, 1), (2500, 1)], 40),
        (64, [(32_767, 1), (1500, 1), (4000, 1)], 22),
        (128, [(32_766, 2), (900, 1)], 25),
    ],
    ids=lambda value: str(value) if isinstance(value, int) else f"{len(value)}requests",
)
def test_sparse_decode(lib, rng, heads, requests, copies):
    check_copies(lib, attention_call(rng, requests, heads=heads, k=2048, pages=64), copies)


@pytest.mark.parametrize(("heads", "copies"), [(16, 1), (16, 70), (128, 20)])
@pytest.mark.parametrize("layout", ["bf16_576", "fp8_576"])
def test_dense_decode(lib, rng, layout, heads, copies):
    requests = [(32_767, 1)] if copies == 1 else [(6000, 1), (300, 2)]
    check_copies(lib, attention_call(rng, requests, heads=heads, layout=layout, pages=64), copies)


@pytest.mark.parametrize(("heads", "k", "copies"), [(64, 512, 1), (64, 512, 36), (128, 1024, 18)])
def test_window_and_extra_decode(lib, rng, heads, k, copies):
    call = attention_call(rng, [(32_766, 2), (900, 2)], heads=heads, layout="deepseek_v4", pages=16)
    extra = extra_keys(rng, call, "deepseek_v4", k=k, page_size=64, pages=32)
    call = call.but(extra=extra, mask=SlidingWindow(128), sinks=normal(rng, heads))
    check_copies(lib, call, copies)


@pytest.mark.parametrize(
    ("heads", "new", "k", "layout"),
    [
        (16, 700, 2048, "deepseek_v32"),
        (8, 700, 2051, "bf16_512"),
        (128, 150, 2048, "bf16_576"),
        (16, 700, None, "bf16_576"),
    ],
)
def test_attention_prefill(lib, rng, heads, new, k, layout):
    call = attention_call(rng, [(2500, new)], heads=heads, k=k, layout=layout)
    out, lse = lib.check(call, rows=sampled_rows(rng, new, 12))
    assert np.isfinite(lse).all()
    assert np.isfinite(out.astype(np.float32)).all()


@pytest.mark.parametrize(
    ("heads", "requests", "copies"),
    [
        (64, [(131_071, 1)], 1),
        (32, [(2**20 - 1, 1)], 1),
        (64, [(32_766, 2), (9000, 2)], 2),
        (32, [(131_070, 2), (700, 2), (40_000, 2)], 11),
        (64, [(32_766, 2), (3000, 1), (20_000, 2)], 60),
    ],
    ids=lambda value: str(value) if isinstance(value, int) else f"{len(value)}requests",
)
def test_select_decode(lib, rng, heads, requests, copies):
    call = indexer_call(rng, requests, heads=heads, k=2048, pages=1500).but(return_scores=True)
    large, rows = with_requests(call, list(range(len(requests))) * copies)
    assert_same_bits(lib.run(large), [result[rows] for result in lib.check(call)])


@pytest.mark.parametrize(
    ("heads", "requests", "kpool"),
    [
        (64, [(12_288, 4096)], 1),
        (32, [(130_000, 1072)], 1),
        (64, [(0, 2500), (30_000, 1), (9000, 333)], 1),
        (32, [(100_000, 2048)], 4),
    ],
    ids=["16K", "128K", "mixed", "pooled"],
)
def test_select_prefill(lib, rng, heads, requests, kpool):
    call = indexer_call(rng, requests, heads=heads, k=2048 // kpool, kpool=kpool)
    call = call.but(always_select_tail=kpool > 1)
    indices, lengths = lib.check(call, rows=sampled_rows(rng, len(call["q"])))
    visible = np.array([token.visible for token in call["batch"].tokens()])
    assert_same_bits(lengths, np.int32(np.minimum(visible, 2048 + visible % kpool)))
    is_valid = np.arange(indices.shape[1]) < lengths[:, None]
    assert (np.diff(indices, axis=1) > 0)[is_valid[:, 1:]].all()
    assert np.where(is_valid, (indices >= 0) & (indices < visible[:, None]), indices == -1).all()


@pytest.mark.parametrize("heads", [32, 64])
def test_index_scores_prefill(lib, rng, heads):
    call = indexer_call(rng, [(15_000, 600)], heads=heads)
    (scores,) = lib.check(call, rows=sampled_rows(rng, 600, 12))
    is_candidate = np.arange(scores.shape[1]) <= 15_000 + np.arange(600)[:, None]
    assert np.where(is_candidate, np.isfinite(scores), np.isneginf(scores)).all()


@pytest.mark.parametrize("rows", [32, 256])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_top_k_of_logits(lib, rng, dtype, rows):
    call = Call("top_k", x=normal(rng, (3, 129_280), FLOAT_TYPES[dtype], 3), k=50)
    picks = np.arange(rows) % 3
    large = lib.run(call.but(x=call["x"][picks]))
    assert_same_bits(large, [result[picks] for result in lib.check(call)])


@pytest.mark.parametrize("rows", [32, 192])
@pytest.mark.parametrize("filters", [{"top_k": 50, "top_p": 0.9}, {"top_p": 0.95}], ids=["k", "p"])
def test_sampling_twice_gives_the_same_tokens(lib, rng, filters, rows):
    logits = normal(rng, (5, 131_072), deviation=3)[np.arange(rows) % 5]
    call = Call("sample", logits=logits, seed=9, temperature=0.8, **filters)
    assert_same_bits(lib.run(call), lib.check(call, rows=sampled_rows(rng, rows, 10)))
