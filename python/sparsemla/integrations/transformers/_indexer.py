"""What replaces the `forward` of an indexer."""

import torch
from torch import Tensor, nn

import sparsemla
from sparsemla import Selection
from sparsemla.integrations.transformers._cache import PagedLayer
from sparsemla.integrations.transformers._families import Family, Module
from sparsemla.integrations.transformers._rotary import rotate
from sparsemla.integrations.transformers._step import Step, join


class Indexer:
    """Stores the rows' index keys and selects for each row. Indices count a request's tokens without its padding."""

    def __init__(self, module: Module, family: Family) -> None:
        self.module = module
        self.is_pooled = family.indexer == "pooled"
        self.is_interleaved = family.indexer == "interleaved"

    def __call__(
        self, hidden: Tensor, low_rank_q: Tensor, rotation: Tensor | None, step: Step, layer: PagedLayer
    ) -> Selection:
        module = self.module
        kpool = module.index_kpool if self.is_pooled else 1
        with_tail = kpool > 1 and module.index_kpool_always_select_tail
        cache = layer.index_keys(module.head_dim, kpool)
        keys = module.k_norm(module.wk(hidden))
        if rotation is not None:
            keys = self._rotate(keys[:, None], rotation)[:, 0]
        if self.is_pooled:
            gates = nn.functional.linear(hidden, module.index_kpool_compress_gate).to(keys.dtype)
            ape = module.index_kpool_compress_ape.detach().float()
            sparsemla.append_pooled(cache, keys, gates, ape, layer.tail(keys, kpool), step.batch)
        else:
            sparsemla.append(cache, keys, step.batch)

        # Transformers may keep this projection in float32.
        weights = module.weights_proj(hidden.to(module.weights_proj.weight.dtype)).float()
        weights = weights * (module.softmax_scale * module.n_heads**-0.5)
        k, parts = module.index_topk // kpool, []
        for rows, batch in step.chunks:
            q = module.wq_b(low_rank_q[rows]).unflatten(1, (-1, module.head_dim))
            if rotation is not None:
                q = self._rotate(q, rotation[rows])
            quantized = sparsemla.quantize_index_queries(q, weights[rows])
            parts.append(sparsemla.select(*quantized, cache, batch, k, kpool=kpool, always_select_tail=with_tail))
        return Selection(join([part.indices for part in parts]), join([part.lengths for part in parts]))

    def _rotate(self, x: Tensor, rotation: Tensor) -> Tensor:
        leading, rest = x.tensor_split([self.module.qk_rope_head_dim], dim=-1)
        return torch.cat([rotate(leading, rotation, interleaved=self.is_interleaved), rest], dim=-1)
