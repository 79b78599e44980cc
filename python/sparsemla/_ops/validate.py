"""Checking the values of a step's integer tensors."""

from sparsemla._frameworks.torch_profiler import extension
from sparsemla._types import Backend, Batch, Keys, PagedCache, Tensor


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
    backend: Backend = "auto",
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
    extension().validate(batch, cache, kpool, require_pages, slots, tail, tail_slots, parents, backend, None)
