"""One layer's inputs for one step of an engine, and the oracle's verdict on what the engine made of them."""

import itertools
from dataclasses import replace

import numpy as np

import oracle
from conformance.harness.caches import LAYOUTS, normal, random_cache
from conformance.harness.cases import SOFTMAX_SCALE, make_batch, row_count, totals
from conformance.harness.compare import OUT_BOUND, SCORE_BOUND, assert_rows_close
from oracle import BF16, E4M3

K = 128
PAGE = 64
MAX_LENGTH = 512
INDEX_HEADS = 32
KPOOL = 4
POOL_PAGE = 32
STAGE_SETS = [",".join(c) for n in range(4) for c in itertools.combinations(("scores", "top_k", "attention"), n)]

# Each request is (earlier tokens, new tokens).
DECODE = ((300, 1), (63, 1), (191, 1))
DRAFTS = ((300, 3), (126, 3))
PREFILL = ((250, 9), (0, 5), (124, 8))


class Step:
    def __init__(self, rng, requests, layout="deepseek_v32", heads=8, padding=0):
        """`padding` is a number of rows that belong to no request."""
        self.requests, self.batch = requests, make_batch(requests)
        self.rows, self.lengths = row_count(requests), np.int32(totals(requests))
        self.index_cache = random_cache(rng, "index_128", self.lengths, capacity=MAX_LENGTH)
        self.page_table = self.index_cache.page_table
        self.cache = replace(random_cache(rng, layout, self.lengths, capacity=MAX_LENGTH), page_table=self.page_table)
        self.index_q = normal(rng, (self.rows + padding, INDEX_HEADS, 128), E4M3, 16)
        self.weights = normal(rng, (self.rows + padding, INDEX_HEADS))
        self.q = normal(rng, (self.rows + padding, heads, LAYOUTS[layout].width), BF16, 0.5)
        self.tokens = list(self.batch.tokens())

    def slots(self):
        """Where the new tokens are in the caches."""
        return np.concatenate([self.cache.slots_of(token.request, [token.position]) for token in self.tokens])

    def positions_of(self, slots):
        """Turns each row's slots into positions in its request."""
        positions = slots.copy()
        for token in self.tokens:
            own = self.cache.slots_of(token.request, np.arange(token.total))
            position_of = dict(zip(own, itertools.count())) | {-1: -1}
            positions[token.row] = [position_of[slot] for slot in slots[token.row]]
        return positions

    def check_selection(self, positions, rows=None):
        """`positions` holds the choices of `rows`, by default of all. Only scores within the bound may swap."""
        scores = oracle.index_scores(self.index_q, self.weights, self.index_cache, self.batch)
        for chosen, row in zip(positions, scores if rows is None else scores[rows], strict=True):
            check_row(chosen, row, K)

    def attention(self, positions, **options):
        keys = oracle.Keys(self.cache, positions)
        return oracle.attention(self.q, keys, self.batch, scale=SOFTMAX_SCALE, **options)[0]

    def check(self, positions, out, **options):
        self.check_selection(positions)
        assert_attention_matches(out, self.attention(positions, **options))


class PooledStep(Step):
    """As in GLM-5.3-Flash: the indexer chooses pools, and a row always gets the tokens of its unfinished pool."""

    def __init__(self, rng, requests, padding=0):
        super().__init__(rng, requests, "glm5_656", padding=padding)
        # The unfinished pool has a page too.
        self.index_cache = random_cache(
            rng, "index_128", -(-self.lengths // KPOOL), POOL_PAGE, capacity=MAX_LENGTH // KPOOL
        )

    def check_selection(self, positions, rows=None):
        scores = oracle.index_scores(self.index_q, self.weights, self.index_cache, self.batch, kpool=KPOOL)
        visible = {token.row: token.visible for token in self.tokens}
        for chosen, row in zip(positions, range(len(scores)) if rows is None else rows, strict=True):
            seen = visible.get(row, 0)
            pools = chosen[: min(K, seen - seen % KPOOL) : KPOOL] // KPOOL
            check_row(pools, scores[row], K // KPOOL)
            tokens = [*(pools[:, None] * KPOOL + np.arange(KPOOL)).ravel(), *range(seen - seen % KPOOL, seen)]
            assert chosen.tolist() == tokens + [-1] * (len(chosen) - len(tokens))


def check_row(chosen, scores, k):
    candidates = scores[np.isfinite(scores)]
    count = min(k, len(candidates))
    assert (chosen[count:] == -1).all()
    assert len(set(chosen[:count]) & set(range(len(candidates)))) == count
    if len(candidates) > k:
        slack = SCORE_BOUND * np.sqrt(np.square(candidates).mean())
        assert candidates[chosen].min() >= np.delete(candidates, chosen).max() - slack


def assert_attention_matches(out, want):
    assert_rows_close("out", out, want, OUT_BOUND, ("rows", "heads", "channels"))
