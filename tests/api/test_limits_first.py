"""A call past a limit fails before it allocates or copies anything."""

import re

import numpy as np
import pytest

import sparsemla
from oracle import E4M3
from sparsemla import Batch, Keys, PagedCache

MANY = 2**24 + 1


def zeros(*shape, dtype=np.float32):
    """It takes no memory until it is copied, which any call would have to do."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def ints(*shape):
    return zeros(*shape, dtype=np.int64)


BATCH = Batch(ints(2), ints(1))
LATENTS = PagedCache(np.zeros((1, 64, 512), np.float16), "fp16", ints(1, 1))
INDEX = PagedCache(np.zeros((1, 64, 132), np.uint8), "index_fp8", ints(1, 1))
TOO_LONG = PagedCache(INDEX.data, "index_fp8", ints(1, 2**30))
QUERY = zeros(4, 8, 128, dtype=E4M3), zeros(4, 8)
HALVES = zeros(4, 8, 512, dtype=np.float16)

CALLS = {
    "select: the number of expanded columns": lambda: sparsemla.select(*QUERY, INDEX, BATCH, 2**24, kpool=1024),
    "index_scores: cache.page_table spans": lambda: sparsemla.index_scores(*QUERY, TOO_LONG, BATCH),
    "expand_pools: the number of expanded columns": lambda: sparsemla.expand_pools(ints(4, 2**24), BATCH, 1024),
    "merge_top_k: scores has 1025 parts": lambda: sparsemla.merge_top_k(zeros(1025, 4, 8), ints(1025, 4, 8), 8),
    "quantize_index_queries: q has 129 heads": lambda: sparsemla.quantize_index_queries(
        zeros(4, 129, 128), zeros(4, 129)
    ),
    "append: rows has 16777217 rows": lambda: sparsemla.append(LATENTS, zeros(MANY, 512), BATCH),
    "append_pooled: ape has kpool 1025": lambda: sparsemla.append_pooled(
        INDEX,
        zeros(4, 128),
        zeros(4, 128),
        zeros(1025, 128),
        np.zeros((1, 2, 4, 256), np.float32)[..., ::2],
        BATCH,
        max_drafts=0,
    ),
    "gather: slots has 16777217 rows": lambda: sparsemla.gather(LATENTS, ints(MANY)),
    "validate: cache.page_table spans": lambda: sparsemla.validate(BATCH, TOO_LONG),
    "attention: keys.indices has 16777217": lambda: sparsemla.attention(
        HALVES, Keys(LATENTS, ints(4, MANY)), BATCH, scale=1
    ),
    "attention: splits is 1025": lambda: sparsemla.attention(HALVES, LATENTS, BATCH, scale=1, splits=1025),
    "merge_attention: outs has 1025 parts": lambda: sparsemla.merge_attention(
        zeros(1025, 4, 8, 512), zeros(1025, 4, 8)
    ),
    "top_k: x has 16777217 rows": lambda: sparsemla.top_k(zeros(MANY, 4), 2**24),
    "sample: logits has vocabulary 16777217": lambda: sparsemla.sample(zeros(4, MANY), top_p=zeros(4, dtype=float)),
}


@pytest.fixture
def nothing_to_allocate_with(monkeypatch):
    for function in ("empty", "copy", "saturate_to_int32", "random_seed"):
        monkeypatch.delattr(f"sparsemla._frameworks.numpy_arrays.{function}")


@pytest.mark.parametrize("message", CALLS)
def test_the_limit_is_named(nothing_to_allocate_with, message):
    with pytest.raises(ValueError, match=re.escape(message) + ".* the limit is"):
        CALLS[message]()


def test_measuring_a_workspace_copies_nothing(nothing_to_allocate_with):
    size = sparsemla.workspace_size(sparsemla.top_k, zeros(4, 999), 8, row_k=ints(4))
    assert size == sparsemla.workspace_size(sparsemla.top_k, np.zeros((4, 999), np.float32), 8)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_with_pytorch(torch, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    with pytest.raises(ValueError, match="x has 16777217 rows, but the limit is"):
        sparsemla.top_k(torch.zeros((), device=device).expand(MANY, 2**20), 2**24)
