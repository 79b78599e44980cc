"""The decode and sparse prefill calls of FlashMLA, as of April 2026."""

from math import inf, nan

import torch
from torch import Tensor

from sparsemla import Batch, Keys, PagedCache, attention
from sparsemla.compat._arguments import check_shape, even_row_offsets, for_each_row

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]

_DECODE = "flash_mla_with_kvcache"
_PREFILL = "flash_mla_sparse_fwd"
_VALUE_WIDTH = 512
_PLAIN_FORMATS = {torch.bfloat16: "bf16", torch.float16: "fp16"}
# By the width of a query and the bytes of a cached row.
_FP8_FORMATS = {(576, 656): "deepseek_v32", (512, 584): "deepseek_v4"}


class FlashMLASchedMeta:
    """Holds nothing, because every call divides its own work. One serves any shapes and lengths."""


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """Return the `tile_scheduler_metadata` and `num_splits` of `flash_mla_with_kvcache`, whatever is passed."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attend to the slots in `indices`, or without them to each request's first `cache_seqlens` entries.

    Args:
        q: `[requests, tokens, heads, width]`.
        k_cache: `[pages, page_size, key_heads, row]`. Several key heads need dense attention.
        softmax_scale: By default `width ** -0.5`.
        causal: For dense attention, whose last `tokens` entries are then the queries' own.
        is_fp8_kvcache: Whether the caches are "deepseek_v32" (width 576) or "deepseek_v4" (width 512).
        indices: `[requests, tokens, k]`, of which a request uses the first `topk_length`.
        extra_k_cache: A second cache for the same softmax, with indices and lengths of its own.

    Returns:
        `out`, `[requests, tokens, heads, 512]`, and `lse`, `[requests, heads, tokens]`, which is +inf without keys.
    """
    check_shape(_DECODE, "q", q, "requests", "tokens", "heads", "width")
    _check_value_width(_DECODE, "head_dim_v", head_dim_v)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    if extra_k_cache is None:
        _refuse_without(
            "extra_k_cache", extra_indices_in_kvcache=extra_indices_in_kvcache, extra_topk_length=extra_topk_length
        )
    if indices is None:
        _refuse_without("indices", attn_sink=attn_sink, extra_k_cache=extra_k_cache, topk_length=topk_length)
        out, lse = _dense(q, k_cache, block_table, cache_seqlens, scale, causal, is_fp8_kvcache)
    else:
        if causal:
            raise ValueError(f"{_DECODE}: causal is True, but indices are slots, which have no position")
        keys = _slots(q, is_fp8_kvcache, k_cache=k_cache, indices=indices, topk_length=topk_length)
        extra = None
        if extra_k_cache is not None:
            extra = _slots(
                q,
                is_fp8_kvcache,
                extra_k_cache=extra_k_cache,
                extra_indices_in_kvcache=extra_indices_in_kvcache,
                extra_topk_length=extra_topk_length,
            )
        out, lse = attention(q.flatten(0, 1), keys, scale=scale, extra=extra, sinks=attn_sink)
    lse = _mark_empty_rows(lse).view(q.shape[:3])
    return out.view(*q.shape[:3], _VALUE_WIDTH), lse.transpose(1, 2).contiguous()


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attend to the rows of `kv` that `indices` lists. An index outside `kv` is skipped.

    Args:
        q: `[tokens, heads, width]`.
        kv: `[keys, 1, width]`.
        indices: `[tokens, 1, k]`, of which a token uses the first `topk_length`.

    Returns:
        `out`, `[tokens, heads, 512]`, then the largest logit and `lse`, each `[tokens, heads]`. A token without keys
        gets 0, -inf and +inf.
    """
    check_shape(_PREFILL, "q", q, "tokens", "heads", "width")
    check_shape(_PREFILL, "kv", kv, "keys", 1, q.shape[-1])
    check_shape(_PREFILL, "indices", indices, len(q), 1, "k")
    _check_value_width(_PREFILL, "d_v", d_v)
    cache = PagedCache(kv, _plain_format(_PREFILL, "kv", kv))  # Each key is a page.
    keys = Keys(cache, indices[:, 0], topk_length, physical=True)
    out, lse, max_logits = attention(q, keys, scale=sm_scale, sinks=attn_sink, return_max_logits=True)
    return out, max_logits, _mark_empty_rows(lse)


def _dense(
    q: Tensor, data: Tensor, table: Tensor | None, lengths: Tensor | None, scale: float, causal: bool, is_fp8: bool
) -> tuple[Tensor, ...]:
    requests, tokens, heads, width = q.shape
    check_shape(_DECODE, "k_cache", data, "pages", "page_size", "key_heads", "row")
    check_shape(_DECODE, "block_table", table, requests, "pages")
    check_shape(_DECODE, "cache_seqlens", lengths, requests)
    assert lengths is not None
    key_heads = data.shape[2]
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"{_DECODE}: k_cache has {key_heads} heads, which must divide the {heads} heads of q")
    cache_format = _decode_format("k_cache", data, width, is_fp8)

    # Queries that see all entries are placed after them, and given a length that ends before themselves.
    is_causal = causal or tokens == 1
    batch = Batch(even_row_offsets(requests, tokens, q.device), lengths, lengths_include_new=is_causal)
    row_lengths = None if is_causal else for_each_row(lengths, tokens)
    results = [
        attention(group, Keys(PagedCache(rows, cache_format, table), lengths=row_lengths), batch, scale=scale)
        for group, rows in zip(q.flatten(0, 1).chunk(key_heads, dim=1), data.unbind(2), strict=True)
    ]
    return results[0] if key_heads == 1 else tuple(torch.cat(parts, dim=1) for parts in zip(*results, strict=True))


def _slots(q: Tensor, is_fp8: bool, **named: Tensor | None) -> Keys:
    """Takes a cache, its indices and their lengths, in that order, under the names that errors should use."""
    (cache_name, data), (indices_name, indices), (lengths_name, lengths) = named.items()
    requests, tokens, _, width = q.shape
    check_shape(_DECODE, cache_name, data, "pages", "page_size", 1, "row")
    check_shape(_DECODE, indices_name, indices, requests, tokens, "k")
    assert data is not None and indices is not None
    if lengths is not None:
        check_shape(_DECODE, lengths_name, lengths, requests)
        lengths = for_each_row(lengths, tokens)
    cache = PagedCache(data, _decode_format(cache_name, data, width, is_fp8))
    return Keys(cache, indices.flatten(0, 1), lengths, physical=True)


def _decode_format(name: str, data: Tensor, width: int, is_fp8: bool) -> str:
    if not is_fp8:
        return _plain_format(_DECODE, name, data)
    if (width, data.shape[-1]) not in _FP8_FORMATS:
        raise ValueError(
            f"{_DECODE}: {name} has rows of {data.shape[-1]} and q is {width} wide, but is_fp8_kvcache needs "
            "656 bytes for a width of 576, or 584 for 512"
        )
    return _FP8_FORMATS[width, data.shape[-1]]


def _plain_format(call: str, name: str, data: Tensor) -> str:
    if data.dtype not in _PLAIN_FORMATS:
        hint = ", unless is_fp8_kvcache is set" if call == _DECODE else ""
        raise TypeError(f"{call}: {name} is {data.dtype}, but must be bfloat16 or float16{hint}")
    return _PLAIN_FORMATS[data.dtype]


def _check_value_width(call: str, name: str, width: int) -> None:
    if width != _VALUE_WIDTH:
        raise ValueError(f"{call}: {name} is {width}, but must be {_VALUE_WIDTH}")


def _refuse_without(needed: str, **arguments: Tensor | None) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{_DECODE}: {name} is given, but needs {needed}")


def _mark_empty_rows(lse: Tensor) -> Tensor:
    return lse.nan_to_num_(nan=nan, posinf=inf, neginf=inf)
