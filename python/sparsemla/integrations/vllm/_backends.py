"""Puts subclasses of vLLM's Hopper back ends into its registry."""

import functools
from typing import Any

from torch import Tensor

from sparsemla.integrations._engines import shadow
from sparsemla.integrations._engines.routing import accepts, device_obstacle
from sparsemla.integrations._engines.tensors import Query, latent_format
from sparsemla.integrations.vllm._attention import attend
from sparsemla.integrations.vllm._indexer import counts_of

_NAMES = ("FLASHMLA_SPARSE", "FLASH_ATTN_MLA_SPARSE", "FLASHINFER_MLA_SPARSE_SM90")

# Of a head's query and a key, in a step's prefills: 1,024 tokens with 16 heads, which take about 45 us on an H200.
_MOST_SHORT_PAIRS = 1 << 24


def register() -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    for name in _NAMES:
        backend, path = AttentionBackendEnum[name], f"{__name__}.{name}"
        if backend.get_path() not in (backend.value, path):
            raise RuntimeError(f"sparsemla: cannot run attention, as {backend.get_path()} has replaced {name}")
        register_backend(backend, path)


@functools.cache
def __getattr__(name: str) -> type:
    """Makes a back end when vLLM asks for it, as its base class imports GPU packages that may be absent."""
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    base = resolve_obj_by_qualname(AttentionBackendEnum[name].value)
    implementation, builder = _implementation(base.get_impl_cls()), _builder(base.get_builder_cls())
    getters = {"get_impl_cls": staticmethod(lambda: implementation), "get_builder_cls": staticmethod(lambda: builder)}
    # vLLM finds the class again by its module and name.
    return type(name, (base,), {"__module__": __name__, **getters})


def _builder(base: Any) -> type:
    from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute

    class SparsemlaBuilder(base):
        def _prefill_route(
            self, longest: int, most_tokens: int, token_counts: Tensor, chunked_context: Any, use_shardq: bool
        ) -> Any:
            """Takes short prefills from vLLM's dense attention, whose many launches cost more than its work."""
            heads = self.model_config.get_num_attention_heads(self.vllm_config.parallel_config)
            is_short = longest <= self.topk_tokens and int(token_counts.sum()) * longest * heads <= _MOST_SHORT_PAIRS
            if is_short and self.dcp_world_size == 1 and not self.use_pcp and not device_obstacle(self.device):
                return SparseMLAPrefillRoute.SPARSE_MQA
            return super()._prefill_route(longest, most_tokens, token_counts, chunked_context, use_shardq)

    return SparsemlaBuilder


def _implementation(base: Any) -> type:
    from vllm import envs
    from vllm.forward_context import get_forward_context
    from vllm.v1.attention.backends.mla.index_group import HiSparseMLAIndexGroup

    class SparsemlaImpl(base):
        def forward_mqa(
            self, q: Query, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
        ) -> tuple[Tensor, Tensor | None]:
            data, indices = kv_c_and_k_pe_cache, self.topk_indices_buffer
            cache_format, obstacle = latent_format(q, data), None
            if self.dcp_world_size > 1 or self.pcp_world_size > 1:
                obstacle = "context parallelism"
            elif isinstance(self.index_group, HiSparseMLAIndexGroup):
                obstacle = "HiSparse"
            elif cache_format is None:
                obstacle = "another format of cache or queries"
            if not accepts("vllm", "attention", data.device, obstacle):
                return super().forward_mqa(q, data, attn_metadata, layer)
            assert cache_format is not None
            counts = counts_of(indices, get_forward_context())
            out = attend(q, data, cache_format, indices, counts, attn_metadata, self.scale, envs.VLLM_BATCH_INVARIANT)
            if findings := shadow.findings_for(data):
                theirs, _ = super().forward_mqa(q, data, attn_metadata, layer)
                findings.outputs.add(out, theirs, indices[attn_metadata.topk_start :])
            return out, None

    return SparsemlaImpl
