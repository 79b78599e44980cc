"""Reads the caller's `attention_mask` beside a static cache, on the host or without waiting for the device."""

from typing import Any

import torch
from torch import Tensor

from sparsemla.integrations.transformers._cache import INTERRUPTED
from sparsemla.integrations.transformers._mask import CHANGED_MASK, full_mask
from sparsemla.integrations.transformers._static_cache import StaticPagedLayer

FULL = "the StaticCache has no room for the new tokens: its max_cache_len is {}"
WRONG_WIDTH = "attention_mask must have a column for each cached and new token, or max_cache_len columns"


def host_mask(given: Any, layers: list[StaticPagedLayer], tokens: Tensor) -> tuple[Tensor, bool]:
    """Return what `full_mask` does. `given` may have `max_cache_len` columns, of which the later ones are ignored."""
    layer, (length, *others) = layers[0], _lengths(layers, tokens.device).tolist()
    if any(other != length for other in others):
        raise ValueError(INTERRUPTED.format("different numbers of"))
    end = length + tokens.shape[1]
    if end > layer.max_cache_len:
        raise ValueError(FULL.format(layer.max_cache_len))
    if isinstance(given, Tensor) and given.shape[1:] == (layer.max_cache_len,):
        given = given[:, :end]
    return full_mask(given, layer.mask[:, :length], tokens)


def device_mask(given: Any, layers: list[StaticPagedLayer], tokens: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Return bool `[requests, max_cache_len]`, its `[requests, new]` new columns, and the conditions for `checked`."""
    (requests, new), capacity, device = tokens.shape[:2], layers[0].mask.shape[1], tokens.device
    if given is None:
        given = torch.ones(requests, capacity, dtype=torch.bool, device=device)
    if not isinstance(given, Tensor) or given.ndim != 2 or len(given) != requests:
        found = list(given.shape) if isinstance(given, Tensor) else f"a {type(given).__name__}"
        raise ValueError(f"sparsemla needs an attention_mask of [batch, max_cache_len], not {found}")

    lengths, columns, width = _lengths(layers, device), torch.arange(capacity, device=device), given.shape[1]
    start, end = lengths[0], lengths[0] + new
    mask = widened(given.to(device), capacity) & (columns < end)
    conditions = {
        INTERRUPTED.format("different numbers of"): (lengths == start).all(),
        FULL.format("too small"): end <= capacity,  # Compiled code may serve several sizes.
        WRONG_WIDTH: (end == width) | (width == capacity),
        CHANGED_MASK.format(""): ((mask & (columns < start)) == layers[0].mask.to(device)).all(),
    }
    return mask, mask[:, (start + torch.arange(new, device=device)).clamp(max=capacity - 1)], conditions


def widened(mask: Tensor, columns: int) -> Tensor:
    return torch.nn.functional.pad(mask.bool(), (0, columns - mask.shape[1]))


def _lengths(layers: list[StaticPagedLayer], device: torch.device) -> Tensor:
    return torch.stack([layer.length.to(device) for layer in layers])
