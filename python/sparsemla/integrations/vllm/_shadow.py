"""Shadow mode for vLLM: its steps, and its selections. Queries and attention compare where they run."""

from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from sparsemla.integrations._engines import routing, shadow
from sparsemla.integrations._engines.opt_in import Stages
from sparsemla.integrations._engines.patching import on_import, wrap
from sparsemla.integrations._engines.tensors import IndexRows
from sparsemla.integrations.vllm import _indexer, _pools
from sparsemla.integrations.vllm._rows import decode_rows, prefill_rows


def watch(stages: Stages, steps: int) -> None:
    """Call this after the stages are routed, so that it wraps them."""
    step = shadow.Steps("vllm", steps)
    # vLLM's warm-up calls the worker itself, and the scheduler calls this wrapper of it.
    on_import("vllm.v1.worker.worker_base", lambda module: wrap(module.WorkerWrapperBase, "execute_model", step))
    if stages.scores or stages.top_k:
        on_import(_indexer.MODULE, _patch_tokens)
    if stages.top_k:
        on_import(_pools.MODULE, _patch_pools)


def compare_selections(
    findings: shadow.Findings,
    select: Callable[[], object],
    buffer: Tensor,
    parts: Iterable[tuple[slice | tuple[slice, int], IndexRows]],
    kpool: int = 1,
    block: int = 1,
) -> None:
    """`buffer` holds the routed selection, and does so again afterwards."""
    ours = buffer.clone()
    buffer.fill_(-1)
    with routing.suspended():
        select()
    for span, rows in parts:
        findings.selections.add(rows, ours[span], buffer[span], kpool, block)
    buffer.copy_(ours)


def _decode_part(q: Tensor, weights: Tensor, data: Tensor, metadata: Any) -> list[tuple[slice, IndexRows]]:
    count = metadata.num_decode_tokens
    return [(slice(0, count), decode_rows(q, weights, data, metadata))] if count else []


def _patch_tokens(module: ModuleType) -> None:
    from vllm.model_executor.layers.sparse_attn_indexer import should_skip_indexer_scoring

    def compare(routed: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
        buffer, context = routed(*args, **options), module.get_forward_context()
        if not isinstance(context.attn_metadata, dict) or _indexer.obstacle(options):
            return buffer
        attention_metadata = context.attn_metadata.get(options["dense_mha_metadata_layer_name"])
        is_dense = should_skip_indexer_scoring(attention_metadata, context.cudagraph_runtime_mode)
        if not is_dense and (findings := shadow.findings_for(buffer)):
            _, layer_name, data, q, _, _, weights, *_ = args
            step = q, weights, data, context.attn_metadata[layer_name]
            parts = [*_decode_part(*step), *prefill_rows(*step)]
            compare_selections(findings, partial(routed, *args, **options), buffer, parts)
        return buffer

    wrap(module, "sparse_attn_indexer", compare)


def _patch_pools(module: ModuleType) -> None:
    @module.eager_break_during_capture
    def compare(routed: Callable[..., Tensor], *args: Any) -> Tensor:
        buffer, call, layers = routed(*args), _pools.Call.of(args), module.get_forward_context().attn_metadata
        if isinstance(layers, dict) and not call.obstacle and (findings := shadow.findings_for(buffer)):
            metadata = layers[call.layer_name]
            parts = [*_decode_part(call.q, call.weights, call.data, metadata), *call.chunks(metadata)]
            # The second call writes the same keys to the same places in the caches.
            compare_selections(findings, partial(routed, *args), buffer, parts, call.kpool)
        return buffer

    wrap(module, "sparse_attn_indexer_kpool", compare)
