"""What replaces the `forward` of an indexer."""

from typing import Literal

import torch
from torch import Tensor, nn

import sparsemla
from sparsemla import PagedCache, Rotation, Selection
from sparsemla.integrations.transformers._cache import PagedLayer
from sparsemla.integrations.transformers._families import Family, Module
from sparsemla.integrations.transformers._norms import fused_norm
from sparsemla.integrations.transformers._patches import check_methods
from sparsemla.integrations.transformers._rotary import for_rows, rotation_of
from sparsemla.integrations.transformers._step import Rows, Step, join


class Indexer:
    """Stores the rows' index keys and selects for each row. Indices count a request's tokens without its padding."""

    rotated_channels: Literal["first", "last"] = "first"

    def __init__(self, module: Module, family: Family) -> None:
        self.module = module
        self.family = family
        self.is_pooled = family.indexer == "pooled"
        self.is_interleaved = family.indexer == "interleaved"

    @torch.no_grad()
    def __call__(
        self,
        hidden_states: Tensor,
        q_resid: Tensor,
        rotation: Tensor | None,
        position_ids: Tensor | None,
        step: Step,
        layer: PagedLayer,
    ) -> Selection:
        module, queries = self.module, step.queries
        check_methods(module)
        kpool = module.index_kpool if self.is_pooled else 1
        with_tail = kpool > 1 and module.index_kpool_always_select_tail
        cache = layer.index_keys(module.head_dim, kpool)
        key_rotation = self._rotation(rotation, step.tokens)
        self._store(hidden_states, key_rotation, step.tokens, layer, cache)

        all_q = queries.pack(self._queries(q_resid, position_ids))
        query_rotation = key_rotation if queries is step.tokens else self._rotation(rotation, queries)
        # Transformers may keep this projection in float32.
        weights = queries.pack(module.weights_proj(hidden_states.to(module.weights_proj.weight.dtype)))
        scale = module.softmax_scale * module.n_heads**-0.5
        k, parts = module.index_topk // kpool, []
        for chunk in step.chunks:
            turn = None if query_rotation is None else for_rows(query_rotation, chunk.rows)
            quantized = sparsemla.quantize_index_queries(
                all_q[chunk.rows], weights[chunk.rows], rotation=turn, weight_scale=scale
            )
            parts.append(
                sparsemla.select(
                    *quantized, cache, chunk.batch, k, kpool=kpool, always_select_tail=with_tail, ends=chunk.visible
                )
            )
        return Selection(join([part.indices for part in parts]), join([part.lengths for part in parts]))

    def _queries(self, q_resid: Tensor, position_ids: Tensor | None) -> Tensor:
        return self.module.wq_b(q_resid).unflatten(2, (-1, self.module.head_dim))

    def _normalised(self, keys: Tensor, dtype: torch.dtype) -> Tensor:
        """Call the keys' norm. `dtype` is that of the layer's input."""
        return self.module.k_norm(keys)

    def _store(
        self, hidden: Tensor, rotation: Rotation | None, tokens: Rows, layer: PagedLayer, cache: PagedCache
    ) -> None:
        module = self.module
        keys = module.wk(hidden)
        # A pool is made of normalised keys, while `append_pooled` would normalise the pool.
        norm = None if self.is_pooled else fused_norm(module.k_norm, self.family, module.head_dim, keys.device)
        keys = tokens.pack(self._normalised(keys, hidden.dtype) if norm is None else keys)
        if len(tokens) == 0:
            return
        if self.is_pooled:
            gates = tokens.pack(nn.functional.linear(hidden, module.index_kpool_compress_gate))
            ape = module.index_kpool_compress_ape.detach().float()
            # Not narrower under autocast, since a static cache is allocated before any key is seen.
            dtype = torch.promote_types(keys.dtype, module.index_kpool_compress_gate.dtype)
            tail = layer.tail("tail", (2, len(ape), module.head_dim), torch.promote_types(dtype, gates.dtype))
            keys, gates = keys.to(tail.dtype), gates.to(tail.dtype)
            sparsemla.append_pooled(cache, keys, gates, ape, tail, tokens.batch, max_drafts=layer.max_crop)
        else:
            sparsemla.append(cache, keys, tokens.batch, norm=norm, rotation=rotation)

    def _rotation(self, table: Tensor | None, rows: Rows) -> Rotation | None:
        if table is None:
            return None
        return rotation_of(table, rows, interleaved=self.is_interleaved, channels=self.rotated_channels)
