"""Reading entries of a cache."""

from typing import Any

from sparsemla._frameworks.dispatch import operations
from sparsemla._ops._results import entry_widths, extent
from sparsemla._registry import Results, operation
from sparsemla._types import Backend, PagedCache, Tensor


def _results(cache: PagedCache, slots: Tensor, **_: Any) -> Results:
    width, value_width = entry_widths(cache)
    if cache.values is not None:
        return [((extent(slots, 0), extent(cache.data, 2), channels), "float32") for channels in (width, value_width)]
    return [((extent(slots, 0), width), "float32")]


@operation(results=_results)
def gather(
    cache: PagedCache,
    slots: Tensor,
    *,
    out: Tensor | tuple[Tensor, Tensor] | None = None,
    backend: Backend = "auto",
    workspace: Tensor | None = None,
) -> Tensor:
    """Return the entries in `slots` (`[n]`) as float32 `[n, width]`, with zeros for an invalid slot.

    A cache with values gives the pair `(keys, values)`, of `[n, G, width]` and `[n, G, value_width]`.
    """
    return operations().gather(cache, slots, out, backend, workspace)
