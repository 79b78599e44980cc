"""Writing rows to a cache."""

from sparsemla._frameworks.dispatch import operations
from sparsemla._ops._results import CACHE_TENSORS_WITH_VALUES, holding
from sparsemla._registry import operation
from sparsemla._types import Backend, Batch, Norm, PagedCache, Rotation, ScaleRule, Tensor


@operation(updates=CACHE_TENSORS_WITH_VALUES)
def append(
    cache: PagedCache,
    rows: Tensor | tuple[Tensor, Tensor],
    batch: Batch | None = None,
    *,
    slots: Tensor | None = None,
    norm: Norm | None = None,
    rotation: Rotation | None = None,
    scale_rule: ScaleRule = "pow2",
    hadamard: bool = False,
    backend: Backend = "auto",
    workspace: Tensor | None = None,
) -> PagedCache:
    """Store rows in the cache's format, in place, and return the cache. With JAX arrays it is a new one.

    An "fp8" cache must have a `scale`, and with values a `value_scale`. Every FP8 format stores an infinity as NaN.

    Args:
        rows: float32, bfloat16 or float16 `[T, width]`, or the pair `(latent, rope)`. For a cache with values,
            the pair `(keys, values)` of `[T, G, width]` and `[T, G, value_width]`.
        batch: Gives each row its position. Not needed with `slots`.
        slots: `[T]`, where to write each row instead. A negative slot is skipped.
        norm: Applied first. From there on the row stays in float32 until it is encoded. Of keys and values,
            it applies to each key.
        rotation: Applied next, likewise.
        scale_rule: "pow2" rounds each scale up to a power of two, and "amax" leaves it.
        hadamard: Apply the Walsh-Hadamard transform last. For index keys only.
    """
    updated = operations().append(cache, rows, batch, slots, norm, rotation, scale_rule, hadamard, backend, workspace)
    return cache if updated is None else holding(cache, updated)
