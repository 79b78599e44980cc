"""The bytes of DeepSeek-V4.1's formats against vLLM's own writers, which run in Triton's interpreter."""

# ruff: noqa: E402
import numpy as np
import pytest

from .installed import require_engine

require_engine("vllm")
pytest.importorskip("vllm", minversion="0.36")

import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle
from vllm.models.deepseek_v41.common.ops import cache_utils, fused_compress_quant_cache, indexer_k_store

from oracle.numbers import E2M1

from .interpreter import round_to_nearest
from .written import PAGE_SIZE, appended, blank_pages, shuffled_slots, varied_rows

# One position, whose rotation changes nothing.
NO_ROTATION = torch.tensor([[1.0] * 32 + [0.0] * 32])


@pytest.fixture(autouse=True)
def like_a_gpu(monkeypatch):
    def to_pairs(even, odd):
        """In place of the instruction that converts to e2m1, since the interpreter runs no assembly."""
        low, high = (np.clip(x.handle.data, -6, 6).astype(E2M1).view(np.uint8) for x in (even, odd))
        return tl.tensor(TensorHandle(low | high << 4, tl.uint8), tl.block_type(tl.uint8, list(low.shape)))

    round_to_nearest(monkeypatch)
    for module in (fused_compress_quant_cache, indexer_k_store):
        monkeypatch.setattr(module, "_fp32x2_to_fp4x2", to_pairs)


def test_the_window(rng):
    rows, slots, theirs = varied_rows(rng, 512, exponents=(-30, 30)), shuffled_slots(rng), blank_pages(528)
    cache_utils.quantize_and_insert_k_cache(rows, theirs.flatten(1), slots, PAGE_SIZE, bytes_per_token=528)
    assert torch.equal(appended("deepseek_v41", 528, rows, slots), theirs)


@pytest.mark.parametrize(("cache_format", "row_bytes"), [("deepseek_v41", 528), ("deepseek_v41_fp4", 288)])
def test_compressed_entries(rng, cache_format, row_bytes):
    rows, slots, theirs = varied_rows(rng, 512, exponents=(-20, 14)), shuffled_slots(rng), blank_pages(row_bytes)
    fused_compress_quant_cache.rope_quant_insert(rows, torch.zeros_like(slots), NO_ROTATION, theirs, slots, 1)
    assert torch.equal(appended(cache_format, row_bytes, rows, slots), theirs)


def test_index_keys(rng):
    """The writer always norms. That turns a row of ones into the norm's gain, so each key is passed as a gain."""
    rows, slots, theirs = varied_rows(rng, 128, exponents=(-100, 100)), shuffled_slots(rng), blank_pages(68)
    rows[5] = 0
    ones, position = torch.ones_like(rows[:1]), torch.zeros_like(slots[:1])
    for row, slot in zip(rows, slots[:, None], strict=True):
        indexer_k_store.indexer_k_norm_rope_store(ones, position, NO_ROTATION, row, 0.0, theirs, slot, 1, True)
    assert torch.equal(appended("index_fp4", 68, rows, slots), theirs)
