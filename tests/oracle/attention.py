"""Attention, one row at a time."""

from dataclasses import dataclass, replace

import numpy as np

from .caches import PagedCache
from .masks import Causal


@dataclass
class Keys:
    cache: PagedCache
    indices: np.ndarray | None = None
    lengths: np.ndarray | None = None
    physical: bool = False
    block: int = 1

    def of_head(self, head):
        """One key head's lists, with every block written out."""
        indices = self.indices[:, head] if np.ndim(self.indices) == 3 else self.indices
        lengths = self.lengths[:, head] if np.ndim(self.lengths) == 2 else self.lengths
        if self.block > 1:
            indices = indices.astype(np.int64)[..., None] * self.block + np.arange(self.block)
            indices = indices.reshape(len(indices), indices.shape[1] * self.block)
            lengths = None if lengths is None else lengths.astype(np.int64) * self.block
        return replace(self, indices=indices, lengths=lengths, block=1)


def as_keys(keys):
    return Keys(keys) if isinstance(keys, PagedCache) else keys


def _row_keys(keys, row, token, mask, heads):
    """(slots, bias [heads or 1, n]) of what a slice of one row's heads sees. `mask` is None for extra keys."""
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
    bias = bias[heads] if len(bias) > 1 else bias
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


def seen_slots(count, keys, batch=None, *, mask=None, is_extra=False, key_head=0, heads=slice(None)):
    """Every slot that one of these heads of one of `count` rows sees through `key_head`."""
    mask = None if is_extra else mask or Causal()
    tokens = _live_rows(count, batch)
    keys = as_keys(keys).of_head(key_head)
    slots = [_row_keys(keys, row, token, mask, heads)[0] for row, token in tokens.items()]
    return np.unique(np.concatenate([np.zeros(0, np.int64), *slots]))


class _Decoded:
    """The keys and the values of one key head that a call sees, decoded once."""

    def __init__(self, cache, key_head, slots_by_row):
        self.slots = np.unique(np.concatenate([np.zeros(0, np.int64), *slots_by_row]))
        keys, values = cache.head(key_head)
        self.keys = keys.read(self.slots)
        self.values = None if values is keys else values.read(self.slots)
        self.value_width = cache.value_width

    def __getitem__(self, slots):
        places = np.searchsorted(self.slots, slots)
        keys = self.keys[places]
        return keys, keys[:, : self.value_width] if self.values is None else self.values[places]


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


def _attend(q, key_head, heads, keys, extra, batch, scale, softcap, mask, sinks, rows):
    """The results of the slice `heads`, which all read `key_head`."""
    q, sinks = q[:, heads], None if sinks is None else sinks[heads]
    keys, extra = keys.of_head(key_head), extra and extra.of_head(key_head)
    count, group_size, _ = q.shape
    tokens = _live_rows(count, batch)
    sources = []
    for source, its_mask in ((keys, mask or Causal()), (extra, None)):
        if source is not None:
            seen = {r: _row_keys(source, r, tokens[r], its_mask, heads) for r in rows if r in tokens}
            sources.append((seen, _Decoded(source.cache, key_head, [slots for slots, _ in seen.values()])))

    out = np.zeros((len(rows), group_size, keys.cache.value_width))
    lse, largest = np.full((2, len(rows), group_size), -np.inf)
    for i, row in enumerate(rows):
        if row not in tokens:
            continue
        its_keys, its_values = zip(*(decoded[seen[row][0]] for seen, decoded in sources), strict=True)
        biases = [np.broadcast_to(seen[row][1], (group_size, len(seen[row][0]))) for seen, _ in sources]
        products = scale * np.concatenate([q[row].astype(np.float64) @ part.T for part in its_keys], axis=1)
        if softcap is not None:
            products = softcap * np.tanh(products / softcap)
        shares, lse[i], largest[i] = _softmax(products + np.concatenate(biases, axis=1), sinks)
        out[i] = shares @ np.concatenate(its_values)
    overruns = np.isin(rows, _overrunning_rows(keys, extra, batch))
    out[overruns] = lse[overruns] = largest[overruns] = np.nan
    return out, lse, largest


def attention(q, keys, batch=None, *, scale, extra=None, mask=None, sinks=None, softcap=None, gate=None, rows=None):
    """(out, lse, largest logit) of `rows`, by default of all."""
    q = np.concatenate(q, axis=-1) if isinstance(q, tuple) else q
    keys, rows = as_keys(keys), range(len(q)) if rows is None else rows
    size = q.shape[1] // keys.cache.key_heads
    groups = [
        _attend(q, g, slice(g * size, (g + 1) * size), keys, as_keys(extra), batch, scale, softcap, mask, sinks, rows)
        for g in range(keys.cache.key_heads)
    ]
    out, lse, largest = (np.concatenate(parts, axis=1) for parts in zip(*groups, strict=True))
    if gate is not None:
        sigmoid = np.exp(-np.logaddexp(0, -gate[list(rows)].astype(np.float64)))
        out = np.where(np.isneginf(lse)[..., None], 0, out * sigmoid)
    return out, lse, largest


def merge_attention(outs, lses, *, sinks=None):
    lses = np.where(np.isinf(lses), -np.inf, lses)
    values = np.where(np.isneginf(lses)[..., None], 0, outs.astype(np.float64))
    shares, lse, _ = _softmax(np.moveaxis(lses.astype(np.float64), 0, -1), sinks)
    return np.einsum("thp,pthc->thc", shares, values), lse
