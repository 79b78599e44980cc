"""Writing pooled entries to a cache."""

from sparsemla._frameworks.dispatch import operations
from sparsemla._ops._results import CACHE_TENSORS, holding
from sparsemla._registry import operation
from sparsemla._types import Backend, Batch, Norm, PagedCache, Rotation, ScaleRule, Tensor


@operation(updates=(*CACHE_TENSORS, "tail"))
def append_pooled(
    cache: PagedCache,
    keys: Tensor,
    gates: Tensor | None,
    ape: Tensor | None,
    tail: Tensor,
    batch: Batch,
    *,
    max_drafts: int,
    tail_slots: Tensor | None = None,
    scale_rule: ScaleRule = "pow2",
    hadamard: bool = False,
    kpool: int | None = None,
    overlap: bool = False,
    norm: Norm | None = None,
    rotation: Rotation | None = None,
    backend: Backend = "auto",
    workspace: Tensor | None = None,
) -> tuple[PagedCache, Tensor]:
    """Store one entry for each pool that the new tokens complete, and return `(cache, tail)`, updated in place.

    An entry is the mean of its tokens' keys under the softmax of `gates + ape`, channel by channel.
    With JAX arrays both results are new objects.

    Args:
        keys: `[T, width]`. The width is the cache's, or with `overlap` twice that.
        gates: `[T, width]`, in the keys' type. None gives the plain mean.
        ape: float32 `[kpool, width]`, the gate's bias at each place in a pool, or None.
        tail: `[slots, 2, ring, width]` in the keys' type: recent keys and gates, at `position % ring`. Without
            gates it is `[slots, 1, ring, width]`.
        max_drafts: The most tokens of a request that a later call may take back, by smaller cache lengths. It is 0
            without speculative decoding. `ring` must be at least `kpool + max_drafts`, and `kpool` more with `overlap`.
        tail_slots: `[requests]`, each request's slot of `tail`. By default request `b` has slot `b`.
        scale_rule: As for `append`.
        hadamard: As for `append`.
        kpool: The tokens of a pool. Required without `ape`.
        overlap: A pool takes the second halves of its own tokens, and the first halves of the previous pool's.
        norm: Applied to the mean, once that is rounded to the keys' type.
        rotation: Applied next, at the position of the pool's first token.
    """
    updated = operations().append_pooled(
        cache, keys, gates, ape, tail, batch, max_drafts, tail_slots, scale_rule, hadamard, kpool, overlap, norm,
        rotation, backend, workspace,
    )  # fmt: skip
    return (cache, tail) if updated is None else (holding(cache, updated), updated[-1])
