"""Pooled entries, and the expansion of pool ids into positions."""

from dataclasses import replace
from itertools import groupby

import numpy as np

from .caches import append


def pool(keys, logits):
    """(the mean of [members, width] keys under the softmax of their logits, the same of their magnitudes)."""
    shares = np.exp(logits - logits.max(axis=0))
    return [(shares * values).sum(axis=0) / shares.sum(axis=0) for values in (keys, np.abs(keys))]


def _new_tokens(keys, gates, tail, batch, tail_slots):
    """For each request that is not skipped, its slot of the tail and {position: (token, its planes)}."""
    planes = [keys] if gates is None else [keys, gates]
    for request, tokens in groupby(batch.tokens(), lambda token: token.request):
        slot = request if tail_slots is None else int(tail_slots[request])
        if 0 <= slot < len(tail):
            yield slot, {token.position: (token, np.stack([plane[token.row] for plane in planes])) for token in tokens}


def completed_pools(cache, keys, gates, ape, tail, batch, *, tail_slots=None, kpool=None, overlap=False, rotation=None):
    """(slots, float64 means, means of magnitudes, their rotation) of the pools that a call completes."""
    size, ring, width = kpool or len(ape), tail.shape[2], cache.width
    slots, means, positions = [], [], []
    for slot, new in _new_tokens(keys, gates, tail, batch, tail_slots):
        for last, (token, _) in new.items():
            if last % size != size - 1:
                continue
            first, members = last + 1 - size, []
            for at in range(max(first - size, 0) if overlap else first, last + 1):
                planes = (new[at][1] if at in new else tail[slot, :, at % ring]).astype(np.float64)
                logits = (np.zeros(keys.shape[1]) if gates is None else planes[1]) + (
                    0 if ape is None else ape[at % size]
                )
                half = np.s_[:width] if at < first else np.s_[-width:]
                members.append((planes[0, half], logits[half]))
            means.append(pool(*np.stack(members, axis=1)))
            slots.append(cache.slots_of(token.request, [last // size])[0])
            given = rotation is not None and rotation.positions is not None
            positions.append(max(int(rotation.positions[token.row]) if given else token.start + last, -1) + 1 - size)
    means = np.reshape(means, (len(slots), 2, width))
    return np.int64(slots), means[:, 0], means[:, 1], rotation and replace(rotation, positions=np.int64(positions))


def append_pooled(
    cache, keys, gates, ape, tail, batch, *, max_drafts, norm=None, scale_rule="pow2", hadamard=False, **options
):
    size, ring = options.get("kpool") or len(ape), tail.shape[2]
    assert ring >= size * (2 if options.get("overlap") else 1) + max_drafts
    slots, means, _, rotation = completed_pools(cache, keys, gates, ape, tail, batch, **options)
    if len(slots):
        rows = means.astype(np.float32).astype(keys.dtype)
        append(cache, rows, slots=slots, norm=norm, rotation=rotation, scale_rule=scale_rule, hadamard=hadamard)
    for slot, new in _new_tokens(keys, gates, tail, batch, options.get("tail_slots")):
        for position, (_, planes) in new.items():
            tail[slot, :, position % ring] = planes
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
