"""Paged caches as the layers of Transformers' `StaticCache`. Their tensors keep their shapes and addresses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparsemla import PagedCache
from sparsemla._formats import Layout
from sparsemla.integrations.transformers._cache import LATENT_WIDTH, PagedLayer, check_layers
from sparsemla.integrations.transformers._compilation import outside_graph
from sparsemla.integrations.transformers._families import Family, Module
from sparsemla.integrations.transformers._step import PAGE_SIZE, Step

# A CUDA graph would own what it allocates, and overwrite it.
_allocating = outside_graph(
    "sparsemla allocates a StaticCache in its first call, which must be uncompiled or come from generate()"
)


class StaticPagedLayer(PagedLayer):
    """One attention layer's cache, with room for `max_cache_len` columns.

    Attributes:
        mask: bool `[requests, max_cache_len]`, false at padding and from `length` on.
        length: The number of cached columns, on the device.
        tensors: Pages are `[requests * pages, PAGE_SIZE, row]`, so that compiled code writes to no view of them.
    """

    is_compileable = True
    replaces = ("StaticLayer", "StaticIndexedLayer", "StaticCompressedLayer")

    def __init__(self, cache_format: str, requests: int, max_cache_len: int, device: torch.device) -> None:
        self.cache_format = cache_format
        self.max_cache_len = max_cache_len
        self.is_initialized, self.is_probed = True, False
        self.mask = _fixed(torch.zeros(requests, max_cache_len, dtype=torch.bool, device=device))
        self.length = _fixed(torch.zeros((), dtype=torch.int64, device=device))
        self.tensors, self._tables, self._longest = {}, {}, 0

    def reserve(self, attention: Module, family: Family) -> None:
        """Allocate all that `attention` and its indexer store."""
        if not getattr(attention, "is_kv_shared_layer", False):
            self.latents(LATENT_WIDTH + attention.qk_rope_head_dim)
        indexer = attention.indexer if family.indexer else None
        if indexer is not None:
            self.index_keys(indexer.head_dim, indexer.index_kpool if family.indexer == "pooled" else 1)
            if family.indexer == "pooled":
                shape = 2, indexer.index_kpool, indexer.head_dim
                self.tail("tail", shape, indexer.index_kpool_compress_gate.dtype)

    def reset(self) -> None:
        self.tensors.pop("projection", None)
        for tensor in (self.mask, self.length, *self.tensors.values()):
            tensor.zero_()
        self._longest, self.is_probed = 0, False

    def __copy__(self) -> StaticPagedLayer:
        fork = object.__new__(type(self))
        fork.__dict__.update(self.__dict__, mask=_fixed(self.mask.clone()), length=_fixed(self.length.clone()))
        fork.tensors = {name: _fixed(tensor.clone()) for name, tensor in self.tensors.items()}
        fork._tables = dict(self._tables)
        return fork

    def __deepcopy__(self, memo: dict[int, Any]) -> StaticPagedLayer:
        return self.__copy__()

    def advance(self, step: Step) -> None:
        self.mask[:, : step.mask.shape[1]] = step.mask
        self.length.add_(step.tokens.shape[1])

    def tail(self, name: str, shape: tuple[int, int, int], dtype: torch.dtype) -> Tensor:
        tail = super().tail(name, shape, dtype)
        return tail if torch.compiler.is_compiling() else _fixed(tail)

    def _room(self) -> int:
        return self.max_cache_len

    def _pages(self, name: str, layout: Layout, entries: int) -> PagedCache:
        if name not in self.tensors:
            requests, pages = len(self.mask), -(-entries // PAGE_SIZE)
            shape = requests * pages, PAGE_SIZE, layout.row_length
            self.tensors[name] = _fixed(self.mask.new_zeros(shape, dtype=getattr(torch, layout.dtype)))
            table = torch.arange(requests * pages, dtype=torch.int32, device=self.mask.device)
            self._tables[name] = _fixed(table.view(requests, pages).clone())
        return PagedCache(self.tensors[name], layout.format, self._tables[name])

    def get_seq_length(self) -> Tensor:  # type: ignore[override]
        return self.length.clone()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len, 0

    def get_max_length(self) -> int:
        return self.max_cache_len

    def crop(self, tokens_to_remove: int) -> None:
        if int(tokens_to_remove) == 0:  # On a GPU `generate` asks for this after each step, so it must not wait.
            return
        length = int(self.length)
        self._longest = max(self._longest, length)
        kept = self._kept(int(tokens_to_remove), length)
        if kept == 0:
            self.reset()
        self.mask[:, kept:] = False
        self.length.fill_(kept)

    def batch_select_indices(self, indices: Tensor) -> None:
        requests = len(self.mask)
        indices = torch.as_tensor(indices, device=self.mask.device)
        if indices.dtype == torch.bool or indices.shape != (requests,):
            raise ValueError(f"a StaticCache of {requests} sequences can only be reordered, by {requests} indices")
        self.mask.copy_(self.mask[indices])
        for name, tensor in self.tensors.items():
            if name == "projection":  # Requests can share its memory, and compiled code never reads it.
                self.tensors[name] = tensor[indices]
            else:
                by_request = tensor.unflatten(0, (requests, -1))
                by_request.copy_(by_request[indices])


def static_layers(
    cache: Any, modules: list[Module], family: Family, cache_format: str, tokens: Tensor
) -> list[StaticPagedLayer]:
    """Check that `modules` can use `cache` for `[requests, ...]` tokens, and return their layers, allocated."""
    if family.attention != "latent":
        raise ValueError(f"in {family.name}, sparsemla needs the default DynamicCache, not a StaticCache")
    modules = [module for module in modules if module.layer_idx < len(cache.layers)]  # An early exit has fewer.
    indices = [module.layer_idx for module in modules]
    if not all(type(cache.layers[index]) is StaticPagedLayer for index in indices):
        _allocating(_allocate, cache, modules, family, cache_format, tokens)
    layers = check_layers(StaticPagedLayer, cache, indices, cache_format)
    if len(layers[0].mask) != len(tokens):
        raise ValueError(f"the cache holds {len(layers[0].mask)} sequences, but the input has {len(tokens)}")
    return layers


def _allocate(cache: Any, modules: list[Module], family: Family, cache_format: str, tokens: Tensor) -> None:
    check_layers(StaticPagedLayer, cache, [module.layer_idx for module in modules], cache_format)
    for module in modules:
        earlier = cache.layers[module.layer_idx]
        if type(earlier) is not StaticPagedLayer:
            layer = StaticPagedLayer(cache_format, len(tokens), earlier.max_cache_len, _device_of(module, tokens))
            layer.reserve(module, family)
            cache.layers[module.layer_idx] = layer


def _device_of(module: Module, tokens: Tensor) -> torch.device:
    """Offloaded weights are on no device, and Accelerate's hook says where they will be."""
    for part in module.modules():
        if (device := getattr(getattr(part, "_hf_hook", None), "execution_device", None)) is not None:
            return torch.device(device)
    return next((weight.device for weight in module.parameters() if not weight.is_meta), tokens.device)


def _fixed(tensor: Tensor) -> Tensor:
    """Without the mark, Inductor makes no CUDA graph of code that writes to the tensor."""
    torch._dynamo.mark_static_address(tensor)
    return tensor
