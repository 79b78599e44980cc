"""From pools to the positions of their tokens."""

from typing import Any

from sparsemla._frameworks.dispatch import operations
from sparsemla._ops._results import expanded_columns, extent
from sparsemla._registry import Results, operation
from sparsemla._types import Backend, Batch, Tensor


def _results(pool_ids: Tensor, kpool: int, always_select_tail: bool, **_: Any) -> Results:
    return [((extent(pool_ids, 0), expanded_columns(extent(pool_ids, 1), kpool, always_select_tail)), "int32")]


@operation(results=_results)
def expand_pools(
    pool_ids: Tensor,
    batch: Batch,
    kpool: int,
    *,
    always_select_tail: bool = False,
    packed: bool = False,
    out: Tensor | None = None,
    backend: Backend = "auto",
    workspace: Tensor | None = None,
) -> Tensor:
    """Turn `[T, n]` pool ids into the int32 `[T, n * kpool]` positions of their tokens. A negative id gives -1.

    Args:
        always_select_tail: Add `kpool - 1` columns for the visible tokens after the last complete pool.
        packed: Move the valid entries of each row to its front.
    """
    return operations().expand_pools(pool_ids, batch, kpool, always_select_tail, packed, out, backend, workspace)
