"""What replaces the `forward` of an indexer."""

import torch
from torch import Tensor, nn

import sparsemla
from sparsemla import PagedCache, Selection
from sparsemla.integrations.transformers._cache import PagedLayer
from sparsemla.integrations.transformers._families import Family, Module
from sparsemla.integrations.transformers._patches import check_methods
from sparsemla.integrations.transformers._rotary import rotate
from sparsemla.integrations.transformers._step import Rows, Step, join


class Indexer:
    """Stores the rows' index keys and selects for each row. Indices count a request's tokens without its padding."""

    def __init__(self, module: Module, family: Family) -> None:
        self.module = module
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
        self._store(hidden_states, rotation, step.tokens, layer, cache)

        all_q = queries.pack(self._queries(q_resid, position_ids))
        rotation = None if rotation is None else queries.pack(rotation)
        # Transformers may keep this projection in float32.
        weights = queries.pack(module.weights_proj(hidden_states.to(module.weights_proj.weight.dtype))).float()
        weights = weights * (module.softmax_scale * module.n_heads**-0.5)
        k, parts = module.index_topk // kpool, []
        for chunk in step.chunks:
            q = all_q[chunk.rows] if rotation is None else self._rotate(all_q[chunk.rows], rotation[chunk.rows])
            quantized = sparsemla.quantize_index_queries(q, weights[chunk.rows])
            parts.append(
                sparsemla.select(
                    *quantized, cache, chunk.batch, k, kpool=kpool, always_select_tail=with_tail, ends=chunk.visible
                )
            )
        return Selection(join([part.indices for part in parts]), join([part.lengths for part in parts]))

    def _queries(self, q_resid: Tensor, position_ids: Tensor | None) -> Tensor:
        return self.module.wq_b(q_resid).unflatten(2, (-1, self.module.head_dim))

    def _keys(self, hidden: Tensor) -> Tensor:
        return self.module.k_norm(self.module.wk(hidden))

    def _store(
        self, hidden: Tensor, rotation: Tensor | None, tokens: Rows, layer: PagedLayer, cache: PagedCache
    ) -> None:
        module = self.module
        keys = tokens.pack(self._keys(hidden))
        if len(tokens) == 0:
            return
        if rotation is not None:
            keys = self._rotate(keys[:, None], tokens.pack(rotation))[:, 0]
        if self.is_pooled:
            gates = tokens.pack(nn.functional.linear(hidden, module.index_kpool_compress_gate))
            ape = module.index_kpool_compress_ape.detach().float()
            tail = layer.tail("tail", (2, len(ape), module.head_dim), torch.promote_types(keys.dtype, gates.dtype))
            keys, gates = keys.to(tail.dtype), gates.to(tail.dtype)
            sparsemla.append_pooled(cache, keys, gates, ape, tail, tokens.batch, max_drafts=layer.max_crop)
        else:
            sparsemla.append(cache, keys, tokens.batch)

    def _rotate(self, x: Tensor, rotation: Tensor) -> Tensor:
        leading, rest = x.tensor_split([self.module.qk_rope_head_dim], dim=-1)
        return torch.cat([rotate(leading, rotation, interleaved=self.is_interleaved), rest], dim=-1)
