"""Extends a layer file's activations to a row's size, as docs/command-line.md describes."""

from __future__ import annotations

import torch
from torch import Tensor

from .paged import PagedRows, Tokens

# Without it, the copies of a key would tie. It adds 1% to a channel's variance.
_NOISE = 0.1


def _repeated(source: Tensor, from_end: Tensor) -> Tensor:
    """The entries at these negative indices, going round as often as needed, with fresh noise."""
    copies = source[from_end % len(source)]
    return copies.addcmul_(torch.randn_like(copies), source.std(0, correction=0), value=_NOISE)


def fill_indexer(file: dict[str, Tensor], tokens: Tokens, index: PagedRows, heads: int) -> tuple[Tensor, Tensor]:
    """Writes the keys of all layers, and returns the queries and their weights."""
    device = tokens.contexts.device
    # Each request ends one token earlier in the file than the one before, so that their queries differ.
    earlier = torch.arange(tokens.requests, device=device) % len(file["index_q"])
    entries = torch.arange(index.used.shape[1] * index.page_size, device=device)
    keys = (entries - (index.lengths + earlier)[:, None]).unflatten(1, (-1, index.page_size))[index.used]
    for pages, table in zip(index.data, index.tables, strict=True):
        index.layout.pack(_repeated(file["index_keys"], keys[table[index.used].argsort()]), pages)

    queries = tokens.visible - 1 - (tokens.contexts + earlier)[tokens.request]
    chosen = torch.arange(heads, device=device) % file["index_q"].shape[1]
    return _repeated(file["index_q"][:, chosen], queries), _repeated(file["index_weights"][:, chosen], queries)


def extended_logits(source: Tensor, shape: tuple[int, int, int]) -> Tensor:
    """New columns are drawn from a row's lower half, so its top and its nucleus stay nearly as they are."""
    layers, rows, vocabulary = shape
    lower = source.sort().values[:, : (source.shape[1] + 1) // 2]
    drawn = torch.randint(lower.shape[1], (max(vocabulary - source.shape[1], 0),), device=source.device)
    wide = torch.cat([source[:, :vocabulary], lower[:, drawn]], 1)
    return wide[torch.arange(layers * rows, device=source.device) % len(wide)].view(shape)
