"""What several operations' results are made of."""

from dataclasses import replace
from typing import Any

from sparsemla import _native
from sparsemla._registry import Results
from sparsemla._types import PagedCache, Tensor, Verified

CACHE_TENSORS = ("cache.data", "cache.scales")
CACHE_TENSORS_WITH_VALUES = (*CACHE_TENSORS, "cache.values")


def extent(tensor: Tensor | None, axis: int) -> Any:
    """The size of an axis, or 0 if there is none."""
    return tensor.shape[axis] if tensor is not None and axis < tensor.ndim else 0


def entry_widths(cache: PagedCache) -> tuple[int, int]:
    """Return the channels of an entry, and how many of them are attention's value; or those of a key and its value."""
    if cache.values is not None:
        return extent(cache.data, 3), extent(cache.values, 3)
    dtype = str(cache.data.dtype).removeprefix("torch.")
    return _native.entry_widths(cache.format, dtype, int(cache.data.shape[-1]), cache.scales is not None)


def expanded_columns(pools: int, kpool: int, always_select_tail: bool) -> int:
    return pools * kpool + (kpool - 1 if always_select_tail else 0)


def leading_axes(q: Tensor, groups: int | None) -> tuple[Any, ...]:
    """Those of the indexer's results."""
    return (extent(q, 0),) if groups is None else (extent(q, 0), groups)


def selection(rows: tuple[Any, ...], columns: int, k: int) -> Results:
    return [((*rows, columns), "int32"), (rows, "int32"), ((*rows, k), "float32")]


def logprobs_results(rows: tuple[Any, ...], top: int | None) -> Results:
    if top is None:
        return []
    return [(rows, "float32"), (rows, "int32"), ((*rows, top), "float32"), ((*rows, top), "int32")]


def spread_logprobs(out: Any) -> Any:
    """`out=` as one tensor for each result, if its last entry is a `Logprobs` or the None that stands for none."""
    if isinstance(out, Verified) and out.logprobs is None:
        return out[:-1]
    if isinstance(out, (tuple, list)) and out and isinstance(out[-1], tuple):
        return (*out[:-1], *out[-1])
    return out


def holding(cache: PagedCache, updated: list[Tensor]) -> PagedCache:
    """The cache with the JAX arrays that have taken the place of its own."""
    if cache.values is not None:
        return replace(cache, data=updated[0], values=updated[1])
    return replace(cache, data=updated[0], scales=None if cache.scales is None else updated[1])
