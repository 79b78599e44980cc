"""Attention, one row at a time."""

from dataclasses import dataclass

import numpy as np

from .caches import PagedCache
from .masks import Causal

VALUE_WIDTH = 512


@dataclass
class Keys:
    cache: PagedCache
    indices: np.ndarray | None = None
    lengths: np.ndarray | None = None
    physical: bool = False


def as_keys(keys):
    return Keys(keys) if isinstance(keys, PagedCache) else keys


def _row_keys(keys, row, token, mask):
    """(slots, bias [heads or 1, n]) of what one row sees. `mask` is None for extra keys."""
    length = None if keys.lengths is None else max(int(keys.lengths[row]), 0)
    if keys.physical:
        slots = keys.cache.valid_slots(keys.indices[row, :length])
        bias = np.zeros((1, len(slots)))
    else:
        bound = min(token.total, keys.cache.capacity) if mask else keys.cache.capacity
        listed = np.arange(bound) if keys.indices is None else keys.indices[row].astype(np.int64)
        logical = listed[:length]
        slots = np.where(logical < bound, keys.cache.slots_of(token.request, logical), -1)
        bias = mask.bias(token, logical) if mask else np.zeros((1, len(slots)))
    seen = (slots >= 0) & (bias > -np.inf).any(axis=0)
    return slots[seen], bias[:, seen]


def _overrunning_rows(keys, extra, batch):
    """Those with entries past a page table."""
    if batch is None:
        return []
    rows = []
    if not keys.physical:
        for request, total in enumerate(batch.totals()):
            rows += range(*batch.row_offsets[request : request + 2]) if total > keys.cache.capacity else []
    if extra is not None and extra.indices is None:
        rows += [token.row for token in batch.tokens() if extra.lengths[token.row] > extra.cache.capacity]
    return rows


def _live_rows(count, batch):
    return dict.fromkeys(range(count)) if batch is None else batch.tokens_by_row()


def seen_slots(count, keys, batch=None, *, mask=None, is_extra=False):
    """Every slot that some head of one of `count` rows sees."""
    mask = None if is_extra else mask or Causal()
    tokens = _live_rows(count, batch)
    slots = [_row_keys(as_keys(keys), row, token, mask)[0] for row, token in tokens.items()]
    return np.unique(np.concatenate([np.zeros(0, np.int64), *slots]))


class _Decoded:
    """The rows of a cache that a call sees, decoded once."""

    def __init__(self, cache, slots_by_row):
        self.slots = np.unique(np.concatenate([np.zeros(0, np.int64), *slots_by_row]))
        self.rows = cache.read(self.slots)

    def __getitem__(self, slots):
        return self.rows[np.searchsorted(self.slots, slots)]


def _softmax(logits, sinks):
    """(each key's share, lse, largest logit) of [..., heads, n] logits."""
    largest = logits.max(axis=-1, initial=-np.inf)
    is_empty = np.isneginf(largest)
    shift = np.where(is_empty, 0, largest)
    weights = np.exp(logits - shift[..., None])
    total = np.where(is_empty, 1, weights.sum(axis=-1))
    with np.errstate(over="ignore"):
        sink = 0 if sinks is None else np.exp(sinks - shift)
    return weights / (total + sink)[..., None], largest + np.log(total), largest


def attention(q, keys, batch=None, *, scale, extra=None, mask=None, sinks=None, rows=None):
    """(out, lse, largest logit) of `rows`, by default of all."""
    q = np.concatenate(q, axis=-1) if isinstance(q, tuple) else q
    count, heads, _ = q.shape
    rows = range(count) if rows is None else rows
    tokens = _live_rows(count, batch)
    sources = []
    for source, its_mask in ((as_keys(keys), mask or Causal()), (as_keys(extra), None)):
        if source is not None:
            seen = {r: _row_keys(source, r, tokens[r], its_mask) for r in rows if r in tokens}
            sources.append((seen, _Decoded(source.cache, [slots for slots, _ in seen.values()])))

    out = np.zeros((len(rows), heads, VALUE_WIDTH))
    lse, largest = np.full((2, len(rows), heads), -np.inf)
    for i, row in enumerate(rows):
        if row not in tokens:
            continue
        latents = np.concatenate([decoded[seen[row][0]] for seen, decoded in sources])
        biases = [np.broadcast_to(seen[row][1], (heads, len(seen[row][0]))) for seen, _ in sources]
        logits = scale * (q[row].astype(np.float64) @ latents.T) + np.concatenate(biases, axis=1)
        shares, lse[i], largest[i] = _softmax(logits, sinks)
        out[i] = shares @ latents[:, :VALUE_WIDTH]
    overruns = np.isin(rows, _overrunning_rows(as_keys(keys), as_keys(extra), batch))
    out[overruns] = lse[overruns] = largest[overruns] = np.nan
    return out, lse, largest


def merge_attention(outs, lses, *, sinks=None):
    lses = np.where(np.isinf(lses), -np.inf, lses)
    values = np.where(np.isneginf(lses)[..., None], 0, outs.astype(np.float64))
    shares, lse, _ = _softmax(np.moveaxis(lses.astype(np.float64), 0, -1), sinks)
    return np.einsum("thp,pthc->thc", shares, values), lse
