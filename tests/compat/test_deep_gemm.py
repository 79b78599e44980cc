"""The DeepGEMM stand-ins against the oracle."""

import numpy as np
import pytest

import oracle
from conformance.harness.caches import normal, random_cache
from conformance.harness.cases import make_batch
from conformance.harness.compare import SCORE_BOUND, assert_rows_close
from oracle import E4M3

torch = pytest.importorskip("torch")
deep_gemm = pytest.importorskip("sparsemla.compat.deep_gemm")

HEADS = 32


def queries(rng, rows, width=128):
    """Weights are positive, so that the bound holds for a row of few keys too."""
    return normal(rng, (rows, HEADS, width), E4M3, 16), rng.uniform(0.1, 1, (rows, HEADS)).astype(np.float32)


def assert_logits_close(kind, logits, want):
    assert (logits.shape, logits.dtype) == (want.shape, torch.float32)
    assert_rows_close("logits", kind.get(logits), want, SCORE_BOUND, ("rows", "columns"))


def padded(scores, columns):
    return np.pad(scores, ((0, 0), (0, columns)), constant_values=-np.inf)


@pytest.mark.parametrize(("count", "width"), [(40, 128), (192, 128), (333, 128), (333, 32)])
def test_ragged_logits(kind, rng, count, width):
    q, weights = queries(rng, 6, width)
    keys, scales = normal(rng, (count, width), E4M3, 16), rng.uniform(0.5, 2, count).astype(np.float32)
    starts, ends = np.int32([0, 0, 7, 30, count - 5, count]), np.int32([count, 1, 31, 30, count - 1, count + 9])
    cache = oracle.PagedCache(keys[None], "index_fp8", np.int32([[0]]), scales=scales[None])
    want = oracle.index_scores(q, weights, cache, make_batch([(count, 6)]), starts=starts, ends=ends)

    rest = ((kind.put(keys), kind.put(scales)), *map(kind.put, (weights, starts, ends)))
    logits = deep_gemm.fp8_mqa_logits(kind.put(q), *rest)
    assert_logits_close(kind, logits, want)
    rounded = deep_gemm.fp8_fp4_mqa_logits((kind.put(q), None), *rest, logits_dtype=torch.bfloat16)
    torch.testing.assert_close(rounded, logits.bfloat16(), rtol=0, atol=0)

    compressed = deep_gemm.fp8_mqa_logits(kind.put(q), *rest, clean_logits=False, max_seqlen_k=count)
    shifted = [row[start : start + count] for row, start in zip(padded(want, count), starts, strict=True)]
    assert_logits_close(kind, compressed, np.stack(shifted))


@pytest.mark.parametrize("max_context_len", [200, 1000])
@pytest.mark.parametrize(
    ("context_lens", "ends"),
    [
        ([[200], [0], [65]], [200, 0, 65]),
        ([[17, 200], [0, 1], [65, 64]], [17, 200, 0, 1, 65, 64]),
        ([200, 1, 65], [199, 200, 0, 1, 64, 65]),
    ],
)
def test_paged_logits(kind, rng, context_lens, ends, max_context_len):
    tokens, (q, weights) = len(ends) // 3, queries(rng, len(ends))
    cache = random_cache(rng, "index_128", [200, 1, 65], head_axis=True)
    want = oracle.index_scores(q, weights, cache, make_batch([(200, tokens)] * 3), ends=ends)

    q, lengths = kind.put(q).unflatten(0, (3, tokens)), kind.put(np.int32(context_lens))
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, deep_gemm.get_num_sms())
    assert schedule.shape == (deep_gemm.get_num_sms() + 1, 2)
    rest = (kind.put(cache.data), kind.put(weights), lengths, kind.put(cache.page_table), schedule, max_context_len)
    logits = deep_gemm.fp8_paged_mqa_logits(q, *rest)
    assert_logits_close(kind, logits, padded(want, max_context_len)[:, :max_context_len])
    assert torch.equal(deep_gemm.fp8_fp4_paged_mqa_logits((q, None), *rest), logits)


def test_what_cannot_be_honoured_is_named():
    q, lengths = torch.zeros(1, 1, 4, 128, dtype=torch.float8_e4m3fn), torch.ones(1, 1, dtype=torch.int32)
    cache = torch.zeros(1, 64, 1, 132, dtype=torch.uint8)
    rest = (torch.ones(1, 4), lengths, lengths - 1, None, 64)
    with pytest.raises(ValueError, match="only FP8 is supported"):
        deep_gemm.fp8_fp4_paged_mqa_logits((q, lengths), cache, *rest)
    with pytest.raises(TypeError, match="must be a pair"):
        deep_gemm.fp8_fp4_paged_mqa_logits(q, cache, *rest)
    with pytest.raises(TypeError, match=r"logits_dtype is torch\.float16"):
        deep_gemm.fp8_fp4_paged_mqa_logits((q, None), cache, *rest, logits_dtype=torch.float16)
    with pytest.raises(ValueError, match="indices is given"):
        deep_gemm.fp8_paged_mqa_logits(q, cache, *rest, indices=lengths[0])
    with pytest.raises(ValueError, match=r"kv_cache has shape \[1, 64, 1, 68\]"):
        deep_gemm.fp8_paged_mqa_logits(q, cache[..., :68], *rest)
