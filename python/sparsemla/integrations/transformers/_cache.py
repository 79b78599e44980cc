"""Paged caches as the layers of Transformers' `DynamicCache`."""

from __future__ import annotations

from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicCache, DynamicLayer

from sparsemla import PagedCache
from sparsemla._formats import Layout, find_layout, layouts_of
from sparsemla.integrations.transformers._patches import has_original
from sparsemla.integrations.transformers._step import PAGE_SIZE, Step

LATENT_WIDTH = find_layout("bf16").value_width
# By the `cache_format` of `enable`, and then by the width of a cached row.
LATENT_LAYOUTS = {
    "bf16": {layout.width: layout for layout in layouts_of("bf16")},
    "fp8": {layout.width: layout for layout in map(find_layout, ("deepseek_v32", "glm5_nope"))},
}
INDEX_LAYOUTS = {layout.width: layout for layout in layouts_of("index_fp8")}
NO_KEYS = "sparsemla's cache has pages in place of keys and values: use its methods, copy.copy or copy.deepcopy"
INTERRUPTED = "the cache's layers hold {} tokens, as after a forward pass that stopped half-way: start a new cache"
# Those that keep every token as it was given.
PLAIN_LAYERS = ("DynamicLayer", "DynamicIndexedLayer", "DynamicCompressedLayer")

Layer = TypeVar("Layer", bound="PagedLayer")


class PagedLayer(CacheLayerMixin):
    """One attention layer's cache.

    Attributes:
        mask: bool `[requests, columns]`. Transformers counts padding as cached, but it is not stored.
        tensors: "latents", "index" and "tail" if the indexer needs them, and "projection" if `kv_b_proj` must not
            change. The first axis is the request.
        is_probed: Whether `kv_b_proj` has ever been more than a plain linear layer.
    """

    is_sliding = False
    is_croppable = True
    supports_early_init = False
    is_probed = False
    # The classes of Transformers' layers that it can stand in for.
    replaces: tuple[str, ...] = PLAIN_LAYERS
    # Pooling reads recent keys from a ring, whose length bounds how far a cache with pools can be cropped.
    max_crop = 1024

    def __init__(self, cache_format: str) -> None:
        super().__init__()
        self.cache_format = cache_format
        self.reset()

    def reset(self) -> None:
        self.mask = torch.ones(0, 0, dtype=torch.bool)
        self.tensors: dict[str, Tensor] = {}
        self._tables: dict[str, Tensor] = {}
        self._longest = 0

    def __copy__(self) -> PagedLayer:
        # Shallow copies of Transformers' own layers are independent, because those never write in place.
        fork = type(self)(self.cache_format)
        fork.__dict__.update(self.__dict__, _tables={})
        fork.tensors = {name: tensor.clone() for name, tensor in self.tensors.items()}
        return fork

    @property
    def keys(self) -> None:
        """None would pass for an empty layer, so code that copies a cache through it would drop every token."""
        if self.get_seq_length() > 0:
            raise AttributeError(NO_KEYS)

    @keys.setter
    def keys(self, tensor: Tensor | None) -> None:
        if tensor is not None:
            raise AttributeError(NO_KEYS)

    values = keys

    def advance(self, step: Step) -> None:
        """Count the step's tokens as cached."""
        expected = step.cached_columns
        if self.get_seq_length() != expected:
            raise ValueError(INTERRUPTED.format(f"{expected} and {self.get_seq_length()}"))
        self.mask = step.mask
        self._longest = max(self._longest, self.get_seq_length())

    def latents(self, width: int) -> PagedCache:
        return self._pages("latents", LATENT_LAYOUTS[self.cache_format][width], self._room())

    def index_keys(self, width: int, kpool: int) -> PagedCache:
        return self._pages("index", INDEX_LAYOUTS[width], -(-self._room() // kpool))

    def _room(self) -> int:
        """Return how many columns the pages must hold."""
        return self.get_seq_length()

    def tail(self, name: str, shape: tuple[int, int, int], dtype: torch.dtype) -> Tensor:
        """Return a ring for `append_pooled`, in `dtype` or a wider type: autocast can change it between calls.

        `shape` is that of the keys and gates that one pool reads: `(1 or 2, tokens, width)`.
        """
        tail = self.tensors.get(name)
        if tail is None:
            ring = len(self.mask), shape[0], shape[1] + self.max_crop, shape[2]
            self.tensors[name] = self.mask.new_empty(ring, dtype=dtype)
        elif torch.promote_types(tail.dtype, dtype) != tail.dtype:
            self.tensors[name] = tail.to(torch.promote_types(tail.dtype, dtype))
        return self.tensors[name]

    def _pages(self, name: str, layout: Layout, entries: int) -> PagedCache:
        """Return a cache with room for `entries` in each request."""
        data = self._grown(name, entries, (layout.row_length,), getattr(torch, layout.dtype))
        return PagedCache(data.flatten(0, 1), layout.format, self._table(name))

    def _grown(self, name: str, entries: int, row: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return `[requests, pages, PAGE_SIZE, *row]` with room for `entries`."""
        data = self.tensors.get(name)
        if data is None or data.shape[1] * PAGE_SIZE < entries:
            # An eighth to spare makes the copying linear in the length.
            pages = (entries + entries // 8) // PAGE_SIZE + 1
            # Zeros, because padded queries make a request look longer than what it has stored.
            larger = self.mask.new_zeros((len(self.mask), pages, PAGE_SIZE, *row), dtype=dtype)
            if data is not None:
                larger[:, : data.shape[1]] = data
            data = self.tensors[name] = larger
        return data

    def _table(self, name: str) -> Tensor:
        data = self.tensors[name]
        requests, pages = data.shape[:2]
        if name not in self._tables or self._tables[name].shape != (requests, pages):
            self._tables[name] = torch.arange(requests * pages, dtype=torch.int32, device=data.device).view(-1, pages)
        return self._tables[name]

    def get_seq_length(self) -> int:
        return self.mask.shape[1]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def crop(self, tokens_to_remove: int) -> None:
        kept = self._kept(int(tokens_to_remove), self.get_seq_length())
        if kept == 0:
            self.reset()
        self.mask = self.mask[:, :kept]

    def _kept(self, count: int, length: int) -> int:
        """Return the length after `crop(count)`, if the cache can go back that far."""
        # In Transformers 5.17 a positive number is the length to keep.
        kept = min(count, length) if count > 0 else max(length + count, 0)
        if kept > 0 and self._forgets() and self._longest - kept > self.max_crop:
            raise ValueError(
                f"a cache with pools or a window can go back {self.max_crop} tokens from the longest it has been, "
                f"which is {self._longest}, but not to {kept}"
            )
        return kept

    def _forgets(self) -> bool:
        return "tail" in self.tensors

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.get_seq_length() > 0:
            indices = torch.as_tensor(indices, device=self.mask.device)
            self.mask = self.mask[indices]
            self.tensors = {name: tensor[indices] for name, tensor in self.tensors.items()}

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.mask)).repeat_interleave(repeats))

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("this cache holds sparsemla's pages, which only a model passed to enable() can use")

    lazy_initialization = update


class PackedLayer(PagedLayer):
    """Holds packed sequences for the length of one call."""

    def __init__(self, cache_format: str, page_table: Tensor) -> None:
        super().__init__(cache_format)
        self.page_table = page_table

    def _pages(self, name: str, layout: Layout, entries: int) -> PagedCache:
        # Only the last page of a sequence can be partly filled.
        shape = (self.mask.numel() // PAGE_SIZE + len(self.page_table), PAGE_SIZE, layout.row_length)
        return PagedCache(
            self.mask.new_zeros(shape, dtype=getattr(torch, layout.dtype)), layout.format, self.page_table
        )


def cache_in(kwargs: dict[str, Any]) -> Any:
    """Return the cache among a call's arguments. Later releases of Transformers renamed it."""
    return kwargs.get("past_key_values") if kwargs.get("cache") is None else kwargs["cache"]


def cached_mask(kind: type[PagedLayer], cache: Any, layer_indices: list[int], cache_format: str) -> Tensor | None:
    """Check that attention can use `cache`, and return the mask of its tokens if it has any."""
    if cache is None:
        return None
    if not isinstance(cache, DynamicCache):
        raise ValueError(f"sparsemla needs a DynamicCache or a StaticCache, not a {type(cache).__name__}")
    layers = check_layers(kind, cache, layer_indices, cache_format)
    return layers[0].mask if layers and layers[0].get_seq_length() > 0 else None


def check_layers(kind: type[PagedLayer], cache: Any, layer_indices: list[int], cache_format: str) -> list[Any]:
    """Return those of the layers that exist, if each is a `kind` in the format, or can be replaced by one."""
    if cache.offloading:
        raise ValueError("sparsemla needs a cache that stays on its device, not an offloaded one")
    if not has_original(cache, "update"):
        raise ValueError(f"sparsemla would never call {type(cache).__name__}.update, which has been replaced")
    layers = [cache.layers[index] for index in layer_indices if index < len(cache.layers)]
    for layer in layers:
        if type(layer) is not kind:
            _check_replaceable(layer, kind)
        elif layer.cache_format != cache_format:
            raise ValueError(f"the cache's format is {layer.cache_format!r}, but the model's is {cache_format!r}")
    return layers


def paged_layer(kind: type[Layer], cache: DynamicCache | None, index: int, step: Step) -> Layer:
    """Return the cache's layer, putting a `kind` in place of an empty one. Without a cache it is a temporary."""
    if cache is None:
        return kind(step.cache_format)
    cache.layers.extend((cache.layer_class_to_replicate or DynamicLayer)() for _ in range(len(cache.layers), index + 1))
    if type(cache.layers[index]) is not kind:
        _check_replaceable(cache.layers[index], kind)
        cache.layers[index] = kind(step.cache_format)
    layer: Layer = cache.layers[index]
    return layer


def _check_replaceable(layer: Any, kind: type[PagedLayer]) -> None:
    if type(layer).__name__ not in kind.replaces or not has_original(layer, "update"):
        raise ValueError(f"sparsemla needs the cache's default layers, not a {type(layer).__name__}")
    if layer.get_seq_length() > 0:
        raise ValueError("the cache was filled without sparsemla: start a new one")
