"""A sparse decode step under jax.jit, which updates its caches without copying them.

python examples/jax_jit.py
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

import sparsemla

REQUESTS, PAGES_EACH, PAGE_SIZE, K = 2, 4, 64, 3
TOKEN = {"row": (576,), "index_key": (128,), "q": (16, 576), "index_q": (32, 128), "weights": (32,)}


@partial(jax.jit, donate_argnums=0)
def decode_step(state, token):
    latents, index_keys, batch = state
    latents = sparsemla.append(latents, token["row"], batch)
    index_keys = sparsemla.append(index_keys, token["index_key"], batch)
    index_q, weights = sparsemla.quantize_index_queries(token["index_q"], token["weights"])
    indices, lengths, _ = sparsemla.select(index_q, weights, index_keys, batch, K)
    out, _ = sparsemla.attention(token["q"], sparsemla.Keys(latents, indices, lengths), batch, scale=1 / 16)
    return (latents, index_keys, replace(batch, cache_lengths=batch.cache_lengths + 1)), out, lengths


def empty_cache(cache_format, row_bytes):
    table = jnp.arange(REQUESTS * PAGES_EACH).reshape(REQUESTS, PAGES_EACH)
    return sparsemla.PagedCache(jnp.zeros((table.size, PAGE_SIZE, row_bytes), jnp.uint8), cache_format, table)


def main():
    batch = sparsemla.Batch(jnp.arange(REQUESTS + 1), jnp.zeros(REQUESTS, jnp.int32))
    state = empty_cache("deepseek_v32", 656), empty_cache("index_fp8", 132), batch
    for key in jax.random.split(jax.random.key(0), 4):
        token = {name: jax.random.normal(key, (REQUESTS, *shape), jnp.bfloat16) for name, shape in TOKEN.items()}
        state, out, lengths = decode_step(state, token)
        print(f"out {list(out.shape)} from {lengths.tolist()} keys")


if __name__ == "__main__":
    main()
