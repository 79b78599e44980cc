"""The indexer calls of DeepGEMM, as vLLM 0.36 and SGLang 1.0 make them, for FP8 and MXFP4 input.

Every result is clean, whatever `clean_logits` says: a column outside its row's range holds -inf.
"""

import functools
from collections.abc import Callable
from math import inf
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemla import Batch, Format, PagedCache, index_scores
from sparsemla._formats import find_layout
from sparsemla.compat import _mxfp4
from sparsemla.compat._arguments import check_shape, even_row_offsets

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_mqa_logits_legacy",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_mqa_logits_metadata",
    "get_mqa_logits_metadata_legacy",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
]

_FAST_PAGE_MULTIPLE = 64
_ROW_ALIGNMENT = 1024  # In bytes. Kernels that read DeepGEMM's logits count on aligned rows.
_TEMPORARY_BYTES = 256 << 20

_Scorer = Callable[..., Tensor]


class _Queries(NamedTuple):
    """e4m3 values without scales, or MXFP4 ones with. The keys are of the same kind."""

    values: Tensor
    scales: Tensor | None

    @property
    def key_format(self) -> Format:
        return "index_fp8" if self.scales is None else "index_fp4"

    def map(self, function: Callable[[Tensor], Tensor]) -> "_Queries":
        return _Queries(function(self.values), None if self.scales is None else function(self.scales))

    def score(self, weights: Tensor, cache: PagedCache, batch: Batch, **options: Any) -> None:
        if self.scales is None:
            index_scores(self.values, weights, cache, batch, **options)
        else:
            _mxfp4.score(self.values, self.scales, weights, cache, batch, **options)


def get_num_sms() -> int:
    """Return the number of multiprocessors of the current GPU, or 1 without a GPU."""
    if not torch.cuda.is_available():
        return 1
    return torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Return int32 zeros in the shape of DeepGEMM's schedule, `[num_sms + 1, 2]`. No call reads them."""
    return context_lens.new_zeros((num_sms + 1, 2), dtype=torch.int32)


def get_mqa_logits_metadata(
    cu_seq_len_k_start: Tensor, cu_seq_len_k_end: Tensor, num_kv_tokens: int, num_heads: int
) -> Tensor:
    """Return an empty schedule for `fp8_fp4_mqa_logits`, which divides its own work."""
    return cu_seq_len_k_start.new_empty(0, dtype=torch.int32)


def _also_with_clean_logits(position: int) -> Callable[[_Scorer], _Scorer]:
    """Take SGLang's form of a call too, which has the bool `clean_logits` where vLLM's has a count or a dtype."""

    def decorate(score: _Scorer) -> _Scorer:
        @functools.wraps(score)
        def either_form(*args: Any, clean_logits: bool = True, **kwargs: Any) -> Tensor:
            if len(args) > position and isinstance(args[position], bool):
                args = args[:position] + args[position + 1 :]
            return score(*args, **kwargs)

        return either_form

    return decorate


@_also_with_clean_logits(position=5)
def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None] | Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype | None = None,
    schedule_meta: Tensor | None = None,
) -> Tensor:
    """Return `[tokens, max_seqlen_k]`: each token's index scores for the keys from its start up to its end.

    Args:
        q: e4m3 `[tokens, heads, width]`, alone or paired with None. Or MXFP4: int8 `[tokens, heads, 64]`, paired
            with int32 `[tokens, heads]`, each of which packs four e8m0 scales.
        kv: e4m3 keys `[keys, width]` and their float32 scales `[keys]`. Or MXFP4: int8 `[keys, 64]` and int32 `[keys]`.
        weights: float32 or bfloat16 `[tokens, heads]`.
        max_seqlen_k: Each row begins with its first key. With 0, the result is `[tokens, keys]` and is not shifted.
        logits_dtype: By default float32, or for MXFP4 the type of `weights`.
    """
    call = "fp8_fp4_mqa_logits"
    queries = _queries(call, q, "tokens")
    q = queries.values
    if not isinstance(kv, tuple | list) or len(kv) != 2:
        raise TypeError(f"{call}: kv is of type {type(kv).__name__}, but must be a pair (values, scales)")
    keys, scales = kv
    check_shape(call, "kv[0]", keys, "keys", q.shape[-1])
    check_shape(call, "kv[1]", scales, len(keys))
    if queries.scales is not None:
        _mxfp4.check_types(call, "kv", keys, scales)
        keys, scales = keys.view(torch.uint8), _mxfp4.scale_bytes(scales)
    elif scales.dtype != torch.float32:
        raise TypeError(f"{call}: kv[1] is {scales.dtype}, but must be float32: MX scales need MXFP4 queries")
    check_shape(call, "weights", weights, *q.shape[:2])
    logits_dtype = _logits_type(call, logits_dtype, queries, weights)
    check_shape(call, "cu_seq_len_k_start", cu_seq_len_k_start, len(q))
    check_shape(call, "cu_seq_len_k_end", cu_seq_len_k_end, len(q))
    _check_count(call, "max_seqlen_k", max_seqlen_k)
    per_token = (weights.float(), cu_seq_len_k_start, cu_seq_len_k_end)
    if max_seqlen_k == 0:
        return _rounded(_ragged_scores(keys, scales, 0, queries, *per_token), logits_dtype)

    # Callers budget for the result alone, so the wider matrix that it is cut from is made a few rows at a time.
    stride = _row_stride(max_seqlen_k, logits_dtype)
    logits = q.new_empty((len(q), stride), dtype=logits_dtype)
    step = max(_TEMPORARY_BYTES // (4 * (len(keys) + stride)), 1)
    for first in range(0, len(q), step):
        span = slice(first, first + step)
        some_queries = queries.map(itemgetter(span))
        windows = _ragged_scores(keys, scales, stride, some_queries, *(x[span] for x in per_token)).unfold(1, stride, 1)
        starts = cu_seq_len_k_start[span].clamp(0, len(keys))
        logits[span] = windows[torch.arange(len(starts), device=q.device), starts]
    return logits[:, :max_seqlen_k]


@_also_with_clean_logits(position=7)
def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, Tensor | None] | Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    logits_dtype: torch.dtype | None = None,
    indices: Tensor | None = None,
) -> Tensor:
    """Return `[requests * tokens, max_context_len]`: index scores over a paged cache.

    Args:
        q: e4m3 `[requests, tokens, heads, width]`, alone or paired with None. Or MXFP4: int8
            `[requests, tokens, heads, 64]`, paired with int32 `[requests, tokens, heads]`.
        kv_cache: `[pages, page_size, 1, width + 4]` in the format "index_fp8", or for MXFP4 `[pages, page_size, 1, 68]`
            in "index_fp4".
        weights: float32 or bfloat16 `[requests * tokens, heads]`.
        context_lens: `[requests, tokens]`, how many keys each token scores. It may be `[requests]`: the count for a
            request's last token, with one less for each token before.
        logits_dtype: By default float32, or for MXFP4 the type of `weights`.
        indices: `[requests]`, equal for neighbours that have the same pages. It changes no score.
    """
    call = "fp8_fp4_paged_mqa_logits"
    queries = _queries(call, q, "requests", "tokens" if indices is None else 1)
    requests, tokens, heads, key_bytes = queries.values.shape
    row_bytes = key_bytes + find_layout(queries.key_format).scales.bytes
    check_shape(call, "kv_cache", kv_cache, "pages", "page_size", 1, row_bytes)
    check_shape(call, "weights", weights, requests * tokens, heads)
    logits_dtype = _logits_type(call, logits_dtype, queries, weights)
    check_shape(call, "block_table", block_table, requests, "pages")
    is_per_request = isinstance(context_lens, Tensor) and context_lens.ndim == 1
    check_shape(call, "context_lens", context_lens, *((requests,) if is_per_request else (requests, tokens)))
    if indices is not None:
        check_shape(call, "indices", indices, requests)
    _check_count(call, "max_context_len", max_context_len)

    offsets, ends = even_row_offsets(requests, tokens, queries.values.device), None
    if is_per_request or tokens == 1:
        batch = Batch(offsets, context_lens.flatten(), lengths_include_new=True)
    else:
        batch, ends = Batch(offsets, context_lens.amax(dim=1)), context_lens.flatten()
    page_size, rows = kv_cache.shape[1], queries.map(lambda x: x.flatten(0, 1))
    page_table = block_table[:, : _divide_up(max_context_len, page_size)]
    capacity = page_table.shape[1] * page_size
    logits = _new_logits(rows.values, max(capacity, max_context_len), written=capacity)
    cache = PagedCache(kv_cache, rows.key_format, page_table)
    rows.score(weights.float(), cache, batch, ends=ends, out=logits[:, :capacity])
    return _rounded(logits[:, :max_context_len], logits_dtype)


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """`fp8_fp4_mqa_logits` with float32 logits."""
    return fp8_fp4_mqa_logits(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k, torch.float32)


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """`fp8_fp4_paged_mqa_logits` with float32 logits."""
    return fp8_fp4_paged_mqa_logits(
        q, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, torch.float32, indices
    )


# SGLang's names for the form with `clean_logits`.
fp8_fp4_mqa_logits_legacy = fp8_fp4_mqa_logits
get_mqa_logits_metadata_legacy = get_mqa_logits_metadata


def _ragged_scores(
    keys: Tensor, scales: Tensor, padding: int, queries: _Queries, weights: Tensor, starts: Tensor, ends: Tensor
) -> Tensor:
    """Float32 `[tokens, keys + padding]`."""
    q, count = queries.values, len(keys)
    logits = _new_logits(q, count + padding, written=count)
    # The keys are read in place as one page that suits the fastest kernel, and a second with the few left over.
    page_table = torch.zeros((1, 1), dtype=torch.int32, device=q.device)
    batch = Batch(even_row_offsets(1, len(q), q.device), page_table.new_full((1,), count))
    cut = count - count % _FAST_PAGE_MULTIPLE
    for first, last in ((0, cut), (cut, count)):
        if first < last:
            page = PagedCache(keys[None, first:last], queries.key_format, page_table, scales=scales[None, first:last])
            low, high = (x.clamp(min=0) - first if first else x for x in (starts, ends))
            queries.score(weights, page, batch, causal=False, starts=low, ends=high, out=logits[:, first:last])
    return logits


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)


def _row_stride(columns: int, dtype: torch.dtype) -> int:
    return _divide_up(columns * dtype.itemsize, _ROW_ALIGNMENT) * _ROW_ALIGNMENT // dtype.itemsize


def _new_logits(rows: Tensor, columns: int, written: int, dtype: torch.dtype = torch.float32) -> Tensor:
    logits = rows.new_empty((len(rows), _row_stride(columns, dtype)), dtype=dtype)[:, :columns]
    if written < columns:
        logits[:, written:].fill_(-inf)
    return logits


def _rounded(logits: Tensor, dtype: torch.dtype) -> Tensor:
    columns = logits.shape[1]
    return logits if dtype == logits.dtype else _new_logits(logits, columns, columns, dtype).copy_(logits)


def _queries(call: str, q: Any, *leading_axes: int | str) -> _Queries:
    values, scales = q if isinstance(q, tuple | list) and len(q) == 2 else (q, None)
    check_shape(call, "q", values, *leading_axes, "heads", "width")
    if scales is not None:
        if values.dtype == torch.float8_e4m3fn:
            raise ValueError(
                f"{call}: q[1] holds MXFP8 scales, but only FP8, for which it is None, and MXFP4 are supported"
            )
        check_shape(call, "q[0]", values, *values.shape[:-1], _mxfp4.KEY_BYTES)
        check_shape(call, "q[1]", scales, *values.shape[:-1])
        _mxfp4.check_types(call, "q", values, scales)
    return _Queries(values, scales)


def _logits_type(call: str, logits_dtype: torch.dtype | None, queries: _Queries, weights: Tensor) -> torch.dtype:
    if logits_dtype is None:
        # SGLang names no type where it passes MXFP4 with bf16 weights, and expects bf16.
        return torch.bfloat16 if queries.scales is not None and weights.dtype == torch.bfloat16 else torch.float32
    if logits_dtype is not torch.float32 and logits_dtype is not torch.bfloat16:
        raise TypeError(f"{call}: logits_dtype is {logits_dtype}, but must be float32 or bfloat16")
    return logits_dtype


def _check_count(call: str, name: str, count: int) -> None:
    if count < 0:
        raise ValueError(f"{call}: {name} is {count}, but must be 0 or more")
