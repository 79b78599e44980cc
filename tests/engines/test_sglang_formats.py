"""The bytes of DeepSeek-V4.1's formats against SGLang's.

Its writer of index keys runs in Triton's interpreter. Those of entries are CUDA, so the PyTorch code that SGLang tests
them with stands in. The rows stay above SGLang's least scale, 1e-4, where ours goes lower.
"""

# ruff: noqa: E402
import pytest

from .installed import require_engine

require_engine("sglang")

import torch
from sglang.kernels.ops.kvcache.dsv4_fp4_index_k_cache import store_fp4_index_k_cache
from sglang.test.kernels.deepseek_v4 import dsv41_kv_quant_reference as reference

import sparsemla

from .interpreter import take_integer_masks
from .written import PAGE_SIZE, PAGES, appended, blank_pages, shuffled_slots, varied_rows


@pytest.mark.parametrize(
    ("cache_format", "name", "value_bytes", "scale_bytes"),
    [("deepseek_v41", "v41", 512, 16), ("deepseek_v41_fp4", "v41_fp4", 256, 32)],
)
def test_entries_in_both_arrangements(rng, cache_format, name, value_bytes, scale_bytes):
    rows, slots = varied_rows(rng, 512, exponents=(-4, 14)), torch.arange(PAGES * PAGE_SIZE, dtype=torch.int32)
    theirs = getattr(reference, f"quantize_k_cache_{name}")(rows.view(PAGES, PAGE_SIZE, 512))
    interleaved = reference.interleave_pages(theirs, PAGE_SIZE, value_bytes, scale_bytes)
    assert torch.equal(appended(cache_format, value_bytes + scale_bytes, rows, slots).flatten(1), interleaved)

    pool, cut = torch.zeros_like(theirs), PAGE_SIZE * value_bytes
    scales = pool[:, cut : cut + PAGE_SIZE * scale_bytes].view(PAGES, PAGE_SIZE, scale_bytes)
    cache = sparsemla.PagedCache(pool[:, :cut].view(PAGES, PAGE_SIZE, value_bytes), cache_format, scales=scales)
    sparsemla.append(cache, rows, slots=slots)
    assert torch.equal(pool, theirs)
    decoded = getattr(reference, f"dequantize_k_cache_{name}")(theirs, PAGE_SIZE)
    assert torch.equal(sparsemla.gather(cache, slots), decoded.flatten(0, 1).float())


def test_index_keys(rng, monkeypatch):
    take_integer_masks(monkeypatch)
    rows, slots, theirs = varied_rows(rng, 128, exponents=(-10, 100)), shuffled_slots(rng), blank_pages(68)
    store_fp4_index_k_cache(rows, theirs.flatten(1), slots, page_size=PAGE_SIZE, rne=True)
    ours = appended("index_fp4", 68, rows, slots)
    pairs = ours.flatten(1)[:, : 64 * PAGE_SIZE]
    for shift in (0, 4):  # SGLang drops the sign of a value that rounds to zero.
        pairs[(pairs >> shift) & 15 == 8] ^= 8 << shift
    assert torch.equal(ours, theirs)
