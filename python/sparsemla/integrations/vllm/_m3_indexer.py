"""The selection of blocks for vLLM's MiniMax-M3, one for each key head. vLLM still writes the index keys."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from sparsemla import select
from sparsemla.integrations._engines import shadow
from sparsemla.integrations._engines.key_heads import index_cache, index_obstacle
from sparsemla.integrations._engines.patching import on_import, wrap
from sparsemla.integrations._engines.routing import accepts
from sparsemla.integrations._engines.tensors import IndexRows
from sparsemla.integrations.vllm._m3_rows import BLOCK, parts_of
from sparsemla.integrations.vllm._shadow import compare_selections


def route() -> None:
    on_import("vllm.models.minimax_m3.common.indexer", _patch)


def _obstacle(impl: Any, q: Tensor) -> str | None:
    if type(impl).__name__ != "MiniMaxM3IndexerTritonImpl":
        return "a back end other than Triton's"
    if impl.init_blocks + impl.local_blocks > impl.topk_blocks:
        return "more forced blocks than its top-k"
    return index_obstacle(q, impl.index_cache.kv_cache)


def _patch(module: ModuleType) -> None:
    def forward(original: Callable[..., Any], indexer: Any, queries: Tensor, **options: Any) -> Any:
        impl, layers = indexer.impl, module.get_forward_context().attn_metadata
        if not isinstance(layers, dict) or not accepts(
            "vllm", "MiniMax-M3's selection", queries.device, _obstacle(impl, queries)
        ):
            return original(indexer, queries, **options)

        buffer, heads, data = impl.topk_indices_buffer, impl.num_index_heads, impl.index_cache.kv_cache
        q = queries.view(len(queries), heads, -1)
        parts = [
            (rows, batch, index_cache(data, table)) for rows, batch, table in parts_of(layers[impl.index_cache.prefix])
        ]
        for rows, batch, cache in parts:
            out = buffer[rows]
            select(
                q[rows], None, cache, batch, impl.topk_blocks, relu=False, groups=heads, block=BLOCK,
                first=impl.init_blocks, last=impl.local_blocks, out=(out, out.new_empty(out.shape[:2])),
            )  # fmt: skip
        if findings := shadow.findings_for(q):
            by_head = (
                ((rows, head), IndexRows(q[rows, head : head + 1], None, cache, batch, relu=False))
                for rows, batch, cache in parts
                for head in range(heads)
            )
            compare_selections(findings, partial(original, indexer, queries, **options), buffer, by_head, block=BLOCK)
        return None, None  # As from FlashInfer's indexer: attention reads the buffer.

    wrap(module.MiniMaxM3Indexer, "forward", forward)
