"""Operations that write, read and check caches."""

from dataclasses import replace

from sparsemla import _native
from sparsemla._frameworks.dispatch import operations
from sparsemla._types import Batch, Keys, PagedCache, Tensor


def _holding(cache: PagedCache, updated: list[Tensor]) -> PagedCache:
    """The cache with the JAX arrays that have taken the place of its own."""
    return replace(cache, data=updated[0], scales=None if cache.scales is None else updated[1])


def append(
    cache: PagedCache,
    rows: Tensor,
    batch: Batch | None = None,
    *,
    slots: Tensor | None = None,
    scale_rule: str = "pow2",
    hadamard: bool = False,
    backend: str = "auto",
    workspace: Tensor | None = None,
) -> PagedCache:
    """Store rows in the cache's format, in place, and return the cache. With JAX arrays it is a new one.

    An "fp8" cache must have a `scale`. Every FP8 format stores an infinity as NaN.

    Args:
        rows: float32, bfloat16 or float16 `[T, width]`.
        batch: Gives each row its position. Not needed with `slots`.
        slots: `[T]`, where to write each row instead. A negative slot is skipped.
        scale_rule: "pow2" rounds each scale up to a power of two, and "amax" leaves it.
        hadamard: Apply the Walsh-Hadamard transform first. For index keys only.
    """
    updated = operations().append(cache, rows, batch, slots, scale_rule, hadamard, backend, workspace)
    return cache if updated is None else _holding(cache, updated)


def gather(
    cache: PagedCache,
    slots: Tensor,
    *,
    out: Tensor | None = None,
    backend: str = "auto",
    workspace: Tensor | None = None,
) -> Tensor:
    """Return the entries in `slots` (`[n]`) as float32 `[n, width]`, with zeros for an invalid slot."""
    return operations().gather(cache, slots, out, backend, workspace)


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
    scale_rule: str = "pow2",
    hadamard: bool = False,
    backend: str = "auto",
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
    return (cache, tail) if updated is None else (_holding(cache, updated), updated[-1])


def validate(
    batch: Batch | None,
    cache: PagedCache | Keys,
    *,
    kpool: int = 1,
    require_pages: bool = False,
    slots: Tensor | None = None,
    tail: Tensor | None = None,
    tail_slots: Tensor | None = None,
    parents: Tensor | None = None,
    backend: str = "auto",
) -> None:
    """Raise `ValueError` for a wrong value in any of the integer tensors given. The one call that waits for the device.

    Args:
        batch: May be None if there are only slots to check.
        cache: With `Keys`, its indices and lengths are checked too.
        kpool: The number of tokens that one entry of the cache stands for.
        require_pages: Refuse holes within a request's length, a page that a request lists twice, and a slot that two
            requests' new tokens share. Leave it off where holes are meant, as in context parallelism.
        slots: As for `append`.
        tail: As for `append_pooled`. Every request with new tokens must have a slot of its own in it.
        tail_slots: As for `append_pooled`.
        parents: As for `masks.Tree`.
    """
    _native.validate(batch, cache, kpool, require_pages, slots, tail, tail_slots, parents, backend, None)
