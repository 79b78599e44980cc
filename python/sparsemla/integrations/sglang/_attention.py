"""Sparse attention for SGLang's Hopper back ends, on the slots that its indexer chose."""

import inspect
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from sparsemla import Keys, PagedCache, attention
from sparsemla.integrations._engines.opt_in import Stages
from sparsemla.integrations._engines.patching import on_import, wrap
from sparsemla.integrations._engines.routing import accepts
from sparsemla.integrations._engines.tensors import VALUE_WIDTH, Query, first_part, latent_format, without_empty_rope


def route(stages: Stages) -> None:
    on_import("sglang.srt.layers.attention.dsa_backend", partial(_patch, stages))


def attend(
    backend: Any,
    q: Query,
    data: Tensor,
    slots: Tensor,
    scale: float,
    lengths: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend to `data`, which is `[slots, 1, row]` and so has pages of one entry."""
    rows, cache_format = len(first_part(q)), latent_format(q, data)
    assert cache_format is not None
    # Data and context parallelism pad the queries and their lengths separately.
    lengths = lengths[:rows] if lengths is not None and len(lengths) >= rows else None
    keys = Keys(PagedCache(data, cache_format), slots[:rows], lengths, physical=True)
    is_deterministic = backend.num_splits == 1
    return attention(without_empty_rope(q), keys, scale=scale, sinks=sinks, batch_invariant=is_deterministic)[0]


def _patch(stages: Stages, module: ModuleType) -> None:
    backend = module.DeepseekSparseAttnBackend
    if stages.top_k:
        wrap(backend, "_forward_fa3", _fa3_without_holes)
    if stages.attention:
        wrap(backend, "_forward_fa3", _fa3)
        wrap(backend, "_forward_flashmla_sparse", _flashmla_sparse)
        wrap(backend, "_forward_flashmla_kv", partial(_flashmla_kv, inspect.unwrap(backend._flashmla_kv_q)))
        wrap(backend, "_flashmla_kv_q", _keep_query_parts)


def _accepts(backend: Any, q: Query, data: Tensor, value_width: int, logit_cap: float = 0) -> bool:
    obstacles = {
        "decode context parallelism": backend.attn_dcp_size > 1,
        "a cap on logits": bool(logit_cap),
        "another format of cache or queries": value_width != VALUE_WIDTH or latent_format(q, data) is None,
    }
    return accepts("sglang", "attention", data.device, obstacles)


def _fa3_without_holes(original: Callable[..., Tensor], self: Any, *, page_table: Tensor, **call: Any) -> Tensor:
    # A padding row gets no selection, whatever length SGLang gives it. FlashAttention would read at its -1.
    return original(self, page_table=page_table.clamp(min=0), **call)


def _fa3(original: Callable[..., Tensor], self: Any, **call: Any) -> Tensor:
    q, data = (call["q_nope"], call["q_rope"]), call["kv_cache"]
    if not _accepts(self, q, data, call["v_head_dim"], call["logit_cap"]):
        return original(self, **call)
    return attend(self, q, data, call["page_table"], call["sm_scale"], call["cache_seqlens"])


def _flashmla_sparse(
    original: Callable[..., Tensor],
    self: Any,
    q_all: Tensor,
    kv_cache: Tensor,
    v_head_dim: int,
    page_table_1: Tensor,
    sm_scale: float,
    topk_length: Tensor | None = None,
    attn_sink: Tensor | None = None,
    **options: Any,
) -> Tensor:
    if not _accepts(self, q_all, kv_cache, v_head_dim):
        return original(self, q_all, kv_cache, v_head_dim, page_table_1, sm_scale, topk_length, attn_sink, **options)
    return attend(self, q_all, kv_cache, page_table_1, sm_scale, topk_length, attn_sink)


def _keep_query_parts(original: Callable[..., Tensor], self: Any, q_nope: Tensor, q_rope: Tensor) -> Query:
    """Only SGLang's kernel needs the queries joined and their heads padded."""
    return q_nope, q_rope


def _flashmla_kv(
    join_query: Callable[..., Tensor], original: Callable[..., Any], self: Any, *, q_all: Query, **call: Any
) -> Any:
    if not _accepts(self, q_all, call["kv_cache"], call["v_head_dim"]):
        return original(self, q_all=join_query(self, *q_all) if isinstance(q_all, tuple) else q_all, **call)
    return attend(self, q_all, call["kv_cache"], call["page_table_1"], call["sm_scale"]).unsqueeze(1)
