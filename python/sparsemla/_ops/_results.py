"""What several operations' results are made of."""

from dataclasses import replace
from typing import Any

from sparsemla import _native
from sparsemla._registry import Results
from sparsemla._types import PagedCache, Tensor

CACHE_TENSORS = ("cache.data", "cache.scales")


def extent(tensor: Tensor | None, axis: int) -> Any:
    """The size of an axis, or 0 if there is none."""
    return tensor.shape[axis] if tensor is not None and axis < tensor.ndim else 0


def entry_widths(cache: PagedCache) -> tuple[int, int]:
    """Return the channels of an entry, and how many of them are attention's value."""
    dtype = str(cache.data.dtype).removeprefix("torch.")
    return _native.entry_widths(cache.format, dtype, int(cache.data.shape[-1]), cache.scales is not None)


def expanded_columns(pools: int, kpool: int, always_select_tail: bool) -> int:
    return pools * kpool + (kpool - 1 if always_select_tail else 0)


def selection(rows: int, columns: int, k: int) -> Results:
    return [((rows, columns), "int32"), ((rows,), "int32"), ((rows, k), "float32")]


def holding(cache: PagedCache, updated: list[Tensor]) -> PagedCache:
    """The cache with the JAX arrays that have taken the place of its own."""
    return replace(cache, data=updated[0], scales=None if cache.scales is None else updated[1])
