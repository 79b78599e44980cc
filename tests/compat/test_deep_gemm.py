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


def assert_equal_and_aligned(logits, want):
    torch.testing.assert_close(logits, want, rtol=0, atol=0)
    assert logits.stride(0) * logits.element_size() % 1024 == 0


def small_integers(rng, *shape):
    """Their scores are exact in any order of summation."""
    return torch.from_numpy(rng.integers(-2, 3, shape)).float()


def exact_scores(q, weights, keys, scales):
    return torch.einsum("thj,th->tj", (q @ keys.T).relu(), weights) * scales


# Each takes q, then kv, weights, starts and ends, then max_seqlen_k and the type of the logits.
RAGGED_FORMS = {
    "vllm": lambda q, rest, n, dtype: deep_gemm.fp8_fp4_mqa_logits((q, None), *rest, n, logits_dtype=dtype),
    "vllm_by_position": lambda q, rest, n, dtype: deep_gemm.fp8_fp4_mqa_logits((q, None), *rest, n, dtype, None),
    "sglang": lambda q, rest, n, dtype: deep_gemm.fp8_fp4_mqa_logits((q, None), *rest, False, n, logits_dtype=dtype),
    "sglang_by_name": lambda q, rest, n, dtype: deep_gemm.fp8_fp4_mqa_logits(
        (q, None), *rest, clean_logits=False, max_seqlen_k=n, logits_dtype=dtype
    ),
    "sglang_bf16_weights": lambda q, rest, n, dtype: deep_gemm.fp8_fp4_mqa_logits_legacy(
        q, rest[0], rest[1].bfloat16(), *rest[2:], False, n, dtype,
        deep_gemm.get_mqa_logits_metadata_legacy(*rest[2:], len(rest[0][0]), HEADS),
    ),
}  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("max_seqlen_k", [0, 1, 70])
@pytest.mark.parametrize("form", RAGGED_FORMS)
def test_the_engines_ragged_calls(kind, rng, monkeypatch, form, max_seqlen_k, dtype):
    monkeypatch.setattr(deep_gemm, "_TEMPORARY_BYTES", 6000)  # Two or three rows at a time.
    q, weights, keys = (small_integers(rng, *shape) for shape in ((5, HEADS, 128), (5, HEADS), (150, 128)))
    scales = small_integers(rng, 150).exp2()
    starts, ends = [0, 0, 80, 80, 149], [69, 70, 80, 150, 150]
    scores, want = exact_scores(q, weights, keys, scales), torch.full((5, max_seqlen_k or 150), -torch.inf)
    for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
        shift, end = (start, min(end, start + max_seqlen_k)) if max_seqlen_k else (0, end)
        want[row, start - shift : end - shift] = scores[row, start:end]

    q, keys = (x.to(kind.device, torch.float8_e4m3fn) for x in (q, keys))
    rest = ((keys, scales.to(kind.device)), weights.to(kind.device), *map(kind.put, np.int32([starts, ends])))
    assert_equal_and_aligned(RAGGED_FORMS[form](q, rest, max_seqlen_k, dtype), want.to(kind.device, dtype))


# Each takes q, then the arguments up to max_context_len, then the type of the logits and each row's request.
PAGED_FORMS = {
    "vllm": lambda q, rest, dtype, _: deep_gemm.fp8_fp4_paged_mqa_logits((q, None), *rest, logits_dtype=dtype),
    "vllm_by_position": lambda q, rest, dtype, ids: deep_gemm.fp8_fp4_paged_mqa_logits((q, None), *rest, dtype, ids),
    "sglang": lambda q, rest, dtype, _: deep_gemm.fp8_fp4_paged_mqa_logits((q, None), *rest, False, logits_dtype=dtype),
    "sglang_by_name": lambda q, rest, dtype, ids: deep_gemm.fp8_fp4_paged_mqa_logits(
        (q, None), *rest, clean_logits=False, logits_dtype=dtype, indices=ids
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", PAGED_FORMS)
def test_the_engines_paged_calls(kind, rng, form, dtype):
    q, weights, keys = (small_integers(rng, *shape) for shape in ((3, HEADS, 128), (3, HEADS), (4, 64, 128)))
    scales = small_integers(rng, 4, 64).exp2()
    table, lengths, ids = np.int32([[2, 0], [2, 0], [3, 1]]), np.int32([[99], [100], [7]]), np.int32([0, 0, 1])
    want = torch.full((3, 100), -torch.inf)
    for row, (pages, (length,)) in enumerate(zip(table, lengths, strict=True)):
        scores = exact_scores(q, weights, keys[pages].flatten(0, 1), scales[pages].flatten())
        want[row, :length] = scores[row, :length]

    cache = torch.cat([keys.to(torch.float8_e4m3fn).view(torch.uint8).flatten(1), scales.view(torch.uint8)], dim=1)
    table, lengths, ids = map(kind.put, (table, lengths, ids))
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, deep_gemm.get_num_sms(), indices=ids)
    rest = (cache.view(4, 64, 1, 132).to(kind.device), weights.to(kind.device), lengths, table, schedule, 100)
    logits = PAGED_FORMS[form](q[:, None].to(kind.device, torch.float8_e4m3fn), rest, dtype, ids)
    assert_equal_and_aligned(logits, want.to(kind.device, dtype))


def test_what_cannot_be_honoured_is_named():
    q, lengths = torch.zeros(1, 1, 4, 128, dtype=torch.float8_e4m3fn), torch.ones(1, 1, dtype=torch.int32)
    cache = torch.zeros(1, 64, 1, 132, dtype=torch.uint8)
    rest = (torch.ones(1, 4), lengths, lengths - 1, None, 64)
    with pytest.raises(ValueError, match="holds MXFP8 scales"):
        deep_gemm.fp8_fp4_paged_mqa_logits((q, lengths), cache, *rest)
    with pytest.raises(ValueError, match="holds MXFP8 scales"):
        deep_gemm.fp8_fp4_paged_mqa_logits((q, lengths), cache, *rest, False, logits_dtype=torch.float32)
    ragged = ((cache[0, :, 0, :128], lengths[0].expand(64)), rest[0], lengths[0], lengths[0])
    with pytest.raises(TypeError, match=r"kv\[1\] is torch.int32.*MX scales"):
        deep_gemm.fp8_fp4_mqa_logits((q[0], None), *ragged, 64)
    with pytest.raises(TypeError, match=r"kv is of type Tensor, but must be a pair"):
        deep_gemm.fp8_fp4_mqa_logits((q[0], None), ragged[0][0], *ragged[1:], 64)
    with pytest.raises(TypeError, match=r"logits_dtype is torch\.float16"):
        deep_gemm.fp8_fp4_paged_mqa_logits((q, None), cache, *rest, logits_dtype=torch.float16)
    with pytest.raises(ValueError, match=r"indices has shape \[1, 1\]"):
        deep_gemm.fp8_paged_mqa_logits(q, cache, *rest, indices=lengths)
    with pytest.raises(ValueError, match=r"kv_cache has shape \[1, 64, 1, 68\]"):
        deep_gemm.fp8_paged_mqa_logits(q, cache[..., :68], *rest)
