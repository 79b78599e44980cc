"""Top-k over the last axis of a tensor of any rank."""

from typing import Any, Literal

from sparsemla._frameworks.dispatch import operations
from sparsemla._registry import Results, operation
from sparsemla._types import Backend, Tensor


def _results(x: Tensor, k: int, **_: Any) -> Results:
    return [((*x.shape[:-1], k), dtype) for dtype in (x.dtype, "int32")]


@operation(results=_results)
def top_k(
    x: Tensor,
    k: int,
    *,
    row_k: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    largest: bool = True,
    order: Literal["value", "index"] = "value",
    out: tuple[Tensor, Tensor] | None = None,
    backend: Backend = "auto",
    workspace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `(values, indices)` of the `k` best entries of each row, exactly. Among equals the lowest column wins.

    NaN never competes, nor does a floating type's padding value: -inf, or +inf for the smallest. Unused places come
    last, with index -1 and the padding value. Indices are int32, or int64 if `out` has them so.

    Args:
        x: float32, bfloat16, float16, int32 or int64 `[..., columns]`.
        row_k: A smaller `k` for each row. A negative entry means `k`.
        starts: Each row's first competing column.
        ends: Where each row's competing columns end.
        largest: Whether the largest or the smallest values are the best.
        order: "value" puts the best first, and "index" sorts by column.
    """
    return operations().top_k(x, k, row_k, starts, ends, largest, order, out, backend, workspace)
