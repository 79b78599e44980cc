"""Index scores, and with top-k the whole selection, for vLLM's DeepSeek-V3.2 and GLM-5."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from sparsemla.integrations._engines.patching import on_import, wrap
from sparsemla.integrations._engines.routing import accepts
from sparsemla.integrations._engines.tensors import visible_counts
from sparsemla.integrations.vllm._rows import decode_rows, prefill_rows

MODULE = "vllm.models.deepseek_v32.attention"
_COUNTS = "sparsemla_counts"


def route(with_top_k: bool) -> None:
    on_import(MODULE, partial(_patch, with_top_k))


def select_step(q: Tensor, weights: Tensor, data: Tensor, metadata: Any, indices: Tensor) -> Tensor:
    """Returns the lengths of the rows of `indices`. Those of rows that it did not write are arbitrary."""
    counts = indices.new_empty(indices.shape[0])
    if count := metadata.num_decode_tokens:
        decode_rows(q, weights, data, metadata).select_into(indices[:count], counts[:count])
    for span, rows in prefill_rows(q, weights, data, metadata):
        rows.select_into(indices[span], counts[span])
    return counts


def counts_of(buffer: Tensor, context: Any) -> Tensor | None:
    """The lengths of the buffer's rows, if `select_step` filled it in this forward pass."""
    filled, counts = context.additional_kwargs.get(_COUNTS, (None, None))
    return counts if filled is buffer else None


def score_step(q: Tensor, weights: Tensor, data: Tensor, metadata: Any, indices: Tensor, selector: Any) -> None:
    """Like `select_step`, with the top-k of vLLM's `selector`."""
    k = indices.shape[1]
    if count := metadata.num_decode_tokens:
        rows = decode_rows(q, weights, data, metadata)
        lengths = metadata.decode.seq_lens
        if metadata.decode.requires_padding or lengths.numel() != count:
            lengths = visible_counts(rows.batch, count)
        selector(rows.scores(), lengths.view(-1, 1), 1, indices[:count], k, metadata.max_seq_len)
    for span, rows in prefill_rows(q, weights, data, metadata):
        selector.forward_prefill(rows.scores(), None, rows.ends, indices[span], k)


def obstacle(options: dict[str, Any]) -> str | None:
    return "context parallelism" if options["use_pcp"] or options["dcp_world_size"] > 1 else None


def _patch(with_top_k: bool, module: ModuleType) -> None:
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.indexer_topk import get_indexer_topk
    from vllm.model_executor.layers.sparse_attn_indexer import should_skip_indexer_scoring

    work = "scores and top_k as one call" if with_top_k else "scores"

    def sparse_attn_indexer(original: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
        context = get_forward_context()
        _, layer_name, data, q, _, _, weights, _, _, k, _, _, _, buffer = args
        context.additional_kwargs.pop(_COUNTS, None)
        # A run without metadata reserves the memory for scores, which covers the workspace here too.
        if not isinstance(context.attn_metadata, dict) or not accepts("vllm", work, q.device, obstacle(options)):
            return original(*args, **options)

        attention_name = options["dense_mha_metadata_layer_name"]
        if should_skip_indexer_scoring(context.attn_metadata.get(attention_name), context.cudagraph_runtime_mode):
            return buffer
        # The caller has stored the new keys and filled the buffer with -1.
        step = (q, weights, data, context.attn_metadata[layer_name], buffer if buffer.shape[1] == k else buffer[:, :k])
        if with_top_k:
            counts = select_step(*step)
            # A draft model's layer has no such name. vLLM moves its rows about, for the next drafts to use.
            if attention_name:
                context.additional_kwargs[_COUNTS] = buffer, counts
        else:
            score_step(*step, get_indexer_topk(options["topk_backend"]))
        return buffer

    wrap(module, "sparse_attn_indexer", sparse_attn_indexer)
