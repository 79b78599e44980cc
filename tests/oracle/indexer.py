"""Index scores and the selection made from them."""

import numpy as np

from .numbers import E4M3, quantize, walsh_hadamard
from .pools import expand_pools
from .topk import top_k


def quantize_index_queries(q, weights, *, scale_rule="pow2", hadamard=False):
    codes, scales = quantize(walsh_hadamard(q) if hadamard else q, q.shape[-1], scale_rule)
    return codes.view(E4M3), weights.astype(np.float32) * scales[..., 0]


def index_scores(q, weights, cache, batch, *, kpool=1, causal=True, starts=None, ends=None):
    scores = np.full((len(q), cache.capacity), -np.inf)
    request = None
    for token in batch.tokens():
        if token.request != request:
            request = token.request
            slots = cache.slots_of(request, np.arange(min(token.total // kpool, cache.capacity)))
            columns = np.flatnonzero(slots >= 0)
            distinct, key_of_column = np.unique(slots[columns], return_inverse=True)
            keys, key_scales = cache.read_index_keys(distinct)
        start = 0 if starts is None else int(starts[token.row])
        end = (token.visible if causal else token.total) // kpool
        end = end if ends is None else min(end, int(ends[token.row]))
        span = slice(*np.searchsorted(columns, [start, end]))
        products = np.maximum(keys @ q[token.row].astype(np.float64).T, 0)
        key_scores = key_scales * (products @ weights[token.row].astype(np.float64))
        scores[token.row, columns[span]] = key_scores[key_of_column[span]]
    return scores


def select_from_scores(scores, batch, k, *, kpool=1, expand=True, always_select_tail=False, slots_in=None):
    """(indices, lengths, chosen scores)."""
    chosen, indices = top_k(scores, k, order="index")
    if kpool > 1 and expand:
        indices = expand_pools(indices, batch, kpool, always_select_tail=always_select_tail, packed=True)
    lengths = (indices >= 0).sum(axis=1, dtype=np.int32)
    if slots_in is not None:
        for token in batch.tokens():
            indices[token.row] = slots_in.slots_of(token.request, indices[token.row])
    return indices, lengths, chosen


def select(q, weights, cache, batch, k, *, kpool=1, causal=True, starts=None, ends=None, **options):
    scores = index_scores(q, weights, cache, batch, kpool=kpool, causal=causal, starts=starts, ends=ends)
    return select_from_scores(scores, batch, k, kpool=kpool, **options)


def merge_top_k(scores, indices, k):
    """(indices, lengths, chosen scores)."""
    scores, indices = np.concatenate(scores, axis=1), np.concatenate(indices, axis=1)
    ascending = np.argsort(indices, axis=1, kind="stable")
    scores = np.take_along_axis(np.where(indices >= 0, scores, -np.inf), ascending, axis=1)
    indices = np.take_along_axis(indices, ascending, axis=1)
    chosen, columns = top_k(scores, k, order="index")
    merged = np.where(columns >= 0, np.take_along_axis(indices, columns, axis=1), -1)
    return merged, (merged >= 0).sum(axis=1, dtype=np.int32), chosen
