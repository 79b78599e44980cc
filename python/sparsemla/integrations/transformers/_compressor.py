"""What replaces the `forward` of DeepSeek-V4's compressors, and of the indexer, which has one built in."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

import sparsemla
from sparsemla import Norm, PagedCache, Rotation, Selection
from sparsemla.integrations.transformers._compressed_cache import ROPE_WIDTH, CompressedLayer
from sparsemla.integrations.transformers._families import Family, Module
from sparsemla.integrations.transformers._guards import call_part
from sparsemla.integrations.transformers._patches import check_fused, check_methods, fused_gain
from sparsemla.integrations.transformers._rotary import for_rows, trailing_rotation
from sparsemla.integrations.transformers._step import Step, join


class Entries(NamedTuple):
    """The compressed entries that each of the `requests * new` columns attends to. Padding has none.

    Attributes:
        indices: None for the first `lengths` entries.
        sources: The tensors that the new entries were made from, for autograd.
    """

    cache: PagedCache
    indices: Tensor | None
    lengths: Tensor
    sources: tuple[Tensor, ...]


class Compressor:
    """Stores the entries that the new tokens finish, and says which ones each token attends to."""

    def __init__(self, module: Module, family: Family) -> None:
        self.module = module

    def __call__(
        self, hidden: Tensor, q_resid: Tensor, position_ids: Tensor, step: Step, layer: CompressedLayer, index: int
    ) -> Entries:
        module, tokens = self.module, step.tokens
        check_methods(module)
        cache = layer.entries(module.compress_rate)
        if len(tokens) == 0:
            return Entries(cache, None, torch.zeros_like(step.token_counts()).flatten(), ())
        sources = _compress(module, hidden, step, layer, cache, "tail")
        if getattr(module, "indexer", None) is None:
            indices, lengths = None, tokens.pack(step.token_counts()) // module.compress_rate
        else:
            inputs = hidden, q_resid, position_ids, step, layer
            chosen = call_part(module.indexer, "indexer", index, inputs, Selection)
            indices, lengths = tokens.unpack(chosen.indices).flatten(0, 1), chosen.lengths
        return Entries(cache, indices, tokens.unpack(lengths[:, None]).flatten(), sources)


class EntryIndexer:
    """Stores an index key for each entry, and selects entries for each token."""

    def __init__(self, module: Module, family: Family) -> None:
        self.module = module

    @torch.no_grad()
    def __call__(
        self, hidden: Tensor, q_resid: Tensor, position_ids: Tensor, step: Step, layer: CompressedLayer
    ) -> Selection:
        module, scorer, tokens = self.module, self.module.scorer, step.tokens
        check_methods(module)
        check_fused(scorer)
        cache = layer.index_keys(module.head_dim, module.compress_rate)
        _compress(module, hidden, step, layer, cache, "index_tail")

        q = tokens.pack(module.q_b_proj(q_resid)).unflatten(1, (-1, module.head_dim))
        weights, scale = tokens.pack(scorer.weights_proj(hidden)), scorer.softmax_scale * scorer.weights_scaling
        rotation, parts = _rotation_at(position_ids, module, hidden, step), []
        for chunk in step.chunks:
            quantized = sparsemla.quantize_index_queries(
                q[chunk.rows], weights[chunk.rows], rotation=for_rows(rotation, chunk.rows), weight_scale=scale
            )
            parts.append(
                sparsemla.select(
                    *quantized, cache, chunk.batch, module.index_topk, kpool=module.compress_rate, expand=False
                )
            )
        return Selection(join([part.indices for part in parts]), join([part.lengths for part in parts]))


def _rotation_at(positions: Tensor, module: Module, hidden: Tensor, step: Step) -> Rotation:
    embeddings = module.rotary_emb(hidden, position_ids=positions, layer_type="compress")
    return trailing_rotation(embeddings, step.tokens, ROPE_WIDTH)


def _compress(
    module: Module, hidden: Tensor, step: Step, layer: CompressedLayer, cache: PagedCache, tail_name: str
) -> tuple[Tensor, ...]:
    """Pool the new tokens into `cache`, and return what they were made from."""
    tokens, kpool, eps = step.tokens, module.compress_rate, module.kv_norm.variance_epsilon
    keys, gates, ape = module.kv_proj(hidden), module.gate_proj(hidden), module.position_bias
    gain = fused_gain(module.kv_norm, module.head_dim, eps, hidden.device)
    overlap = keys.shape[2] > module.head_dim
    shape = 2, kpool * (1 + overlap), keys.shape[2]
    tail = layer.tail(tail_name, shape, torch.promote_types(keys.dtype, gates.dtype))
    # Row t is the rotation of a pool that ends at token t. The operation reads the row `kpool - 1` before its position.
    rotation = _rotation_at((step.token_counts() - kpool).clamp(min=0).long(), module, hidden, step)
    positions = torch.arange(kpool - 1, kpool - 1 + len(tokens), device=hidden.device)
    sparsemla.append_pooled(
        cache,
        tokens.pack(keys).to(tail.dtype),
        tokens.pack(gates).to(tail.dtype),
        ape.detach().float(),
        tail,
        tokens.batch,
        max_drafts=layer.max_crop,
        overlap=overlap,
        norm=Norm("rms", gain.detach(), eps=eps),
        rotation=replace(rotation, positions=positions),
    )
    return keys, gates, ape, gain
