"""The norm and the rotation of attention's queries and results."""

from typing import Any

from sparsemla._frameworks.dispatch import operations
from sparsemla._registry import Results, operation
from sparsemla._types import Backend, Batch, Norm, Rotation, Tensor


def _results(x: Tensor, **_: Any) -> Results:
    return [(x.shape, x.dtype)]


@operation(results=_results)
def norm_rope(
    x: Tensor,
    batch: Batch | None = None,
    *,
    norm: Norm | None = None,
    rotation: Rotation | None = None,
    out: Tensor | None = None,
    backend: Backend = "auto",
    workspace: Tensor | None = None,
) -> Tensor:
    """Apply a norm, a rotation or both to each head, in that order and in float32, and round once to `x`'s type.

    Args:
        x: float32, bfloat16 or float16 `[T, heads, width]` or `[T, width]`.
        batch: Gives each row its position, if the rotation has none.
        out: May be `x` itself. The call then touches only the channels that change.
    """
    return operations().norm_rope(x, batch, norm, rotation, out, backend, workspace)
