"""Pooled index keys, and the expansion of pool ids into positions."""

from itertools import groupby

import numpy as np

from .caches import append


def pool(keys, gates, ape):
    """One pooled key from [P, width] keys and gates."""
    logits = gates.astype(np.float64) + ape
    shares = np.exp(logits - logits.max(axis=0))
    return (shares * keys.astype(np.float64)).sum(axis=0) / shares.sum(axis=0)


def append_pooled(
    cache, keys, gates, ape, tail, batch, *, max_drafts, tail_slots=None, scale_rule="pow2", hadamard=False
):
    size, ring = len(ape), tail.shape[2]
    assert ring >= size + max_drafts
    for request, tokens in groupby(batch.tokens(), lambda token: token.request):
        slot = request if tail_slots is None else int(tail_slots[request])
        if not 0 <= slot < len(tail):
            continue
        new = {token.position: np.stack([keys[token.row], gates[token.row]]) for token in tokens}
        for last in (position for position in new if position % size == size - 1):
            positions = range(last + 1 - size, last + 1)
            members = np.stack([new.get(at, tail[slot, :, at % ring]) for at in positions], axis=1)
            pooled = pool(*members, ape).astype(np.float32).astype(keys.dtype)
            slots = cache.slots_of(request, [last // size])
            append(cache, pooled[None], slots=slots, scale_rule=scale_rule, hadamard=hadamard)
        for position, key_and_gate in new.items():
            tail[slot, :, position % ring] = key_and_gate
    return cache, tail


def expand_pools(pool_ids, batch, kpool, *, always_select_tail=False, packed=False):
    rows, count = pool_ids.shape
    tail = np.arange(kpool - 1 if always_select_tail else 0)
    result = np.full((rows, count * kpool + len(tail)), -1, np.int32)
    for token in batch.tokens():
        ids = pool_ids[token.row].astype(np.int64)[:, None]
        members = np.where(ids >= 0, ids * kpool + np.arange(kpool), -1)
        rest = token.visible % kpool
        positions = np.append(members, np.where(tail < rest, token.visible - rest + tail, -1))
        if packed:
            positions = positions[positions >= 0]
        result[token.row, : len(positions)] = positions
    return result
