"""Random norms and rotations, and calls that take them."""

import numpy as np

import oracle
from oracle import BF16

from .caches import normal, random_cache
from .call import Call
from .cases import MIXED, append_call, make_batch, pooled_call, row_count

TABLE_ROWS = 256


def random_norm(rng, channels, kind="rms", dtype=BF16, **options):
    """With a gain, and for LayerNorm a bias."""
    bias = normal(rng, channels, dtype, 0.3) if kind == "layer" else None
    return oracle.Norm(kind, (1 + normal(rng, channels, deviation=0.5)).astype(dtype), bias, 1e-6, **options)


def random_rotation(rng, channels=64, interleaved=True, side="last", *, rows=TABLE_ROWS, **options):
    """No two of its angles are related, so that a wrong position or pair shows."""
    angles = rng.uniform(0, 2 * np.pi, (rows, channels // 2))
    table = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
    return oracle.Rotation(table, interleaved=interleaved, channels=side, **options)


def latent_call(rng, requests=MIXED, **options):
    """DeepSeek's: RMSNorm of the 512 latent channels, and the last 64 channels rotated."""
    call = append_call(rng, requests, **options)
    rows = call["rows"]
    rows = (rows[:, :512].copy(), rows[:, 512:].copy()) if rows.shape[1] == 576 else rows
    return call.but(rows=rows, norm=random_norm(rng, 512, end=512), rotation=random_rotation(rng))


def key_call(rng, requests=MIXED, layout="index_128", **options):
    """DeepSeek's: LayerNorm, and the first half of the channels rotated."""
    call = append_call(rng, requests, layout=layout, **options)
    width = call["cache"].width
    rotation = random_rotation(rng, width // 2, False, "first")
    return call.but(norm=random_norm(rng, width, "layer", np.float32), rotation=rotation)


def compressor_call(rng, requests=MIXED, *, kpool=4, drafts=1, layout="deepseek_v4", **options):
    """DeepSeek-V4's: pools of 4 overlap, and are followed by RMSNorm and a rotation of the last 64 channels."""
    overlap = options.pop("overlap", kpool == 4)
    ring = kpool * (2 if overlap else 1) + drafts
    call = pooled_call(rng, requests, kpool=kpool, ring=ring, layout=layout, overlap=overlap, **options)
    width = call["cache"].width
    rotation = random_rotation(rng, min(width, 64), rows=4 * TABLE_ROWS)
    return call.but(norm=random_norm(rng, width), rotation=rotation)


def queries_call(rng, requests=MIXED, *, heads=5, width=128, dtype=BF16, spare_rows=0):
    rows = row_count(requests) + spare_rows
    return Call(
        "quantize_index_queries",
        q=normal(rng, (rows, heads, width), dtype),
        weights=normal(rng, (rows, heads), dtype),
        batch=make_batch(requests),
        rotation=random_rotation(rng, width // 2, False, "first"),
    )


def heads_call(rng, requests=MIXED, *, heads=5, width=64, dtype=BF16, spare_rows=0):
    x = normal(rng, (row_count(requests) + spare_rows, heads, width), dtype)
    return Call("norm_rope", x=x, batch=make_batch(requests), rotation=random_rotation(rng, min(width // 16 * 16, 64)))


def copy_call(rng, layout="deepseek_v32", count=40, *, disjoint=False, page_size=16, **strides):
    """Unless `disjoint`, most destinations are sources too. Some sources repeat."""
    cache = random_cache(rng, layout, [2 * count], page_size, **strides)
    cache.page_table = None
    slots = rng.permutation(cache.slot_count).astype(np.int32)
    sources = rng.choice(slots[count:] if disjoint else slots[: count + 5], count)
    return Call("copy_entries", cache=cache, sources=sources, destinations=slots[:count].copy(), disjoint=disjoint)
