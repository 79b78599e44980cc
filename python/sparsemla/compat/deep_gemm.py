"""The indexer calls of DeepGEMM 2.6, for FP8 input.

Every result is clean, whatever `clean_logits` says: a column outside its row's range holds -inf.
"""

from math import inf

import torch
from torch import Tensor

from sparsemla import Batch, PagedCache, index_scores
from sparsemla.compat._arguments import check_shape, even_row_offsets

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
]

_RAGGED = "fp8_mqa_logits"
_PAGED = "fp8_paged_mqa_logits"
_FAST_PAGE_MULTIPLE = 64
_ROW_ALIGNMENT = 256  # In columns. Kernels that read DeepGEMM's logits may count on aligned rows.


def get_num_sms() -> int:
    """Return the number of multiprocessors of the current GPU, or 1 without a GPU."""
    if not torch.cuda.is_available():
        return 1
    return torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Return int32 zeros in the shape of DeepGEMM's schedule, `[num_sms + 1, 2]`. No call reads them."""
    _refuse_indices("get_paged_mqa_logits_metadata", indices)
    return context_lens.new_zeros((num_sms + 1, 2), dtype=torch.int32)


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """Return float32 `[tokens, keys]`: each token's index scores for the keys from its start up to its end.

    Args:
        q: e4m3 `[tokens, heads, width]`.
        kv: e4m3 keys `[keys, width]` and their float32 scales `[keys]`.
        weights: float32 `[tokens, heads]`.
        max_seqlen_k: If positive, the result has this many columns, and each row begins with its first key.
    """
    check_shape(_RAGGED, "q", q, "tokens", "heads", "width")
    keys, scales = _pair(_RAGGED, "kv", kv)
    check_shape(_RAGGED, "kv[0]", keys, "keys", q.shape[-1])
    check_shape(_RAGGED, "kv[1]", scales, len(keys))
    check_shape(_RAGGED, "cu_seq_len_k_start", cu_seq_len_k_start, len(q))
    check_shape(_RAGGED, "cu_seq_len_k_end", cu_seq_len_k_end, len(q))
    _check_count(_RAGGED, "max_seqlen_k", max_seqlen_k)
    count = len(keys)
    logits = _new_logits(q, count + max_seqlen_k, written=count)

    # The keys are read in place as one page that suits the fastest kernel, and a second with the few left over.
    page_table = torch.zeros((1, 1), dtype=torch.int32, device=q.device)
    batch = Batch(even_row_offsets(1, len(q), q.device), page_table.new_full((1,), count))
    cut = count - count % _FAST_PAGE_MULTIPLE
    for first, last in ((0, cut), (cut, count)):
        if first < last:
            page = PagedCache(keys[None, first:last], "index_fp8", page_table, scales=scales[None, first:last])
            starts, ends = (x.clamp(min=0) - first if first else x for x in (cu_seq_len_k_start, cu_seq_len_k_end))
            index_scores(q, weights, page, batch, causal=False, starts=starts, ends=ends, out=logits[:, first:last])
    if max_seqlen_k == 0:
        return logits
    windows = logits.unfold(1, max_seqlen_k, 1)
    return windows[torch.arange(len(q), device=q.device), cu_seq_len_k_start.clamp(0, count)]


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
    """Return float32 `[requests * tokens, max_context_len]`: index scores over a paged cache.

    Args:
        q: e4m3 `[requests, tokens, heads, width]`.
        kv_cache: `[pages, page_size, 1, width + 4]` in the format "index_fp8".
        weights: float32 `[requests * tokens, heads]`.
        context_lens: `[requests, tokens]`, how many keys each token scores. As in earlier versions of DeepGEMM it may
            be `[requests]`: the count for a request's last token, with one less for each token before.
    """
    _refuse_indices(_PAGED, indices)
    check_shape(_PAGED, "q", q, "requests", "tokens", "heads", "width")
    requests, tokens, _, width = q.shape
    check_shape(_PAGED, "kv_cache", kv_cache, "pages", "page_size", 1, width + 4)
    check_shape(_PAGED, "block_table", block_table, requests, "pages")
    is_per_request = isinstance(context_lens, Tensor) and context_lens.ndim == 1
    check_shape(_PAGED, "context_lens", context_lens, *((requests,) if is_per_request else (requests, tokens)))
    _check_count(_PAGED, "max_context_len", max_context_len)

    offsets, ends = even_row_offsets(requests, tokens, q.device), None
    if is_per_request or tokens == 1:
        batch = Batch(offsets, context_lens.flatten(), lengths_include_new=True)
    else:
        batch, ends = Batch(offsets, context_lens.amax(dim=1)), context_lens.flatten()
    page_size, rows = kv_cache.shape[1], q.flatten(0, 1)
    page_table = block_table[:, : _divide_up(max_context_len, page_size)]
    capacity = page_table.shape[1] * page_size
    logits = _new_logits(rows, max(capacity, max_context_len), written=capacity)
    cache = PagedCache(kv_cache, "index_fp8", page_table)
    index_scores(rows, weights, cache, batch, ends=ends, out=logits[:, :capacity])
    return logits[:, :max_context_len]


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`fp8_mqa_logits` for `q = (e4m3 queries, None)`, rounded to `logits_dtype`."""
    queries = _fp8_queries("fp8_fp4_mqa_logits", q, logits_dtype)
    logits = fp8_mqa_logits(queries, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits, max_seqlen_k)
    return logits.to(logits_dtype)


def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """`fp8_paged_mqa_logits` for `q = (e4m3 queries, None)`, rounded to `logits_dtype`."""
    queries = _fp8_queries("fp8_fp4_paged_mqa_logits", q, logits_dtype)
    logits = fp8_paged_mqa_logits(
        queries, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, clean_logits, indices
    )
    return logits.to(logits_dtype)


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)


def _new_logits(rows: Tensor, columns: int, written: int) -> Tensor:
    stride = _divide_up(columns, _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    logits = rows.new_empty((len(rows), stride), dtype=torch.float32)[:, :columns]
    if written < columns:
        logits[:, written:].fill_(-inf)
    return logits


def _pair(call: str, name: str, value: object) -> tuple[Tensor, Tensor]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{call}: {name} is of type {type(value).__name__}, but must be a pair (values, scales)")
    return value[0], value[1]


def _fp8_queries(call: str, q: object, logits_dtype: torch.dtype) -> Tensor:
    values, scales = _pair(call, "q", q)
    if scales is not None:
        raise ValueError(f"{call}: q[1] holds FP4 scales, but only FP8 is supported, for which it is None")
    if logits_dtype not in (torch.float32, torch.bfloat16):
        raise TypeError(f"{call}: logits_dtype is {logits_dtype}, but must be float32 or bfloat16")
    return values


def _check_count(call: str, name: str, count: int) -> None:
    if count < 0:
        raise ValueError(f"{call}: {name} is {count}, but must be 0 or more")


def _refuse_indices(call: str, indices: Tensor | None) -> None:
    if indices is not None:
        raise ValueError(f"{call}: indices is given, but must be None, as in DeepGEMM on Hopper")
