"""Attention for vLLM's MiniMax-M3, in which each key head has its own blocks of tokens."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sparsemla import Keys, attention
from sparsemla._types import CacheScale
from sparsemla.integrations._engines import shadow
from sparsemla.integrations._engines.key_heads import key_value_cache, width_obstacle
from sparsemla.integrations._engines.patching import on_import, wrap
from sparsemla.integrations._engines.routing import accepts
from sparsemla.integrations.vllm._m3_rows import BLOCK, parts_of

_TRITON = "MiniMaxM3SparseTritonImpl"


def route() -> None:
    on_import("vllm.models.minimax_m3.common.sparse_attention", partial(_patch, _TRITON))
    # Only to log that it stays with vLLM, as its indexer does.
    on_import(
        "vllm.models.minimax_m3.nvidia.sparse_attention_flashinfer", partial(_patch, "MiniMaxM3SparseFlashInferImpl")
    )


def _obstacle(impl: Any, layer: Any, q: Tensor, data: Tensor) -> str | None:
    if type(impl).__name__ != _TRITON:
        return "a back end other than Triton's"
    if not impl.use_fp8_kv:
        return width_obstacle(impl.head_size) if data.dtype == q.dtype else "a cache of another type than the queries"
    if impl.kv_cache_dtype not in ("fp8", "fp8_e4m3"):
        return "another format of cache"
    if layer._k_scale.numel() != 1 or layer._v_scale.numel() != 1:
        return "a scale for each token"
    return width_obstacle(impl.head_size)


def _scales(impl: Any, layer: Any) -> tuple[CacheScale, CacheScale]:
    """vLLM's kernels read these tensors, and not the layer's copies on the host."""
    if not impl.use_fp8_kv:
        return None, None
    keys, values = (scale.view(1).expand(impl.num_kv_heads).contiguous() for scale in (layer._k_scale, layer._v_scale))
    return keys, values


def _patch(class_name: str, module: ModuleType) -> None:
    from vllm import envs

    def forward(
        original: Callable[..., Tensor], impl: Any, layer: Any, query: Tensor, data: Tensor, output: Tensor
    ) -> Tensor:
        layers = module.get_forward_context().attn_metadata
        if not isinstance(layers, dict) or not accepts(
            "vllm", "MiniMax-M3's attention", query.device, _obstacle(impl, layer, query, data)
        ):
            return original(impl, layer, query, data, output)

        metadata, blocks, scales = layers[layer.layer_name], layer.topk_indices_buffer, _scales(impl, layer)
        q, out = (tensor.view(-1, impl.num_heads, impl.head_size) for tensor in (query, output))
        for rows, batch, page_table in parts_of(metadata):
            keys, own_q = Keys(key_value_cache(data, page_table, scales), blocks[rows], block=BLOCK), q[rows]
            results = out[rows], own_q.new_empty(own_q.shape[:2], dtype=torch.float32)
            attention(own_q, keys, batch, scale=impl.scale, batch_invariant=envs.VLLM_BATCH_INVARIANT, out=results)
        if findings := shadow.findings_for(q):
            theirs = original(impl, layer, query, data, torch.empty_like(output))
            findings.outputs.add(output[: metadata.num_actual_tokens], theirs, blocks)
        return output

    wrap(getattr(module, class_name), "forward", forward)
