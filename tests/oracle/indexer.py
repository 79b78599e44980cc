"""Index scores and the selection made from them."""

import numpy as np

from .norm_rope import prepared
from .numbers import E4M3, quantize, walsh_hadamard
from .pools import expand_pools


def quantize_index_queries(
    q, weights, batch=None, *, norm=None, rotation=None, weight_scale=1.0, scale_rule="pow2", hadamard=False
):
    q = prepared(q, batch, norm, rotation)
    codes, scales = quantize(walsh_hadamard(q) if hadamard else q, q.shape[-1], scale_rule)
    return codes.view(E4M3), weights.astype(np.float32) * scales[..., 0] * np.float32(weight_scale)


def candidates(count, cache, batch, *, kpool=1, causal=True, starts=None, ends=None, mask=None):
    """bool [count, capacity]."""
    result = np.zeros((count, cache.capacity), bool)
    for token in batch.tokens():
        start = 0 if starts is None else max(int(starts[token.row]), 0)
        end = min((token.visible if causal else token.total) // kpool, cache.capacity)
        columns = np.arange(start, end if ends is None else min(end, int(ends[token.row])))
        shown = True if mask is None else mask.bias(token, columns * kpool)[0] == 0
        result[token.row, columns] = shown & (cache.slots_of(token.request, columns) >= 0)
    return result


def index_scores(q, weights, cache, batch, *, kpool=1, **options):
    is_candidate = candidates(len(q), cache, batch, kpool=kpool, **options)
    scores = np.full(is_candidate.shape, -np.inf)
    request = None
    for token in batch.tokens():
        if token.request != request:
            request = token.request
            slots = cache.slots_of(request, np.arange(min(token.total // kpool, cache.capacity)))
            columns = np.flatnonzero(slots >= 0)
            distinct, key_of_column = np.unique(slots[columns], return_inverse=True)
            keys, key_scales = cache.read_index_keys(distinct)
        with np.errstate(invalid="ignore"):
            products = np.maximum(keys @ q[token.row].astype(np.float64).T, 0)
            key_scores = key_scales * (products @ weights[token.row].astype(np.float64))
        if token.total // kpool > cache.capacity and options.get("ends") is None:
            key_scores[:] = np.nan
        own = is_candidate[token.row, columns]
        scores[token.row, columns[own]] = key_scores[key_of_column[own]]
    return scores


def _best_candidates(scores, is_candidate, k):
    """(scores, columns) of the best k in each row, by column. NaN ranks as -inf does."""
    chosen, indices = np.full((len(scores), k), -np.inf, scores.dtype), np.full((len(scores), k), -1, np.int32)
    for row, columns in enumerate(map(np.flatnonzero, is_candidate)):
        ranks = np.where(np.isnan(scores[row, columns]), np.inf, -scores[row, columns])
        best = np.sort(columns[np.argsort(ranks, kind="stable")[:k]])
        chosen[row, : len(best)], indices[row, : len(best)] = scores[row, best], best
    return chosen, indices


def select_from_scores(
    scores, is_candidate, batch, k, *, kpool=1, expand=True, always_select_tail=False, slots_in=None
):
    """(indices, lengths, chosen scores)."""
    chosen, indices = _best_candidates(scores, is_candidate, k)
    if kpool > 1 and expand:
        indices = expand_pools(indices, batch, kpool, always_select_tail=always_select_tail, packed=True)
    lengths = (indices >= 0).sum(axis=1, dtype=np.int32)
    if slots_in is not None:
        for token in batch.tokens():
            indices[token.row] = slots_in.slots_of(token.request, indices[token.row])
    return indices, lengths, chosen


def select(q, weights, cache, batch, k, *, kpool=1, causal=True, starts=None, ends=None, mask=None, **options):
    rules = {"kpool": kpool, "causal": causal, "starts": starts, "ends": ends, "mask": mask}
    scores = index_scores(q, weights, cache, batch, **rules)
    return select_from_scores(scores, candidates(len(q), cache, batch, **rules), batch, k, kpool=kpool, **options)


def merge_top_k(scores, indices, k):
    """(indices, lengths, chosen scores)."""
    scores, indices = np.concatenate(scores, axis=1), np.concatenate(indices, axis=1)
    ascending = np.argsort(indices, axis=1, kind="stable")
    scores = np.take_along_axis(scores, ascending, axis=1)
    indices = np.take_along_axis(indices, ascending, axis=1)
    chosen, columns = _best_candidates(scores, indices >= 0, k)
    merged = np.where(columns >= 0, np.take_along_axis(indices, columns, axis=1), -1)
    return merged, (merged >= 0).sum(axis=1, dtype=np.int32), chosen
