"""Index scores and top-k for vLLM. Scores come from the paged cache, which vLLM would first gather for a prefill."""

from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sparsemla import Batch, PagedCache
from sparsemla.compat._top_k import top_k_into
from sparsemla.integrations._engines.patching import on_import, wrap
from sparsemla.integrations._engines.routing import accepts
from sparsemla.integrations._engines.tensors import IndexRows


def route_scores(with_top_k: bool) -> None:
    on_import("vllm.models.deepseek_v32.attention", partial(_patch_indexer, with_top_k))


def route_top_k() -> None:
    on_import("vllm.model_executor.layers.indexer_topk", _patch_top_k)


def select_step(q: Tensor, weights: Tensor, data: Tensor, metadata: Any, indices: Tensor) -> None:
    if metadata.num_decode_tokens:
        _decode_rows(q, weights, data, metadata).select_into(indices[: metadata.num_decode_tokens])
    for span, rows in _prefill_chunks(q, weights, data, metadata):
        rows.select_into(indices[span])


def score_step(q: Tensor, weights: Tensor, data: Tensor, metadata: Any, indices: Tensor, selector: Any) -> None:
    """Like `select_step`, with the top-k of vLLM's `selector`."""
    k = indices.shape[1]
    if count := metadata.num_decode_tokens:
        rows = _decode_rows(q, weights, data, metadata)
        lengths = metadata.decode.seq_lens
        if metadata.decode.requires_padding or lengths.numel() != count:
            lengths = _visible_counts(rows.batch, count)
        selector(rows.scores(), lengths.view(-1, 1), 1, indices[:count], k, metadata.max_seq_len)
    for span, rows in _prefill_chunks(q, weights, data, metadata):
        selector.forward_prefill(rows.scores(), None, rows.ends, indices[span], k)


def _decode_rows(q: Tensor, weights: Tensor, data: Tensor, metadata: Any) -> IndexRows:
    # Not the padded or flattened rows of `metadata.decode`: the drafts of a request share one pass over its keys.
    requests, count = metadata.num_decodes, metadata.num_decode_tokens
    batch = Batch(metadata.decode.query_start_loc, metadata.seq_lens[:requests], lengths_include_new=True)
    return IndexRows(q[:count], weights[:count], PagedCache(data, "index_fp8", metadata.block_table[:requests]), batch)


def _prefill_chunks(q: Tensor, weights: Tensor, data: Tensor, metadata: Any) -> Iterator[tuple[slice, IndexRows]]:
    if metadata.prefill is None:
        return
    own_rows = metadata.prefill.shardq_gather_indices
    if own_rows is not None and len(own_rows) != len(q):
        q, weights = q[own_rows], weights[own_rows]
    for chunk in metadata.prefill.chunks:
        span = slice(chunk.token_start, chunk.token_end)
        if span.start == span.stop:
            continue
        # A row's start among the chunk's concatenated keys tells its request.
        offsets = torch.searchsorted(chunk.cu_seqlen_ks, chunk.cu_seq_lens, out_int32=True)
        batch = Batch(offsets, chunk.cu_seq_lens.diff(), lengths_include_new=True)
        pages = -(-chunk.max_seqlen_k // data.shape[1])
        cache = PagedCache(data, "index_fp8", chunk.block_table[:, :pages])
        yield span, IndexRows(q[span], weights[span], cache, batch, chunk.cu_seqlen_ke - chunk.cu_seqlen_ks)


def _visible_counts(batch: Batch, count: int) -> Tensor:
    """How many keys each of the first `count` rows sees, and 0 for padding."""
    rows = torch.arange(count, dtype=torch.int32, device=batch.row_offsets.device)
    row_ends = batch.row_offsets[1:]
    request = torch.searchsorted(row_ends, rows, right=True).clamp_(max=len(row_ends) - 1)
    later_rows = row_ends[request] - rows - 1
    return (batch.cache_lengths[request] - later_rows).masked_fill_(later_rows < 0, 0).clamp_(min=0)


def _patch_indexer(with_top_k: bool, module: ModuleType) -> None:
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.indexer_topk import get_indexer_topk
    from vllm.model_executor.layers.sparse_attn_indexer import should_skip_indexer_scoring

    def sparse_attn_indexer(original: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
        context = get_forward_context()
        # A run without metadata reserves the memory for scores, which covers the workspace here too.
        if not isinstance(context.attn_metadata, dict):
            return original(*args, **options)
        _, layer_name, data, q, _, _, weights, _, _, k, *_, buffer = args
        obstacles = {"context parallelism": options["use_pcp"] or options["dcp_world_size"] > 1}
        if not accepts("vllm", "scores and top_k as one call" if with_top_k else "scores", q.device, obstacles):
            return original(*args, **options)

        attention_metadata = context.attn_metadata.get(options["dense_mha_metadata_layer_name"])
        if should_skip_indexer_scoring(attention_metadata, context.cudagraph_runtime_mode):
            return buffer
        # The caller has stored the new keys and filled the buffer with -1.
        step = (q, weights, data, context.attn_metadata[layer_name], buffer[:, :k])
        if with_top_k:
            select_step(*step)
        else:
            score_step(*step, get_indexer_topk(options["topk_backend"]))
        return buffer

    wrap(module, "sparse_attn_indexer", sparse_attn_indexer)


def _patch_top_k(module: ModuleType) -> None:
    wrap(module.SparseIndexerTopk, "forward", _decode_top_k)
    wrap(module.SparseIndexerTopk, "forward_prefill", _prefill_top_k)


def _decode_top_k(
    original: Callable[..., None],
    self: Any,
    logits: Tensor,
    seq_lens: Tensor,
    next_n: int,
    topk_indices: Tensor,
    topk_tokens: int,
    max_seq_len: int,
) -> None:
    if accepts("vllm", "top_k", logits.device):
        ends = self._row_ends(seq_lens, next_n, len(logits))
        top_k_into(topk_indices[: len(logits), :topk_tokens], logits, None, ends)
    else:
        original(self, logits, seq_lens, next_n, topk_indices, topk_tokens, max_seq_len)


def _prefill_top_k(
    original: Callable[..., None],
    self: Any,
    logits: Tensor,
    row_starts: Tensor | None,
    row_ends: Tensor,
    topk_indices: Tensor,
    topk_tokens: int,
) -> None:
    if accepts("vllm", "top_k", logits.device):
        top_k_into(topk_indices[: len(logits), :topk_tokens], logits, row_starts, row_ends)
    else:
        original(self, logits, row_starts, row_ends, topk_indices, topk_tokens)
