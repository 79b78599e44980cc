"""One step of a layer with several key heads, and the oracle's verdict on what an engine made of it."""

import numpy as np

import oracle
from conformance.harness.caches import normal
from conformance.harness.cases import make_batch, row_count, totals
from conformance.harness.compare import OUT_BOUND, assert_rows_close
from oracle import BF16, E4M3

from .step import check_row

MAX_LENGTH = 768
WIDTH = 128
HEADS = 4
KPOOL, POOLS = 4, 8
BLOCK, BLOCKS = 128, 3
SCALES = 0.75, 1.5

# Each request is (earlier tokens, new tokens).
DECODE = ((700, 1), (31, 1), (2, 1))
DRAFTS = ((638, 3), (33, 3))
PROMPTS = ((510, 4), (0, 5))


def _pages(rng, lengths, page, shape, dtype):
    """Random entries, and a table of shuffled pages. No request owns page 0, which fills the rest of the table."""
    is_used = np.arange(MAX_LENGTH // page) * page < lengths[:, None]
    table = np.zeros(is_used.shape, np.int32)
    table[is_used] = 1 + rng.permutation(is_used.sum())
    return normal(rng, (1 + is_used.sum(), *shape), dtype), table


class KeyHeadsStep:
    def __init__(self, rng, requests, *, page, kpool, index_heads, key_heads=2, padding=0, fp8=()):
        """`padding` is a number of rows that belong to no request. `fp8` may name "cache" and "index"."""
        self.requests, self.batch, self.key_heads = requests, make_batch(requests), key_heads
        self.rows, self.lengths, self.tokens = row_count(requests), np.int32(totals(requests)), [*self.batch.tokens()]
        dtype, index_dtype = (E4M3 if name in fp8 else BF16 for name in ("cache", "index"))
        self.data, table = _pages(rng, self.lengths, page, (page, key_heads, 2 * WIDTH), dtype)
        scales = {"scale": SCALES[0], "value_scale": SCALES[1]} if dtype == E4M3 else {}
        keys, values = np.split(self.data, 2, axis=-1)
        self.cache = oracle.PagedCache(keys, "fp8" if scales else "bf16", table, values=values, **scales)
        index_keys, table = _pages(rng, self.lengths, page, (page // kpool, WIDTH), index_dtype)
        self.index_cache = oracle.PagedCache(index_keys, "fp8" if "index" in fp8 else "bf16", table)
        self.index_q = normal(rng, (self.rows + padding, index_heads, WIDTH), index_dtype)
        self.q = normal(rng, (self.rows + padding, HEADS, WIDTH), BF16)

    def check_attention(self, out, keys, by_vllm=False, **options):
        """Padding rows must be 0, except from vLLM's kernels."""
        rows = slice(self.rows if by_vllm else None)
        want = oracle.attention(self.q, keys, self.batch, scale=WIDTH**-0.5, **options)[0]
        assert_rows_close("out", out[rows], want[rows], OUT_BOUND, ("rows", "heads", "channels"))


class Qwen4Step(KeyHeadsStep):
    def __init__(self, rng, requests, fp8=(), **options):
        super().__init__(rng, requests, page=64, kpool=KPOOL, index_heads=4, fp8=fp8, **options)
        self.gate = normal(rng, self.q.shape, BF16)
        if "cache" in fp8:
            self.q = self.q.astype(E4M3)

    def tokens_of(self, pools):
        return oracle.expand_pools(pools, self.batch, KPOOL, always_select_tail=True, packed=True)

    def check(self, pools, out, **options):
        scores = oracle.index_scores(self.index_q, None, self.index_cache, self.batch, kpool=KPOOL)
        for chosen, row in zip(pools, scores, strict=True):
            check_row(chosen, row, POOLS)
        self.check_attention(out, oracle.Keys(self.cache, self.tokens_of(pools)), gate=self.gate, **options)


class MiniMaxStep(KeyHeadsStep):
    def __init__(self, rng, requests, key_heads=2, **options):
        super().__init__(rng, requests, page=BLOCK, kpool=1, index_heads=key_heads, key_heads=key_heads, **options)
        # One head's products are all negative, so that a ReLU would make its blocks tie.
        self.index_cache.data[...] = np.abs(self.index_cache.data)
        self.index_q[:, 0] = -np.abs(self.index_q[:, 0])

    def check(self, blocks, out, first=0, last=1, **options):
        ranking = {"relu": False, "groups": self.key_heads, "block": BLOCK, "first": first, "last": last}
        want = oracle.select(self.index_q, None, self.index_cache, self.batch, BLOCKS, **ranking)[0]
        np.testing.assert_array_equal(np.sort(blocks), np.sort(want))
        self.check_attention(out, oracle.Keys(self.cache, want, block=BLOCK), **options)
