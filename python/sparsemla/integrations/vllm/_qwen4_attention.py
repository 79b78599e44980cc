"""Gated attention for vLLM's Qwen3.8 and Qwen4, to the tokens of the chosen pools and of the unfinished one."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sparsemla import Batch, Keys, attention, expand_pools
from sparsemla.integrations._engines import shadow
from sparsemla.integrations._engines.key_heads import key_value_cache, width_obstacle
from sparsemla.integrations._engines.patching import on_import, wrap
from sparsemla.integrations._engines.routing import accepts
from sparsemla.integrations._engines.tensors import rows_of
from sparsemla.integrations.vllm._rows import uniform_offsets


def route() -> None:
    on_import("vllm.models.qwen4_exp.nvidia.qsa", _patch)


def _tokens(layer: Any, pools: Tensor, positions: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor | None]:
    """Each row's keys, and their count if it is known. `positions` are given where they are not those of `batch`."""
    buffer, rows = layer.topk_indices_buffer, len(pools)
    if buffer.shape[1] != pools.shape[1]:
        # vLLM 0.35 has listed the tokens, with their count last. Its `pools` are not written in a reused selection.
        return buffer[:rows, :-1], buffer[:rows, -1]
    if positions is not None:
        # A draft that reuses an earlier token's pools takes that token's unfinished pool too.
        batch = Batch(uniform_offsets(rows, 1, pools.device), positions)
    return expand_pools(pools, batch, layer.indexer.compress_ratio, always_select_tail=True, packed=True), None


def _obstacle(impl: Any) -> str | None:
    if type(impl).__name__ != "Qwen4ExpQSAImpl":
        return "another class of back end"
    if impl.index_group is not None:
        return "HiSparse"
    if impl.kv_cache_dtype not in ("auto", "bfloat16", "fp8", "fp8_e4m3"):
        return "another format of cache"
    return width_obstacle(impl.head_size)


def _patch(module: ModuleType) -> None:
    from vllm import envs

    def forward(
        original: Callable[..., Tensor], impl: Any, layer: Any, query: Tensor, data: Tensor, metadata: Any,
        output: Tensor, **given: Any,
    ) -> Tensor:  # fmt: skip
        count = metadata.num_actual_tokens
        if not count or not accepts("vllm", "Qwen4's attention", query.device, _obstacle(impl)):
            return original(impl, layer, query, data, metadata, output, **given)

        step, _ = layer.indexer._metadata()  # Attention's own has no offsets.
        requests, positions = len(step.query_start_loc) - 1, rows_of(given["positions"], 0, count)
        batch = Batch(step.query_start_loc, rows_of(step.seq_lens, 0, requests), lengths_include_new=True)
        are_own = positions.data_ptr() == step.logical_positions.data_ptr()
        tokens, counts = _tokens(
            layer, rows_of(given["block_indices"], 0, count), None if are_own else positions, batch
        )

        scales = layer._k_scale_float, layer._v_scale_float
        cache = key_value_cache(data, rows_of(metadata.block_table, 0, requests), scales)
        # With an FP8 cache, vLLM has rounded the queries to e4m3. bf16 holds those exactly.
        q, out = rows_of(query, 0, count).to(output.dtype), rows_of(output, 0, count)
        attention(
            q, Keys(cache, tokens, counts), batch, scale=impl.scale,
            gate=rows_of(given["output_gate"], 0, count).view(q.shape), batch_invariant=envs.VLLM_BATCH_INVARIANT,
            out=(out, q.new_empty(q.shape[:2], dtype=torch.float32)),
        )  # fmt: skip
        if findings := shadow.findings_for(q):
            theirs = original(impl, layer, query, data, metadata, torch.empty_like(output), **given)
            findings.outputs.add(out, theirs, tokens.masked_fill(step.logical_positions[:count, None] < 0, -1))
        return output

    wrap(module.Qwen4ExpQSAImpl, "forward", forward)
