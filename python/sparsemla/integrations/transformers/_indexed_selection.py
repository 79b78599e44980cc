"""What replaces the `forward` of the indexers of grouped-query models."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import sparsemla
from sparsemla import Norm, PagedCache, Rotation, Selection
from sparsemla.integrations.transformers._families import Family, Module
from sparsemla.integrations.transformers._indexed_cache import KeyValueLayer
from sparsemla.integrations.transformers._patches import check_methods, fused_gain
from sparsemla.integrations.transformers._rotary import for_rows
from sparsemla.integrations.transformers._step import Step, join


class PoolIndexer:
    """Qwen4's: all heads share the best pools and the unfinished one. Indices count tokens without padding."""

    def __init__(self, module: Module, family: Family) -> None:
        self.module = module

    @torch.no_grad()
    def __call__(self, hidden: Tensor, rotation: Rotation, step: Step, layer: KeyValueLayer) -> Selection:
        module, tokens = self.module, step.tokens
        check_methods(module)
        width, kpool = module.index_head_dim, module.compress_ratio
        heads = module.index_qk_proj(hidden).unflatten(2, (-1, width))
        q, keys = tokens.pack(module.q_layernorm(heads[:, :, :-1])), tokens.pack(heads[:, :, -1])

        cache, tail = layer.index_keys(width, kpool), layer.tail("tail", (1, kpool, width), keys.dtype)
        eps = module.k_layernorm.eps
        sparsemla.append_pooled(
            cache,
            keys.to(tail.dtype),
            None,
            None,
            tail,
            tokens.batch,
            max_drafts=layer.max_crop,
            kpool=kpool,
            norm=Norm("rms", fused_gain(module.k_layernorm, width, eps, hidden.device), eps=eps),
            rotation=_pool_rotation(rotation, step, layer, kpool),
        )
        options = {"kpool": kpool, "always_select_tail": kpool > 1}
        return _select(q, rotation, cache, step, module.token_budget // kpool, options)


class BlockIndexer:
    """MiniMax-M3's: each key head has its own best blocks. Blocks count columns, padding included."""

    def __init__(self, module: Module, family: Family) -> None:
        self.module = module

    @torch.no_grad()
    def __call__(self, hidden: Tensor, rotation: Rotation, step: Step, layer: KeyValueLayer) -> Selection:
        module, columns, width = self.module, step.tokens, self.module.head_dim
        check_methods(module)
        q = columns.pack(module.q_norm(module.q_proj(hidden).unflatten(2, (-1, width))))
        keys = columns.pack(module.k_norm(module.k_proj(hidden)[:, :, None]))[:, 0]
        cache = sparsemla.append(layer.index_keys(width, 1), keys, columns.batch, rotation=rotation)
        options = {"relu": False, "groups": q.shape[1], "block": module.block_size, "last": module.local_blocks}
        return _select(q, rotation, layer.with_holes(cache), step, module.topk_blocks, options)


def _pool_rotation(rotation: Rotation, step: Step, layer: KeyValueLayer, kpool: int) -> Rotation:
    """A pool takes its first token's rotation. That is kept, since no count gives the coordinates within an image."""
    stored = layer.pool_rotations(rotation.table.shape[1], kpool)
    positions = step.tokens.pack(step.token_counts()).long() - 1
    requests = join([chunk.requests for chunk in step.chunks])
    table, pools = stored.flatten(0, 1), requests * stored.shape[1] + positions // kpool
    is_first = positions % kpool == 0
    table[pools[is_first]] = rotation.table[is_first]
    # The operation reads the row `kpool - 1` before the position of a pool's last token.
    return replace(rotation, table=table, positions=pools + (kpool - 1))


def _select(q: Tensor, rotation: Rotation, cache: PagedCache, step: Step, k: int, options: dict[str, Any]) -> Selection:
    parts = []
    for chunk in step.chunks:
        rotated = sparsemla.norm_rope(q[chunk.rows], rotation=for_rows(rotation, chunk.rows)).bfloat16()
        parts.append(sparsemla.select(rotated, None, cache, chunk.batch, k, **options))
    return Selection(join([part.indices for part in parts]), join([part.lengths for part in parts]))
