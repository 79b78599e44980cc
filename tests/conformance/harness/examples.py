"""A call of every operation, for what must hold for all of them.

An example has the same shapes and host arguments whatever the generator, and different lengths,
tables and data, so that one can be replayed on the buffers of another.
"""

import numpy as np

from oracle import masks

from .caches import normal, random_cache
from .call import Call
from .cases import (
    append_call,
    attention_call,
    extra_keys,
    indexer_call,
    make_batch,
    merge_attention_call,
    merge_top_k_call,
    pooled_call,
    random_parents,
    row_count,
)
from .prepared import (
    compressor_call,
    copy_call,
    heads_call,
    key_call,
    latent_call,
    queries_call,
    random_norm,
    random_rotation,
)
from .sampling import adjusted_call, random_filters, verify_call

ROWS, REQUESTS = 8, 4


def _ragged(rng, longest):
    """(requests, options that pad them to fixed shapes)."""
    new = rng.multinomial(ROWS - rng.integers(0, 3), [1 / REQUESTS] * REQUESTS)
    cached = (longest - ROWS) * rng.random(REQUESTS) ** rng.choice([1, 4])
    requests = list(zip(cached.astype(int).tolist(), new.tolist(), strict=True))
    return requests, {"spare_rows": ROWS - row_count(requests), "capacity": longest}


def _attention(rng, longest=512, **options):
    requests, padding = _ragged(rng, longest)
    return attention_call(rng, requests, **padding, **options)


def _masked_attention(rng):
    call = _attention(rng, layout="deepseek_v4", heads=8)
    call["batch"].cache_starts = rng.integers(0, 100, REQUESTS, dtype=np.int32)
    tree = masks.Tree(random_parents(rng, [(0, ROWS)]))
    padding = masks.Padding(rng.integers(0, 50, REQUESTS, dtype=np.int32))
    bias = masks.RelativeBias(normal(rng, (ROWS, 8, 20)))
    extra = extra_keys(rng, call, "deepseek_v4", k=70, capacity=128)
    extra.lengths = rng.integers(0, 71, ROWS, dtype=np.int32)
    mask = ((masks.SlidingWindow(128) & tree) | padding) & bias
    return call.but(mask=mask, extra=extra, sinks=normal(rng, 8), return_max_logits=True)


def _indexer(rng, longest, **options):
    requests, padding = _ragged(rng, longest)
    return indexer_call(rng, requests, **padding, **options)


def _pooled_select(rng):
    latents = random_cache(rng, "glm5_528", [2048] * REQUESTS, pages=5)
    call = _indexer(rng, 2048, k=64, kpool=4)
    return call.but(always_select_tail=True, slots_in=latents, return_scores=True)


def _tree_select(rng):
    return _indexer(rng, 256, k=40).but(mask=masks.Tree(random_parents(rng, [(0, ROWS)])))


def _append(rng):
    requests, padding = _ragged(rng, 128)
    return append_call(rng, requests, **padding)


def _prepared(rng, build, has_cache=True):
    requests, padding = _ragged(rng, 128)
    return build(rng, requests, **(padding if has_cache else {"spare_rows": padding["spare_rows"]}))


def _norm_rope_at_positions(rng):
    rotation = random_rotation(
        rng, 32, False, "first", positions=rng.integers(-9, 256, ROWS, dtype=np.int32), inverse=True
    )
    norm = random_norm(rng, 64, "layer", unit_offset=True, start=8, end=72)
    return Call("norm_rope", x=normal(rng, (ROWS, 3, 96)), norm=norm, rotation=rotation)


def _append_pooled(rng):
    requests, padding = _ragged(rng, 128)
    call = pooled_call(rng, requests, **padding)
    return call.but(tail_slots=rng.permutation(REQUESTS).astype(np.int32))


def _gather(rng):
    cache = random_cache(rng, "deepseek_v32", [128])
    return Call("gather", cache=cache, slots=rng.integers(-9, 200, ROWS, dtype=np.int32))


def _quantize_index_queries(rng):
    q, weights = normal(rng, (ROWS, 32, 128)), normal(rng, (ROWS, 32))
    return Call("quantize_index_queries", q=q, weights=weights, hadamard=True)


def _expand_pools(rng):
    ids = rng.integers(-9, 30, (ROWS, 40), dtype=np.int32)
    call = Call("expand_pools", pool_ids=ids, batch=make_batch(_ragged(rng, 128)[0]), kpool=4)
    return call.but(always_select_tail=True, packed=True)


def _top_k(rng):
    starts, ends = np.sort(rng.integers(0, 40_000, (2, ROWS), dtype=np.int32), axis=0)
    row_k = rng.integers(-100, 600, ROWS, dtype=np.int32)
    x = np.round(normal(rng, (ROWS, 40_000)), 2)
    return Call("top_k", x=x, k=500, row_k=row_k, starts=starts.copy(), ends=ends.copy())


def _sample(rng):
    return Call("sample", logits=normal(rng, (ROWS, 20_000), deviation=3), **random_filters(rng, ROWS))


def _verify(rng, **options):
    sizes = rng.multinomial(ROWS - rng.integers(0, 2), [1 / 3] * 3)
    return verify_call(rng, sizes, 9001, spare_rows=ROWS - sizes.sum(), **options)


# Those that take a batch.
BATCH_EXAMPLES = {
    "append": _append,
    "append_pooled": _append_pooled,
    "append_pooled_compressor": lambda rng: _prepared(rng, compressor_call),
    "append_latent_pair": lambda rng: _prepared(rng, latent_call),
    "append_rotated_key": lambda rng: _prepared(rng, key_call),
    "quantize_rotated": lambda rng: _prepared(rng, queries_call, has_cache=False).but(weight_scale=0.125),
    "norm_rope": lambda rng: _prepared(rng, heads_call, has_cache=False),
    "expand_pools": _expand_pools,
    "index_scores": lambda rng: _indexer(rng, 2048),
    "select": lambda rng: _indexer(rng, 4096, heads=64, k=512),
    "select_pooled": _pooled_select,
    "select_tree": _tree_select,
    "attention_sparse": lambda rng: _attention(rng, k=200),
    "attention_sparse_many_heads": lambda rng: _attention(rng, k=100, heads=64).but(splits=3),
    "attention_dense": lambda rng: _attention(rng, layout="bf16_576"),
    "attention_masked": _masked_attention,
}
EXAMPLES = BATCH_EXAMPLES | {
    "gather": _gather,
    "quantize_index_queries": _quantize_index_queries,
    "norm_rope_at_positions": _norm_rope_at_positions,
    "copy_entries": copy_call,
    "top_k": _top_k,
    "sample": _sample,
    "sample_adjusted": lambda rng: adjusted_call(rng, ROWS, 20_001),
    "verify": _verify,
    "verify_tree": lambda rng: _verify(rng, tree=True, probs=True, adjusted=True).but(filtered_logprobs=True),
    "merge_attention": lambda rng: merge_attention_call(rng, 3),
    "merge_top_k": lambda rng: merge_top_k_call(rng, 3, 200, 256),
}
# Those that return new tensors.
RETURNING = [name for name in EXAMPLES if not name.startswith(("append", "copy"))]
