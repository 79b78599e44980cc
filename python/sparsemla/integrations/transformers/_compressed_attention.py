"""What replaces the `forward` of DeepSeek-V4's attention."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import sparsemla
from sparsemla import Batch, Keys, PagedCache, Rotation
from sparsemla.integrations.transformers._cache import cache_in, paged_layer
from sparsemla.integrations.transformers._compressed_cache import ROPE_WIDTH, CompressedLayer
from sparsemla.integrations.transformers._compressor import Entries
from sparsemla.integrations.transformers._families import Family, Module
from sparsemla.integrations.transformers._guards import WithoutGradient, call_part, checked_step
from sparsemla.integrations.transformers._rotary import for_rows, trailing_rotation
from sparsemla.integrations.transformers._step import Chunk, Step, join


class CompressedAttention:
    """Attends to a window of recent columns, to sinks and, with a compressor, to its entries, in one softmax."""

    def __init__(self, module: Module, family: Family) -> None:
        self.module = module

    @torch.compiler.disable
    def __call__(
        self,
        hidden_states: Tensor,
        position_embeddings: Any = None,
        position_ids: Tensor | None = None,
        attention_mask: Any = None,
        *,
        sparsemla_step: Step | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        module, index = self.module, self.module.layer_idx
        step = checked_step(module, hidden_states, attention_mask, sparsemla_step, kwargs)
        q_resid = module.q_a_norm(module.q_a_proj(hidden_states))
        q = module.q_b_norm(module.q_b_proj(q_resid).unflatten(2, (-1, module.head_dim)).transpose(1, 2))
        kv = module.kv_norm(module.kv_proj(hidden_states))

        layer = paged_layer(CompressedLayer, cache_in(kwargs), index, step)
        layer.advance(step)
        entries = None
        if module.compressor is not None:
            inputs = hidden_states, q_resid, position_ids, step, layer, index
            entries = call_part(module.compressor, "compressor", index, inputs, Entries)
        columns = step.by_column()
        embeddings = tuple(part.to(q.device) for part in position_embeddings[module.rope_layer_type])
        rotation = trailing_rotation(embeddings, columns.tokens, ROPE_WIDTH)
        batch = _in_window(columns.tokens.batch, layer)
        window = sparsemla.append(layer.window(), columns.tokens.pack(kv), batch, rotation=rotation)
        rows = columns.tokens.pack(q.transpose(1, 2))
        pieces = [self._attend(rows, rotation, window, entries, layer, chunk) for chunk in columns.chunks]
        layer.slide(module.sliding_window)

        values = join(pieces).to(kv.dtype).reshape(*columns.tokens.shape, module.config.o_groups, -1)
        if torch.is_grad_enabled():
            sources = () if entries is None else entries.sources
            values = WithoutGradient.apply(values, q, kv, module.sinks, *embeddings, *sources)
        return module.o_b_proj(module.o_a_proj(values).flatten(2)), None

    def _attend(
        self,
        q: Tensor,
        rotation: Rotation,
        window: PagedCache,
        entries: Entries | None,
        layer: CompressedLayer,
        chunk: Chunk,
    ) -> Tensor:
        """Return the chunk's `[rows, heads, width]`."""
        module, rows = self.module, chunk.rows
        rotation, extra = for_rows(rotation, rows), None
        if entries is not None:
            indices = None if entries.indices is None else entries.indices[rows]
            extra = Keys(entries.cache, indices, entries.lengths[rows])
        out, _ = sparsemla.attention(
            sparsemla.norm_rope(q[rows], rotation=rotation).bfloat16(),
            Keys(window, _window_indices(chunk, layer, module.sliding_window)),
            _in_window(chunk.batch, layer),
            scale=module.scaling,
            extra=extra,
            sinks=module.sinks.detach().float(),
        )
        # The values are the rotated keys, so the result is rotated back.
        return sparsemla.norm_rope(out.to(q.dtype), rotation=replace(rotation, inverse=True))


def _in_window(batch: Batch, layer: CompressedLayer) -> Batch:
    return Batch(batch.row_offsets, batch.cache_lengths - layer.first_column)


def _window_indices(chunk: Chunk, layer: CompressedLayer, size: int) -> Tensor:
    """List each row's last `size` columns, with -1 for padding, which the mask `SlidingWindow` could not hide."""
    batch, requests = chunk.batch, chunk.requests
    rows = torch.arange(len(requests), device=requests.device)
    own = rows - batch.row_offsets[requests] + batch.cache_lengths[requests]
    columns = own[:, None] + torch.arange(1 - size, 1, device=requests.device)
    is_token = layer.mask[requests[:, None], columns.clamp(min=0)] & (columns >= 0)
    return torch.where(is_token, columns - layer.first_column, -1).int()
