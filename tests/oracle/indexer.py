"""Index scores and the selection made from them."""

import numpy as np

from .norm_rope import prepared
from .numbers import E4M3, quantize, walsh_hadamard
from .pools import expand_pools

CANDIDATE_RULES = ("kpool", "causal", "starts", "ends", "mask", "groups", "within")


def quantize_index_queries(
    q, weights, batch=None, *, norm=None, rotation=None, weight_scale=1.0, scale_rule="pow2", hadamard=False
):
    q = prepared(q, batch, norm, rotation)
    codes, scales = quantize(walsh_hadamard(q) if hadamard else q, q.shape[-1], scale_rule)
    return codes.view(E4M3), weights.astype(np.float32) * scales[..., 0] * np.float32(weight_scale)


def candidates(
    count, cache, batch, *, kpool=1, causal=True, starts=None, ends=None, mask=None, groups=None, within=None
):
    """bool [count, capacity], or [count, groups, capacity]."""
    result = np.zeros((count, groups or 1, cache.capacity), bool)
    for token in batch.tokens():
        start = 0 if starts is None else max(int(starts[token.row]), 0)
        end = min((token.visible if causal else token.total) // kpool, cache.capacity)
        columns = np.arange(start, end if ends is None else min(end, int(ends[token.row])))
        shown = True if mask is None else mask.bias(token, columns * kpool)[0] == 0
        shown = shown & (cache.slots_of(token.request, columns) >= 0)
        for group, own in enumerate(result[token.row]):
            if within is None:
                own[columns] = shown
                continue
            ids, size = within
            own[columns] = shown & np.isin(columns // size, ids[token.row, group] if ids.ndim == 3 else ids[token.row])
    return result if groups else result[:, 0]


def index_scores(q, weights, cache, batch, *, kpool=1, relu=True, groups=None, **options):
    is_candidate = candidates(len(q), cache, batch, kpool=kpool, groups=groups or 1, **options)
    weights = np.ones(q.shape[:2]) if weights is None else weights.astype(np.float64)
    scores = np.full(is_candidate.shape, -np.inf)
    request = None
    for token in batch.tokens():
        if token.request != request:
            request = token.request
            slots = cache.slots_of(request, np.arange(min(token.total // kpool, cache.capacity)))
            columns = np.flatnonzero(slots >= 0)
            distinct, key_of_column = np.unique(slots[columns], return_inverse=True)
            keys, key_scales = cache.read_index_keys(distinct)
        for group, heads in enumerate(np.split(np.arange(q.shape[1]), groups or 1)):
            with np.errstate(invalid="ignore"):
                products = keys @ q[token.row, heads].astype(np.float64).T
                key_scores = key_scales * ((np.maximum(products, 0) if relu else products) @ weights[token.row, heads])
            if token.total // kpool > cache.capacity and options.get("ends") is None:
                key_scores[:] = np.nan
            own = is_candidate[token.row, group, columns]
            scores[token.row, group, columns[own]] = key_scores[key_of_column[own]]
    return scores if groups else scores[:, 0]


def _best_candidates(scores, is_candidate, k, block=1, first=0, last=0):
    """(scores, ids) of the best k entries or blocks in each row, by id. NaN ranks as -inf does."""
    chosen, indices = np.full((len(scores), k), -np.inf, scores.dtype), np.full((len(scores), k), -1, np.int32)
    for row, columns in enumerate(map(np.flatnonzero, is_candidate)):
        ranks = np.where(np.isnan(scores[row, columns]), np.inf, -scores[row, columns])
        ranked = columns[np.argsort(ranks, kind="stable")]
        ids, places = np.unique(ranked // block, return_index=True)  # The place of a block's best entry is its rank.
        is_forced = (np.arange(len(ids)) < first) | (np.arange(len(ids)) >= len(ids) - last)
        best = np.sort(np.argsort(np.where(is_forced, -1, places), kind="stable")[:k])
        chosen[row, : len(best)], indices[row, : len(best)] = scores[row, ranked[places[best]]], ids[best]
    return chosen, indices


def _as_asked(indices, batch, *, kpool=1, expand=True, always_select_tail=False, slots_in=None):
    """(indices, lengths) of chosen entries."""
    if kpool > 1 and expand:
        indices = expand_pools(indices, batch, kpool, always_select_tail=always_select_tail, packed=True)
    lengths = (indices >= 0).sum(axis=1, dtype=np.int32)
    if slots_in is not None:
        for token in batch.tokens():
            indices[token.row] = slots_in.slots_of(token.request, indices[token.row])
    return indices, lengths


def select_from_scores(scores, is_candidate, batch, k, *, block=1, first=0, last=0, entry_k=None, **options):
    """(indices, lengths, chosen scores). With `entry_k`, those of the blocks and then those of the entries."""
    ranking = {"block": block, "first": first, "last": last}
    if entry_k is not None:
        blocks = select_from_scores(scores, is_candidate, batch, k, **ranking)
        return *blocks, *select_from_scores(scores, is_candidate, batch, entry_k, **options)
    if scores.ndim == 3:
        each = zip(scores.swapaxes(0, 1), is_candidate.swapaxes(0, 1), strict=True)
        by_group = [select_from_scores(*group, batch, k, **ranking, **options) for group in each]
        return tuple(np.stack(results, axis=1) for results in zip(*by_group, strict=True))
    chosen, indices = _best_candidates(scores, is_candidate, k, **ranking)
    return *_as_asked(indices, batch, **(options if block == 1 else {})), chosen


def select(q, weights, cache, batch, k, *, kpool=1, relu=True, **options):
    rules = {name: options.pop(name) for name in CANDIDATE_RULES if name in options} | {"kpool": kpool}
    scores = index_scores(q, weights, cache, batch, relu=relu, **rules)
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
