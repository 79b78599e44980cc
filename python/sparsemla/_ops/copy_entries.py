"""Copying entries within a cache."""

from sparsemla._frameworks.dispatch import operations
from sparsemla._ops._results import CACHE_TENSORS_WITH_VALUES, holding
from sparsemla._registry import operation
from sparsemla._types import Backend, PagedCache, Tensor


@operation(updates=CACHE_TENSORS_WITH_VALUES)
def copy_entries(
    cache: PagedCache,
    sources: Tensor,
    destinations: Tensor,
    *,
    disjoint: bool = False,
    backend: Backend = "auto",
    workspace: Tensor | None = None,
) -> PagedCache:
    """Copy entries from slot to slot, bit for bit, and return the cache. With JAX arrays it is a new one.

    Every source is read before any destination is written. A pair with an invalid slot is skipped.

    Args:
        sources: `[n]`, the slots to read.
        destinations: `[n]`, the slots to write.
        disjoint: A promise that no slot is both. The call then takes one pass instead of two, and no workspace.
    """
    updated = operations().copy_entries(cache, sources, destinations, disjoint, backend, workspace)
    return cache if updated is None else holding(cache, updated)
