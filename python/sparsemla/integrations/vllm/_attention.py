"""Sparse attention for vLLM's Hopper back ends: one call for a step's rows, on logical indices."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from sparsemla import Batch, Keys, PagedCache, attention, masks
from sparsemla.integrations._engines.patching import on_import, wrap
from sparsemla.integrations._engines.routing import accepts
from sparsemla.integrations._engines.tensors import Query, batch_of_rows, first_part, latent_format, without_empty_rope

_IMPLEMENTATIONS = {
    "flashmla_sparse": "FlashMLASparseImpl",
    "flashattn_mla_sparse": "FlashAttnMLASparseImpl",
    "flashinfer_mla_sparse_sm90": "FlashInferMLASparseSM90Impl",
}


def route() -> None:
    for module, name in _IMPLEMENTATIONS.items():
        on_import(f"vllm.v1.attention.backends.mla.{module}", partial(_patch, name))


def attend(q: Query, cache: PagedCache, indices: Tensor, metadata: Any, scale: float, batch_invariant: bool) -> Tensor:
    """Attend for the first rows that `metadata` describes. `indices` is the buffer that the indexer wrote."""
    requests = metadata.num_reqs
    lengths = metadata.seq_lens[:requests]
    # Under tensor parallelism a rank may attend for only its share of a long prefill's tokens.
    if len(metadata.req_id_per_token) < metadata.num_actual_tokens:
        batch = batch_of_rows(metadata.req_id_per_token, lengths)
    else:
        batch = Batch(metadata.query_start_loc[: requests + 1], lengths, lengths_include_new=True)
    keys = Keys(cache, indices[metadata.topk_start : metadata.topk_start + len(first_part(q))])
    # The indices are causal already.
    return attention(
        without_empty_rope(q), keys, batch, scale=scale, mask=masks.Full(), batch_invariant=batch_invariant
    )[0]


def _patch(name: str, module: ModuleType) -> None:
    from vllm import envs
    from vllm.v1.attention.backends.mla.index_group import HiSparseMLAIndexGroup

    implementation = getattr(module, name)

    def forward_mqa(
        original: Callable[..., Any], self: Any, q: Query, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        data = kv_c_and_k_pe_cache
        cache_format = latent_format(q, data)
        obstacles = {
            "a model's own variant of the back end": type(self) is not implementation,
            "context parallelism": self.dcp_world_size > 1 or self.pcp_world_size > 1,
            "HiSparse": isinstance(self.index_group, HiSparseMLAIndexGroup),
            "another format of cache or queries": cache_format is None,
        }
        if not accepts("vllm", "attention", data.device, obstacles):
            return original(self, q, data, attn_metadata, layer)
        assert cache_format is not None
        cache = PagedCache(data, cache_format, attn_metadata.block_table[: attn_metadata.num_reqs])
        return attend(q, cache, self.topk_indices_buffer, attn_metadata, self.scale, envs.VLLM_BATCH_INVARIANT), None

    wrap(implementation, "forward_mqa", forward_mqa)
