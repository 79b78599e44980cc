"""Attention for vLLM's DeepSeek-V4 and V4.1: a window of tokens, compressed entries and sinks in one softmax."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemla import Batch, Keys, PagedCache, attention
from sparsemla._formats import find_layout
from sparsemla.integrations._engines import shadow
from sparsemla.integrations._engines.patching import on_import, wrap
from sparsemla.integrations._engines.routing import accepts

# A subclass may attend in another way. The second one replaces only the kernel for decode.
_LAYER_CLASSES = ("DeepseekV4FlashMLAAttention", "DeepseekV41HopperAttention")
_ROW_BYTES = find_layout("deepseek_v4").row_bytes
_PARTS = "sparsemla_parts"


class Compressed(NamedTuple):
    """A layer's compressed entries, one for every `ratio` tokens. Without `indices`, a row attends to all it sees."""

    data: Tensor
    page_table: Tensor
    ratio: int
    indices: Tensor | None


class Part(NamedTuple):
    """A step's decode rows or its prefill rows, for which vLLM lists the windows apart."""

    rows: slice
    requests: slice
    window_slots: Tensor
    window_lengths: Tensor
    batch: Batch | None = None
    entry_counts: Tensor | None = None


def route() -> None:
    on_import("vllm.models.deepseek_v4.nvidia.flashmla", partial(_patch, _compressed_of_v4))
    on_import("vllm.models.deepseek_v41.nvidia.flashmla", partial(_patch, _compressed_of_v41))


def parts_of(metadata: Any, positions: Tensor, ratio: int | None) -> list[Part]:
    """`metadata` is that of the window's cache.

    Its lists of slots are used in place of a mask. They also hold the wider windows inside an image, those of drafts
    that see each other, and the shorter ones after a cached prefix whose window was not kept.
    """
    tokens, requests = metadata.num_decode_tokens, metadata.num_decodes
    parts = []
    if tokens:
        slots, lengths = metadata.decode_swa_indices, metadata.decode_swa_lens
        parts.append(Part(slice(0, tokens), slice(0, requests), slots[:, 0], lengths))
    if metadata.num_prefill_tokens:
        spans = slice(tokens, tokens + metadata.num_prefill_tokens), slice(requests, requests + metadata.num_prefills)
        parts.append(Part(*spans, metadata.prefill_swa_indices[:, 0], metadata.prefill_swa_lens))
    return parts if ratio is None else [_with_entries(part, metadata, positions, ratio) for part in parts]


def _with_entries(part: Part, metadata: Any, positions: Tensor, ratio: int) -> Part:
    offsets = metadata.query_start_loc[part.requests.start : part.requests.stop + 1]
    if part.rows.start:
        offsets = offsets - part.rows.start
    # A dummy request has rows, but no window and no pages of its own.
    counts = torch.where(part.window_lengths > 0, (positions[part.rows] + 1) // ratio, 0).int()
    batch = Batch(offsets, metadata.seq_lens[part.requests], lengths_include_new=True)
    return part._replace(batch=batch, entry_counts=counts)


def attend(
    layer: Any, q: Tensor, compressed: Compressed | None, parts: list[Part], out: Tensor, batch_invariant: bool
) -> None:
    """vLLM pads the heads of `q` and `out` for FlashMLA, and reads only the layer's own from `out`."""
    heads, window = layer.n_local_heads, PagedCache(layer.swa_cache_layer.kv_cache, "deepseek_v4")
    for part in parts:
        keys, extra = Keys(window, part.window_slots, part.window_lengths, physical=True), None
        if compressed is not None:
            cache = PagedCache(compressed.data, "deepseek_v4", compressed.page_table[part.requests])
            indices = None if compressed.indices is None else compressed.indices[part.rows]
            extra = Keys(cache, indices, part.entry_counts)
        own_q = q[part.rows, :heads]
        results = out[part.rows, :heads], own_q.new_empty(own_q.shape[:2], dtype=torch.float32)
        attention(
            own_q, keys, part.batch, scale=layer.scale, extra=extra, sinks=layer.attn_sink[:heads],
            batch_invariant=batch_invariant, out=results,
        )  # fmt: skip


def _compressed_of_v4(layer: Any, layers: dict[str, Any]) -> Compressed | None:
    if layer.compress_ratio <= 1:
        return None
    indices = None if layer.indexer is None else layer.topk_indices_buffer
    return Compressed(layer.kv_cache, layers[layer.prefix].block_table, layer.compress_ratio, indices)


def _compressed_of_v41(layer: Any, layers: dict[str, Any]) -> Compressed | None:
    """Here the entries and the selection may be those of earlier layers, and an entry may stand for a single token."""
    if layer.compress_ratio == 0:
        return None
    page_table = layers[layer.compressed_cache_prefix].block_table
    return Compressed(layer._compressed_kv_cache(), page_table, layer.compress_ratio, layer.topk_indices_buffer)


def _shared_parts(context: Any, metadata: Any, positions: Tensor, ratio: int | None) -> list[Part]:
    """Derived by the first such layer of a forward pass, so a CUDA graph has those kernels once."""
    known: dict[Any, list[Part]] = context.additional_kwargs.setdefault(_PARTS, {})
    key = id(metadata), ratio, positions.is_cuda and torch.cuda.is_current_stream_capturing()
    if key not in known:
        known[key] = parts_of(metadata, positions, ratio)
    return known[key]


def _patch(compressed_of: Callable[[Any, dict[str, Any]], Compressed | None], module: ModuleType) -> None:
    from vllm import envs
    from vllm.distributed import get_dcp_group, get_pcp_group

    def obstacle(layer: Any, compressed: Compressed | None) -> str | None:
        caches = [layer.swa_cache_layer.kv_cache, *([] if compressed is None else [compressed.data])]
        if get_dcp_group().world_size > 1 or get_pcp_group().world_size > 1:
            return "context parallelism"
        if type(layer).__name__ not in _LAYER_CLASSES:
            return "another class of layer"
        if any(data.dtype != torch.uint8 or data.shape[-1] != _ROW_BYTES for data in caches):
            return "another format of cache"
        return None

    def forward_mqa(
        original: Callable[..., None], layer: Any, q: Tensor, kv: Tensor, positions: Tensor, output: Tensor
    ) -> None:
        context = module.get_forward_context()
        # A run without metadata reserves memory.
        if not isinstance(layers := context.attn_metadata, dict):
            return original(layer, q, kv, positions, output)
        compressed = compressed_of(layer, layers)
        if not accepts("vllm", "DeepSeek-V4's attention", q.device, obstacle(layer, compressed)):
            return original(layer, q, kv, positions, output)

        ratio = None if compressed is None else compressed.ratio
        parts = _shared_parts(context, layers[layer.swa_cache_layer.prefix], positions, ratio)
        attend(layer, q, compressed, parts, output, envs.VLLM_BATCH_INVARIANT)
        if findings := shadow.findings_for(q):
            original(layer, q, kv, positions, theirs := torch.empty_like(output))
            for part in parts:
                own = part.rows, slice(layer.n_local_heads)
                findings.outputs.add(output[own], theirs[own], part.window_slots)
        return None

    wrap(module.DeepseekV4FlashMLAAttention, "forward_mqa", forward_mqa)
