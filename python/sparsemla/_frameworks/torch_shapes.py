"""The shape and type of each operation's results, from sizes that may be symbolic.

Each function has the name of its operation, and takes those of its arguments that matter. Wrong arguments are
reported when the operator runs.
"""

from typing import Any

import torch

from sparsemla._types import PagedCache

Results = list[tuple[tuple[Any, ...], torch.dtype]]

_VALUE_WIDTH = 512
_PACKED_WIDTHS = {"deepseek_v32": 576, "glm5_nope": 512, "deepseek_v4": 512}
_SCALE_BYTES = 4


def _size(tensor: torch.Tensor | None, axis: int) -> Any:
    return tensor.shape[axis] if tensor is not None and axis < tensor.ndim else 0


def _expanded(pools: int, kpool: int, always_select_tail: bool) -> int:
    return pools * kpool + (kpool - 1 if always_select_tail else 0)


def _selection(rows: int, columns: int, k: int) -> Results:
    return [((rows, columns), torch.int32), ((rows,), torch.int32), ((rows, k), torch.float32)]


def gather(cache: PagedCache, slots: torch.Tensor, **_: Any) -> Results:
    width = _PACKED_WIDTHS.get(cache.format, cache.data.shape[-1])
    if cache.format == "index_fp8" and cache.scales is None:
        width = width - _SCALE_BYTES
    return [((_size(slots, 0), width), torch.float32)]


def quantize_index_queries(q: torch.Tensor, **_: Any) -> Results:
    return [(q.shape, torch.float8_e4m3fn), (q.shape[:2], torch.float32)]


def index_scores(q: torch.Tensor, cache: PagedCache, **_: Any) -> Results:
    return [((_size(q, 0), _size(cache.page_table, 1) * _size(cache.data, 1)), torch.float32)]


def select(
    q: torch.Tensor, k: int, kpool: int, expand: bool, always_select_tail: bool, return_scores: bool, **_: Any
) -> Results:
    columns = _expanded(k, kpool, always_select_tail) if expand else k
    return _selection(_size(q, 0), columns, k)[: 3 if return_scores else 2]


def expand_pools(pool_ids: torch.Tensor, kpool: int, always_select_tail: bool, **_: Any) -> Results:
    return [((_size(pool_ids, 0), _expanded(_size(pool_ids, 1), kpool, always_select_tail)), torch.int32)]


def merge_top_k(scores: torch.Tensor, k: int, **_: Any) -> Results:
    return _selection(_size(scores, 1), k, k)


def attention(q: Any, return_max_logits: bool, **_: Any) -> Results:
    latent = q[0] if isinstance(q, tuple) else q
    heads = (_size(latent, 0), _size(latent, 1))
    return [((*heads, _VALUE_WIDTH), latent.dtype)] + [(heads, torch.float32)] * (2 if return_max_logits else 1)


def merge_attention(outs: torch.Tensor, **_: Any) -> Results:
    heads = (_size(outs, 1), _size(outs, 2))
    return [((*heads, _VALUE_WIDTH), outs.dtype), (heads, torch.float32)]


def top_k(x: torch.Tensor, k: int, **_: Any) -> Results:
    return [((*x.shape[:-1], k), dtype) for dtype in (x.dtype, torch.int32)]


def sample(logits: torch.Tensor, **_: Any) -> Results:
    return [(logits.shape[:-1], dtype) for dtype in (torch.int32, torch.bool)]
