"""Index scores for SGLang. With top-k they become `select`, which reads the paged cache in a prefill too."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sparsemla import Batch, PagedCache
from sparsemla.compat import deep_gemm
from sparsemla.compat._arguments import even_row_offsets
from sparsemla.integrations._engines.opt_in import Stages
from sparsemla.integrations._engines.patching import on_import, wrap
from sparsemla.integrations._engines.routing import accepts
from sparsemla.integrations._engines.tensors import IndexRows, batch_of_rows, rows_of
from sparsemla.integrations.sglang._top_k import index_kind, shift_valid

MODULE = "sglang.srt.layers.attention.dsa.dsa_indexer"


def route(stages: Stages) -> None:
    on_import(MODULE, partial(_patch, stages))


def decode_rows(q: Tensor, weights: Tensor, data: Tensor, metadata: Any, is_verify: bool) -> IndexRows:
    """The rows of a decode or draft step, for each of which `metadata` has a length and a line of the page table."""
    count = sum(metadata.dsa_extend_seq_lens_list)
    # The drafts of a request are put together again, to share one pass over its keys.
    drafts = count // len(metadata.cache_seqlens_int32) if is_verify and count else 1
    offsets = even_row_offsets(count // drafts, drafts, q.device) if drafts > 1 else metadata.dsa_cu_seqlens_q
    lengths = metadata.dsa_seqlens_expanded[drafts - 1 : count : drafts]
    batch = Batch(offsets[: len(lengths) + 1], lengths, lengths_include_new=True)
    cache = PagedCache(data, "index_fp8", metadata.real_page_table[:count:drafts])
    return IndexRows(q[:count], weights[:count], cache, batch)


def prefill_rows(q: Tensor, weights: Tensor, data: Tensor, metadata: Any, start: int, stop: int) -> IndexRows:
    if stop - start == metadata.token_to_batch_idx.shape[0]:
        batch = Batch(metadata.cu_seqlens_q, metadata.cache_seqlens_int32, lengths_include_new=True)
    else:
        batch = batch_of_rows(metadata.token_to_batch_idx[start:stop], metadata.cache_seqlens_int32)
    cache, ends = PagedCache(data, "index_fp8", metadata.real_page_table), metadata.dsa_seqlens_expanded
    return IndexRows(rows_of(q, start, stop), rows_of(weights, start, stop), cache, batch, rows_of(ends, start, stop))


def _patch(stages: Stages, module: ModuleType) -> None:
    indexer = module.Indexer
    wrap(indexer, "_sampled_prefill_topk_pays_off", _keep_stages_apart)
    if stages.scores:
        wrap(indexer, "_paged_mqa_logits", _paged_scores)
        wrap(indexer, "_mqa_logits", _ragged_scores)
    if stages.scores and stages.top_k:
        wrap(indexer, "_get_topk_paged", partial(_select_decode, module))
        wrap(indexer, "_get_topk_ragged", partial(_select_prefill, module))


def _keep_stages_apart(original: Callable[..., bool], self: Any, *args: Any, **kwargs: Any) -> bool:
    """SGLang's own fused prefill kernel would pass by the routed stage."""
    return False


def _paged_scores(original: Callable[..., Tensor], self: Any, q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    score = deep_gemm.fp8_paged_mqa_logits if accepts("sglang", "scores", q.device) else partial(original, self)
    return score(q, *args, **kwargs)


def _ragged_scores(original: Callable[..., Tensor], self: Any, q: Tensor, *args: Any) -> Tensor:
    score = deep_gemm.fp8_mqa_logits if accepts("sglang", "scores", q.device) else partial(original, self)
    return score(q, *args)


def selection_obstacle(module: ModuleType, indexer: Any, q: Tensor, metadata: Any) -> str | None:
    """What keeps a selection from being the plain top-k of the scores in the paged cache."""
    step = metadata.attn_metadata
    if q.dtype != torch.float8_e4m3fn or indexer.fp4_index_k:
        return "index keys that are not FP8"
    if module.dsa_shards_index_k() or metadata.dcp_size > 1 or step.prefill_cp_sharded:
        return "context parallelism"
    if metadata.indexer_page_table is not None or step.indexer_logical_page_table is not None:
        return "a page table of the indexer's own"
    if indexer.num_init_tokens or indexer.num_local_tokens:
        return "tokens that are always chosen"
    return None if indexer.linear_gate is None else "a choice of index heads"


def _accepts_selection(module: ModuleType, indexer: Any, q: Tensor, metadata: Any) -> bool:
    return accepts("sglang", "scores and top_k as one call", q.device, selection_obstacle(module, indexer, q, metadata))


def index_cache(module: ModuleType, indexer: Any, layer_id: int) -> Tensor:
    pool = module.get_token_to_kv_pool()
    return indexer._get_index_k_read_buffer(pool, layer_id).unflatten(1, (pool.index_page_size, -1))


def _select_decode(
    module: ModuleType,
    original: Callable[..., Tensor],
    self: Any,
    forward_batch: Any,
    layer_id: int,
    q_fp8: Tensor,
    weights: Tensor,
    metadata: Any,
) -> Tensor:
    if not _accepts_selection(module, self, q_fp8, metadata):
        return original(self, forward_batch, layer_id, q_fp8, weights, metadata)
    data, is_verify = index_cache(module, self, layer_id), forward_batch.forward_mode.is_target_verify()
    rows = decode_rows(q_fp8, weights.squeeze(2), data, metadata.attn_metadata, is_verify)
    kind = index_kind(metadata.topk_transform_method, metadata.force_unfused_topk)

    indices, count = q_fp8.new_empty((len(q_fp8), self.index_topk), dtype=torch.int32), len(rows.q)
    if count:
        rows.select_into(indices[:count], as_slots=kind == "PAGED")
    if count < len(indices):
        indices[count:].fill_(-1)
    return indices


def _select_prefill(
    module: ModuleType,
    original: Callable[..., Tensor],
    self: Any,
    forward_batch: Any,
    layer_id: int,
    q_fp8: Tensor,
    weights: Tensor,
    metadata: Any,
    topk_result: Tensor | None = None,
    x: Tensor | None = None,
) -> Tensor:
    if not _accepts_selection(module, self, q_fp8, metadata):
        return original(self, forward_batch, layer_id, q_fp8, weights, metadata, topk_result, x)
    step = metadata.attn_metadata
    count = step.token_to_batch_idx.shape[0]
    # Tensor-parallel ranks may each select for a share of the rows.
    share = None
    if count:
        share = self._indexer_tp_split(forward_batch=forward_batch, q_offset=count, shard_q_bounds=step.shard_q_bounds)
    start, stop = (0, count) if share is None else (share.row_lo, share.row_hi)
    if topk_result is None:
        topk_result = q_fp8.new_empty((q_fp8.shape[0], self.index_topk), dtype=torch.int32)
        if stop - start < q_fp8.shape[0]:
            topk_result.fill_(-1)
    if count == 0:
        return topk_result

    gathers, indices = share is not None and share.gather, rows_of(topk_result, start, stop)
    if gathers:
        indices = torch.empty_like(indices)
    kind = index_kind(metadata.topk_transform_method, metadata.force_unfused_topk)
    rows = prefill_rows(q_fp8, weights.squeeze(2), index_cache(module, self, layer_id), step, start, stop)
    rows.select_into(indices, as_slots=kind == "PAGED")
    if kind == "RAGGED":
        shift_valid(indices, step.topk_indices_offset[start:stop])
    if share is not None and gathers:
        share.group.all_gatherv(indices, sizes=share.rows_per_rank, output=topk_result[:count])
    return topk_result
