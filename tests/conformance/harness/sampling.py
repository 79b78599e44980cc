"""Calls of `sample` and `verify` in which every option changes the result."""

import numpy as np

from .caches import normal
from .call import Call


def bitmask(permitted):
    """`allowed` for a boolean array. The bits past the vocabulary are set, and must not count."""
    padding = [(0, 0)] * (permitted.ndim - 1) + [(0, -permitted.shape[-1] % 32)]
    return np.packbits(np.pad(permitted, padding, constant_values=True), axis=-1, bitorder="little").view(np.int32)


def likely_tokens(rng, logits, count):
    """For each row, tokens with repeats: half of them among its best, and some that are no tokens."""
    best = np.argsort(-logits.astype(np.float32), axis=-1)[:, :20]
    shape = (len(logits), count)
    chosen = np.take_along_axis(best, rng.integers(0, best.shape[1], shape), axis=-1)
    return np.where(rng.random(shape) < 0.5, chosen, rng.integers(-2, logits.shape[-1] + 2, shape)).astype(np.int32)


def random_bias(rng, logits, count=12):
    return {
        "bias_tokens": likely_tokens(rng, logits, count),
        "bias_values": normal(rng, (len(logits), count), np.float32, 4),
    }


def random_penalties(rng, logits, length=60):
    rows = len(logits)
    return {
        "history": likely_tokens(rng, logits, length),
        "history_lengths": rng.integers(length // 2, length + 1, rows, dtype=np.int32),
        "prompt_lengths": rng.integers(0, length // 2 + 1, rows, dtype=np.int32),
        "repetition_penalty": rng.choice(np.float32([0.8, 1, 1.3]), rows),
        "frequency_penalty": rng.choice(np.float32([-0.01, 0, 0.7]), rows),
        "presence_penalty": rng.choice(np.float32([0, 1.5]), rows),
    }


def random_mask(rng, logits):
    shares = rng.choice([0.01, 0.5, 1], (len(logits), 1))
    return {"allowed": bitmask(rng.random(logits.shape) < shares)}


def random_filters(rng, rows):
    return {
        "top_k": rng.choice(np.int32([0, 0, 1, 50, 300, 3000]), rows),
        "temperature": rng.choice(np.float32([0, 0.8, 1, 1, 1.5]), rows),
        "top_p": rng.choice(np.float32([0.9, 1]), rows),
        "min_p": rng.choice(np.float32([0, 0.01]), rows),
        "seed": rng.integers(0, 2**63, rows),
        "offset": rng.integers(0, 2**63, rows),
    }


def adjusted_call(rng, rows, vocabulary, dtype=np.float32, history=60):
    logits = normal(rng, (rows, vocabulary), dtype, 3)
    options = random_bias(rng, logits) | random_penalties(rng, logits, history) | random_mask(rng, logits)
    return Call("sample", logits=logits, logprobs=5, **random_filters(rng, rows), **options)


def verify_call(rng, sizes, vocabulary, dtype=np.float32, *, tree=False, probs=False, adjusted=False, spare_rows=0):
    """A request's rows favour the same few tokens, which most drafts are, so paths have all lengths."""
    offsets = np.cumsum([0, *sizes], dtype=np.int32)
    rows = offsets[-1] + spare_rows
    request = np.repeat(np.arange(len(sizes) + 1), [*sizes, spare_rows])
    favoured = rng.integers(0, vocabulary, (len(sizes) + 1, 2), dtype=np.int32)
    base = normal(rng, (len(sizes) + 1, vocabulary), np.float32, 2)
    np.put_along_axis(base, favoured, np.log(vocabulary) + np.float32([[4, 2]]), axis=-1)
    logits = (base[request] + normal(rng, (rows, vocabulary), np.float32, 0.5)).astype(dtype)
    drafts = favoured[request, (rng.random(rows) < 0.3).astype(int)]
    call = Call("verify", logits=logits, drafts=drafts, row_offsets=offsets, **random_filters(rng, len(sizes)))
    if tree:
        call = call.but(parents=np.ceil((np.arange(rows) - offsets[request]) * rng.random(rows) - 1).astype(np.int32))
    if probs:
        weights = np.exp(base[request] + normal(rng, (rows, vocabulary), np.float32))
        call = call.but(draft_probs=weights / weights.sum(axis=-1, keepdims=True))
    if adjusted:
        options = random_bias(rng, base[:-1], 3) | random_penalties(rng, base[:-1], 8)
        call = call.but(allowed=bitmask(rng.random(logits.shape) < 0.9), logprobs=3, **options)
    return call
