"""The attention and indexers of families that differ from DeepSeek's in more than a `Family` can say."""

import sys
from typing import Any

import torch
from torch import Tensor

from sparsemla import PagedCache, Rotation
from sparsemla.integrations.transformers._attention import LatentAttention, Projections
from sparsemla.integrations.transformers._cache import LATENT_LAYOUTS, LATENT_WIDTH, PagedLayer
from sparsemla.integrations.transformers._compressed_attention import CompressedAttention
from sparsemla.integrations.transformers._compressed_cache import CompressedLayer
from sparsemla.integrations.transformers._compressor import EntryIndexer
from sparsemla.integrations.transformers._families import Family
from sparsemla.integrations.transformers._indexed_attention import BlockAttention, PoolAttention
from sparsemla.integrations.transformers._indexed_cache import KeyValueLayer
from sparsemla.integrations.transformers._indexed_selection import BlockIndexer, PoolIndexer
from sparsemla.integrations.transformers._indexer import Indexer
from sparsemla.integrations.transformers._step import Rows, Step


class LongcatAttention(LatentAttention):
    """Scales queries and latents."""

    fuses_norm = False

    def _project(self, hidden: Tensor, position_embeddings: Any, kwargs: dict[str, Any]) -> Projections:
        q_resid, q, latents, rope, _ = super()._project(hidden, position_embeddings, kwargs)
        return Projections(q_resid, q * self.module.mla_scale_q_lora, latents * self.module.mla_scale_kv_lora, rope)


class HyIndexer(Indexer):
    """Normalises keys in the type of the norm's weights, and rotates the last channels instead of the first."""

    rotated_channels = "last"

    def _normalised(self, keys: Tensor, dtype: torch.dtype) -> Tensor:
        return self.module.k_norm(keys.to(self.module.k_norm.weight.dtype)).to(dtype)


class MistralAttention(LatentAttention):
    """Scales rotated queries by their position. Some layers do not rotate, and some read an earlier layer's cache.

    A layer hands on its new latents and rope channels, and then its pages and page table, in the model's
    `shared_kv_states`. That holds tuples of tensors, which Accelerate moves between devices.
    """

    fuses_norm = False

    def _project(self, hidden: Tensor, position_embeddings: Any, kwargs: dict[str, Any]) -> Projections:
        module, shared = self.module, kwargs["shared_kv_states"]
        q = module.q_proj(hidden).unflatten(2, (-1, module.qk_head_dim)).transpose(1, 2)
        latents, rope = (shared[self._kind] if module.is_kv_shared_layer else self._compress(hidden))[:2]
        if module.use_rope:
            content, q_rope = q.tensor_split([module.qk_nope_head_dim], dim=-1)
            apply = sys.modules[self.family.module].apply_rotary_pos_emb_interleave
            q_rope, rotated = apply(q_rope, rope[:, None], *position_embeddings)
            q, rope = torch.cat([content, q_rope], dim=-1), rope if module.is_kv_shared_layer else rotated[:, 0]
        if module.store_full_length_kv:
            shared[self._kind] = latents, rope
        q = module.softmax_scaling(q, kwargs["position_ids"], head_dim_first=True)
        return Projections(hidden, q.transpose(1, 2).flatten(2), latents, rope)

    def _store(
        self, projected: Projections, rotation: Rotation | None, step: Step, layer: PagedLayer, kwargs: dict[str, Any]
    ) -> PagedCache:
        shared = kwargs["shared_kv_states"]
        if self.module.is_kv_shared_layer:
            data, page_table = shared[self._kind][2:]
            layout = LATENT_LAYOUTS[step.cache_format][LATENT_WIDTH + self.module.qk_rope_head_dim]
            return PagedCache(data, layout.format, page_table)
        cache = super()._store(projected, rotation, step, layer, kwargs)
        if self.module.store_full_length_kv:
            shared[self._kind] += (cache.data, cache.page_table)
        return cache

    @property
    def _kind(self) -> str:
        return "rope" if self.module.use_rope else "nope"


class MistralIndexer(Indexer):
    """Makes its queries from the layer's input, and scales them by their position. Some layers do not rotate."""

    def _queries(self, q_resid: Tensor, position_ids: Tensor | None) -> Tensor:
        q = super()._queries(self.module.q_input_norm(q_resid), position_ids)
        return self.module.softmax_scaling(q, position_ids, head_dim_first=False)

    def _rotation(self, table: Tensor | None, rows: Rows) -> Rotation | None:
        return super()._rotation(table, rows) if self.module.use_rope else None


ATTENTIONS: dict[str, type] = {
    "deepseek_v4": CompressedAttention,
    "longcat_flash": LongcatAttention,
    "minimax_m3_vl": BlockAttention,
    "mistral_large4": MistralAttention,
    "qwen4_exp": PoolAttention,
}
INDEXERS: dict[str, type] = {
    "deepseek_v4": EntryIndexer,
    "hy_v4": HyIndexer,
    "hy_v4_vl": HyIndexer,
    "minimax_m3_vl": BlockIndexer,
    "mistral_large4": MistralIndexer,
    "qwen4_exp": PoolIndexer,
}


def cache_layer_of(family: Family) -> type[PagedLayer]:
    return {"latent": PagedLayer, "compressed": CompressedLayer, "grouped": KeyValueLayer}[family.attention]
