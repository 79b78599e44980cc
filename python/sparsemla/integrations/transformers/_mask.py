"""Reads the caller's `attention_mask`, and stands in for the one that Transformers would build from it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

FOREIGN_MASK = (
    "a hook or a replaced module uses or changes a layer's attention_mask, but sparsemla builds none: "
    "pass a 2D attention_mask to the model"
)
CHANGED_MASK = (
    "attention_mask must mark the {}cached tokens as it did when they were stored, because sparsemla stores no padding"
)


class UnbuiltMask(Tensor):
    """Looks prepared, which keeps Transformers from building a mask with an entry for each query and key.

    It can be inspected, moved and copied. Code that computes with it would be wrong, and gets an error.
    """

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.__name__ in ("to", "cpu", "cuda", "clone", "detach", "contiguous", "__deepcopy__"):
            return args[0]
        result = super().__torch_function__(func, types, args, kwargs)
        if func.__name__ == "__setitem__" or (isinstance(result, Tensor) and func.__name__ != "__get__"):
            raise ValueError(FOREIGN_MASK)
        return result


def full_mask(given: Any, cached: Tensor | None, tokens: Tensor) -> tuple[Tensor, bool]:
    """Return bool `[requests, cached + new]`, and whether any new token is padding."""
    requests, new = tokens.shape[:2]
    if cached is None:
        cached = tokens.new_ones((requests, 0), dtype=torch.bool)
    if len(cached) != requests:
        raise ValueError(f"the cache holds {len(cached)} sequences, but the input has {requests}")
    length = cached.shape[1]
    shape = [requests, length + new]
    if given is None:
        given = tokens.new_ones(shape, dtype=torch.bool)
    if not isinstance(given, Tensor) or list(given.shape) != shape:
        found = list(given.shape) if isinstance(given, Tensor) else f"a {type(given).__name__}"
        raise ValueError(f"sparsemla needs an attention_mask of [batch, cached + new tokens] = {shape}, not {found}")

    mask = given.to(tokens.device, torch.bool, copy=True)  # The cache keeps it.
    # Read together, to wait for the device once.
    checks = (mask[:, :length] == cached.to(mask.device)).all(), mask[:, length:].all()
    is_unchanged, is_full = torch.stack(checks).tolist()
    if not is_unchanged:
        raise ValueError(CHANGED_MASK.format(f"{length} "))
    return mask, not is_full
