"""The peers that come with vLLM: its top-k, its DeepSeek-V4 decode, and its FlashMLA and FlashAttention-3."""

from __future__ import annotations

import importlib

import torch
from torch import Tensor

from ..rows import PAGE_SIZE
from ..workloads.attention import Dense, Window
from ..workloads.base import SOFTMAX_SCALE, VALUE_WIDTH, Output
from ..workloads.layer import Layer
from .base import Step

FLASHMLA_HEADS = (8, 16, 32, 64, 128)
_COOPERATIVE_ROWS = 64
_WORKSPACE_BYTES = 1 << 20


def top_k(work: Layer, scores: Tensor) -> Step:
    """The kernel that vLLM chooses by default."""
    importlib.import_module("vllm._C_stable_libtorch")
    ops, rows, k, ends = torch.ops._C, work.tokens.count, work.row.k, work.candidates
    starts, chosen = torch.zeros_like(ends), ends.new_empty(rows, k)
    workspace = ends.new_zeros(_WORKSPACE_BYTES, dtype=torch.uint8)
    decode = ops.cooperative_topk if rows <= _COOPERATIVE_ROWS else ops.persistent_topk

    def step(_: int) -> Output:
        if work.row.prefill:
            ops.top_k_per_row_prefill(scores, starts, ends, chosen, rows, *scores.stride(), k)
        else:
            decode(scores, ends, chosen, workspace, k, max(work.row.contexts))
        return Output(indices=chosen)

    return step


def sparse_prefill(work: Layer) -> Step:
    """Unlike the FlashMLA package, it takes few heads without padding."""
    call = importlib.import_module("vllm.third_party.flashmla.flash_mla_interface").flash_mla_sparse_fwd
    rows, positions = work.contiguous_rows(), work.positions[:, None]
    return lambda layer: Output(attention=call(work.q, rows[layer], positions, SOFTMAX_SCALE, VALUE_WIDTH)[0])


def window_decode(work: Window) -> Step:
    """Its kernel for DeepSeek-V4.1 on Hopper, which reads V4's rows and does not pad the heads."""
    call = importlib.import_module("vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.sparse_mla").sparse_mla
    lengths = [slots.new_full((len(slots),), slots.shape[1]) for slots in work.slots[0]]

    def step(layer: int) -> Output:
        out = torch.empty_like(work.q)
        window, extra = (
            (cache.cache(layer)[:, :, 0], slots, length)
            for cache, slots, length in zip(work.caches, work.slots[layer], lengths, strict=True)
        )
        call(work.q, *window, *extra, work.sinks, SOFTMAX_SCALE, None, None, out, v4_records=True)
        return Output(attention=out)

    return step


def _fa3(q: Tensor, caches: list[Tensor], tables: Tensor, lengths: Tensor, *, planned: bool) -> Step:
    """The sequences share the queries equally. Unless `planned`, each call schedules its own work."""
    fa3 = importlib.import_module("vllm.vllm_flash_attn")
    count, heads, width = q.shape
    tokens, page_size = count // len(lengths), caches[0].shape[1]
    batch = {
        "cu_seqlens_q": torch.arange(0, count + 1, tokens, dtype=torch.int32, device=q.device),
        "max_seqlen_q": tokens,
        "max_seqlen_k": tables.shape[-1] * page_size,
        "causal": True,
    }
    if planned:
        batch["scheduler_metadata"] = fa3.get_scheduler_metadata(
            batch_size=len(lengths),
            num_heads_q=heads,
            num_heads_kv=1,
            headdim=width - VALUE_WIDTH,
            headdim_v=VALUE_WIDTH,
            cache_seqlens=lengths,
            page_size=page_size,
            **batch,
        )

    def step(layer: int) -> Output:
        out = fa3.flash_attn_varlen_func(
            q=q[..., VALUE_WIDTH:],
            q_v=q[..., :VALUE_WIDTH],
            k=caches[layer][..., VALUE_WIDTH:],
            v=caches[layer][..., :VALUE_WIDTH],
            block_table=tables[layer],
            seqused_k=lengths,
            softmax_scale=SOFTMAX_SCALE,
            fa_version=3,
            **batch,
        )
        return Output(attention=out)

    return step


def dense_fa3(work: Dense, *, planned: bool) -> Step:
    caches = [work.latent.cache(layer) for layer in range(work.layers)]
    return _fa3(work.q, caches, work.latent.tables, work.tokens.contexts, planned=planned)


def sparse_fa3(work: Layer, *, planned: bool) -> Step:
    """As the engines call it: each token is a sequence, whose selection is a table of one-row bf16 pages."""
    rows, lengths = work.latent, torch.full_like(work.candidates, work.row.k)
    pages = torch.arange(rows.data.shape[1], device=lengths.device)
    shape = (len(pages) * PAGE_SIZE, 1, 1, -1)
    caches = [rows.read_pages(layer, pages, torch.bfloat16).view(shape) for layer in range(work.layers)]
    return _fa3(work.q, caches, torch.stack(work.slots), lengths, planned=planned)
