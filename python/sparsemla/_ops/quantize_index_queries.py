"""Preparing the indexer's queries."""

from typing import Any

from sparsemla._frameworks.dispatch import operations
from sparsemla._registry import Results, operation
from sparsemla._types import Backend, Batch, Norm, Rotation, ScaleRule, Tensor


def _results(q: Tensor, **_: Any) -> Results:
    return [(q.shape, "float8_e4m3fn"), (q.shape[:2], "float32")]


@operation(results=_results)
def quantize_index_queries(
    q: Tensor,
    weights: Tensor,
    batch: Batch | None = None,
    *,
    norm: Norm | None = None,
    rotation: Rotation | None = None,
    weight_scale: float = 1.0,
    scale_rule: ScaleRule = "pow2",
    hadamard: bool = False,
    out: tuple[Tensor, Tensor] | None = None,
    backend: Backend = "auto",
    workspace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `q` (`[T, heads, width]`) as e4m3, and `weights` (`[T, heads]`) times each head's scale as float32.

    `norm`, `rotation`, `scale_rule` and `hadamard` are as for `append`, and `hadamard` must match whatever wrote the
    cache.

    Args:
        batch: Gives each row its position, if the rotation has none.
        weight_scale: One more factor of the weights that are returned.
    """
    return operations().quantize_index_queries(
        q, weights, batch, norm, rotation, weight_scale, scale_rule, hadamard, out, backend, workspace
    )
