"""Combining partial results of attention."""

from typing import Any

from sparsemla._frameworks.dispatch import operations
from sparsemla._registry import Results, operation
from sparsemla._types import Backend, Tensor


def _results(outs: Tensor, **_: Any) -> Results:
    return [(outs.shape[1:], outs.dtype), (outs.shape[1:3], "float32")]


@operation(results=_results)
def merge_attention(
    outs: Tensor,
    lses: Tensor,
    *,
    sinks: Tensor | None = None,
    out: tuple[Tensor, Tensor] | None = None,
    backend: Backend = "auto",
    workspace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Combine results of `attention` over disjoint sets of keys into one `(out, lse)`.

    `outs` is `[parts, T, H, value_width]` and `lses` is `[parts, T, H]`. A part whose `lse` is -inf or +inf is ignored.
    """
    return operations().merge_attention(outs, lses, sinks, out, backend, workspace)
