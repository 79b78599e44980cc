"""Writing pooled index keys to a cache."""

from sparsemla._frameworks.dispatch import operations
from sparsemla._ops._results import CACHE_TENSORS, holding
from sparsemla._registry import operation
from sparsemla._types import Backend, Batch, PagedCache, ScaleRule, Tensor


@operation(updates=(*CACHE_TENSORS, "tail"))
def append_pooled(
    cache: PagedCache,
    keys: Tensor,
    gates: Tensor,
    ape: Tensor,
    tail: Tensor,
    batch: Batch,
    *,
    max_drafts: int,
    tail_slots: Tensor | None = None,
    scale_rule: ScaleRule = "pow2",
    hadamard: bool = False,
    backend: Backend = "auto",
    workspace: Tensor | None = None,
) -> tuple[PagedCache, Tensor]:
    """Store one index key for each pool that the new tokens complete, and return `(cache, tail)`, updated in place.

    A pool's key is the mean of its tokens' keys under the softmax of `gates + ape`, channel by channel.
    With JAX arrays both results are new objects.

    Args:
        keys: `[T, width]`.
        gates: `[T, width]`, in the keys' type.
        ape: float32 `[kpool, width]`, the gate's bias at each place in a pool.
        tail: `[slots, 2, ring, width]` in the keys' type: recent keys and gates, at `position % ring`.
        max_drafts: The most tokens of a request that a later call may take back, by smaller cache lengths. It is 0
            without speculative decoding. `ring` must be at least `kpool + max_drafts`.
        tail_slots: `[requests]`, each request's slot of `tail`. By default request `b` has slot `b`.
        scale_rule: As for `append`.
        hadamard: As for `append`.
    """
    updated = operations().append_pooled(
        cache, keys, gates, ape, tail, batch, max_drafts, tail_slots, scale_rule, hadamard, backend, workspace
    )
    return (cache, tail) if updated is None else (holding(cache, updated), updated[-1])
