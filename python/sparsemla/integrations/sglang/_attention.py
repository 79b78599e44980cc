"""Sparse attention for SGLang's Hopper back ends, on the slots that its indexer chose."""

import inspect
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from sparsemla import Keys, PagedCache, attention
from sparsemla.integrations._engines import shadow
from sparsemla.integrations._engines.opt_in import Stages
from sparsemla.integrations._engines.patching import on_import, wrap
from sparsemla.integrations._engines.routing import accepts
from sparsemla.integrations._engines.tensors import (
    VALUE_WIDTH,
    Query,
    first_part,
    latent_format,
    rows_of,
    without_empty_rope,
)


def route(stages: Stages) -> None:
    on_import("sglang.srt.layers.attention.dsa_backend", partial(_patch, stages))


def attend(
    backend: Any,
    q: Query,
    cache: PagedCache,
    slots: Tensor,
    scale: float,
    lengths: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    rows = first_part(q).shape[0]
    # Data and context parallelism pad the queries and their lengths separately.
    lengths = rows_of(lengths, 0, rows) if lengths is not None and lengths.shape[0] >= rows else None
    keys = Keys(cache, rows_of(slots, 0, rows), lengths, physical=True)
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


def _accepted_cache(backend: Any, q: Query, data: Tensor, value_width: int, logit_cap: float = 0) -> PagedCache | None:
    """None leaves the call to SGLang. `data` is `[slots, 1, row]`, and so has pages of one entry."""
    cache_format, obstacle = latent_format(q, data), None
    if backend.attn_dcp_size > 1:
        obstacle = "decode context parallelism"
    elif logit_cap:
        obstacle = "a cap on logits"
    elif value_width != VALUE_WIDTH or cache_format is None:
        obstacle = "another format of cache or queries"
    is_accepted = accepts("sglang", "attention", data.device, obstacle)
    return PagedCache(data, cache_format) if is_accepted and cache_format else None


def _shadowed(out: Tensor, slots: Tensor, run_original: Callable[[], Tensor]) -> Tensor:
    if findings := shadow.findings_for(out):
        findings.outputs.add(out, run_original(), slots)
    return out


def _fa3_without_holes(original: Callable[..., Tensor], self: Any, *, page_table: Tensor, **call: Any) -> Tensor:
    # A padding row gets no selection, whatever length SGLang gives it. FlashAttention would read at its -1.
    return original(self, page_table=page_table.clamp(min=0), **call)


def _fa3(original: Callable[..., Tensor], self: Any, **call: Any) -> Tensor:
    q, slots, run_original = (call["q_nope"], call["q_rope"]), call["page_table"], lambda: original(self, **call)
    cache = _accepted_cache(self, q, call["kv_cache"], call["v_head_dim"], call["logit_cap"])
    if cache is None:
        return run_original()
    return _shadowed(attend(self, q, cache, slots, call["sm_scale"], call["cache_seqlens"]), slots, run_original)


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
    def run_original() -> Tensor:
        return original(self, q_all, kv_cache, v_head_dim, page_table_1, sm_scale, topk_length, attn_sink, **options)

    cache = _accepted_cache(self, q_all, kv_cache, v_head_dim)
    if cache is None:
        return run_original()
    out = attend(self, q_all, cache, page_table_1, sm_scale, topk_length, attn_sink)
    return _shadowed(out, page_table_1, run_original)


def _keep_query_parts(original: Callable[..., Tensor], self: Any, q_nope: Tensor, q_rope: Tensor) -> Query:
    """Only SGLang's kernel needs the queries joined and their heads padded."""
    return q_nope, q_rope


def _flashmla_kv(
    join_query: Callable[..., Tensor], original: Callable[..., Any], self: Any, *, q_all: Query, **call: Any
) -> Any:
    def run_original() -> Any:
        return original(self, q_all=join_query(self, *q_all) if isinstance(q_all, tuple) else q_all, **call)

    cache, slots = _accepted_cache(self, q_all, call["kv_cache"], call["v_head_dim"]), call["page_table_1"]
    if cache is None:
        return run_original()
    return _shadowed(attend(self, q_all, cache, slots, call["sm_scale"]), slots, run_original).unsqueeze(1)
