"""Shadow mode for SGLang: its steps, and its selections. Attention compares in its own module."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sparsemla.integrations._engines import routing, shadow
from sparsemla.integrations._engines.opt_in import Stages
from sparsemla.integrations._engines.patching import on_import, wrap
from sparsemla.integrations._engines.tensors import IndexRows
from sparsemla.integrations.sglang import _indexer
from sparsemla.integrations.sglang._top_k import index_kind


def watch(stages: Stages, steps: int) -> None:
    """Call this after the stages are routed, so that it wraps them."""
    step = shadow.Steps("sglang", steps)
    on_import("sglang.srt.managers.scheduler", lambda module: wrap(module.Scheduler, "run_batch", step))
    if stages.scores or stages.top_k:
        on_import(_indexer.MODULE, _patch)


def positions_of(slots: Tensor, rows: IndexRows) -> Tensor:
    """Undoes the turn from positions to slots. A slot outside its row's request gets a position beyond all."""
    table, page_size, offsets = rows.cache.page_table, rows.cache.data.shape[1], rows.batch.row_offsets.tolist()
    assert table is not None
    positions = torch.full_like(slots, -1)
    for request, length in enumerate(rows.batch.cache_lengths.tolist()):
        span = slice(offsets[request], offsets[request + 1])
        pages, columns = table[request, : max(length - 1, 0) // page_size + 1].sort()
        wanted = slots[span] // page_size
        found = torch.searchsorted(pages, wanted).clamp_(max=len(pages) - 1)
        column = torch.where(pages[found] == wanted, columns[found], table.shape[1])
        positions[span] = torch.where(slots[span] < 0, -1, column * page_size + slots[span] % page_size)
    return positions


def _patch(module: ModuleType) -> None:
    wrap(module.Indexer, "_get_topk_paged", partial(_compare, module, False))
    wrap(module.Indexer, "_get_topk_ragged", partial(_compare, module, True))


def _compare(
    module: ModuleType,
    is_prefill: bool,
    routed: Callable[..., Tensor],
    self: Any,
    forward_batch: Any,
    layer_id: int,
    q_fp8: Tensor,
    weights: Tensor,
    metadata: Any,
    *destination: Tensor | None,
    **options: Any,
) -> Tensor:
    select = partial(routed, self, forward_batch, layer_id, q_fp8, weights, metadata)
    ours, step = select(*destination, **options), metadata.attn_metadata
    count = len(step.token_to_batch_idx) if is_prefill else sum(step.dsa_extend_seq_lens_list)
    is_comparable = count and not _indexer.selection_obstacle(module, self, q_fp8, metadata)
    if not is_comparable or not (findings := shadow.findings_for(q_fp8)):
        return ours
    with routing.suspended():
        theirs = select()

    inputs, start, stop = (q_fp8, weights.squeeze(2), _indexer.index_cache(module, self, layer_id), step), 0, count
    if is_prefill:
        share = self._indexer_tp_split(forward_batch=forward_batch, q_offset=count, shard_q_bounds=step.shard_q_bounds)
        if share is not None:
            start, stop = share.row_lo, share.row_hi
        rows = _indexer.prefill_rows(*inputs, start, stop)
    else:
        rows = _indexer.decode_rows(*inputs, forward_batch.forward_mode.is_target_verify())

    both = [ours[start:stop], theirs[start:stop]]
    kind = index_kind(metadata.topk_transform_method, metadata.force_unfused_topk)
    if kind == "PAGED":
        both = [positions_of(slots, rows) for slots in both]
    elif kind == "RAGGED":
        both = [torch.where(chosen < 0, -1, chosen - step.topk_indices_offset[start:stop, None]) for chosen in both]
    findings.selections.add(rows, both[0], both[1])
    return ours
