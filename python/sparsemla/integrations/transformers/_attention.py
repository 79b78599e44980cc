"""What replaces the `forward` of a module with latent attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import StaticCache

import sparsemla
from sparsemla import Keys, Norm, PagedCache, Rotation, Selection
from sparsemla.integrations.transformers._cache import LATENT_WIDTH, PackedLayer, PagedLayer, cache_in, paged_layer
from sparsemla.integrations.transformers._compilation import outside_graph
from sparsemla.integrations.transformers._families import Family, Module, keeps_cache
from sparsemla.integrations.transformers._guards import FOREIGN_PART, WithoutGradient, call_part, checked_step
from sparsemla.integrations.transformers._norms import fused_norm
from sparsemla.integrations.transformers._release import CACHES_EXPANDED_KEYS
from sparsemla.integrations.transformers._rotary import for_rows, rotation_of, rotation_table
from sparsemla.integrations.transformers._step import Rows, Step, join
from sparsemla.integrations.transformers._up_projection import TOLERANCES, UpProjection, is_plain_linear, up_projection

_with_any_shapes = outside_graph("sparsemla's attention is compiled only with a StaticCache")
_with_gradients = outside_graph("sparsemla's attention is compiled only under torch.no_grad() or inference_mode()")
_with_probes = outside_graph(
    "sparsemla's attention is compiled only if kv_b_proj is a plain nn.Linear, and has been since the cache was empty: "
    "merge its adapters and remove its hooks"
)


class Projections(NamedTuple):
    """A layer's input after its projections and norms, each `[requests, new, width]`.

    Attributes:
        q_resid: What the indexer makes its queries from.
        q: The heads' queries, before absorption.
        latents: What `kv_b_proj` would expand.
        rope: The key channels that all heads share. There may be none.
        norm: The latents' norm, if it is left to `append`.
    """

    q_resid: Tensor
    q: Tensor
    latents: Tensor
    rope: Tensor
    norm: Norm | None = None


class LatentAttention:
    """Attends to cached latents. `kv_b_proj` is applied to queries and results, so no key or value is expanded.

    Submodules get `[requests, new, width]`, padding included, because hooks and adapters index those axes.
    """

    fuses_norm = True  # Whether nothing comes between the latents' norm and the cache.

    def __init__(self, module: Module, family: Family) -> None:
        self.module = module
        self.family = family

    def __call__(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor] | Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        prev_topk_indices: Selection | None = None,
        sparsemla_step: Step | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        arguments = hidden_states, position_embeddings, attention_mask, prev_topk_indices, sparsemla_step, kwargs
        if sparsemla_step is None or not sparsemla_step.is_fixed:
            run = _with_any_shapes
        elif torch.is_grad_enabled():
            run = _with_gradients
        elif not is_plain_linear(self.module.kv_b_proj, hidden_states.device) or self._was_probed(cache_in(kwargs)):
            run = _with_probes
        else:
            return self._forward(*arguments)
        results: tuple[Any, ...] = run(self._forward, *arguments)
        return results

    def _was_probed(self, cache: StaticCache) -> bool:
        return keeps_cache(self.module) and cache.layers[self.module.layer_idx].is_probed

    def _forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor] | Tensor | None,
        attention_mask: Tensor | None,
        prev_topk_indices: Selection | None,
        step: Step | None,
        kwargs: dict[str, Any],
    ) -> tuple[Any, ...]:
        module = self.module
        step = checked_step(module, hidden_states, attention_mask, step, kwargs)
        projected = self._project(hidden_states, position_embeddings, kwargs)
        up, up_sources = up_projection(module, projected.latents)
        rotation = None if position_embeddings is None else rotation_table(position_embeddings).to(hidden_states.device)
        token_rotation = self._rotation(rotation, step.tokens)
        query_rotation = token_rotation if step.queries is step.tokens else self._rotation(rotation, step.queries)
        sinks = module.sinks if self.family.has_sinks else None

        layer = self._advance(cache_in(kwargs), up, step)
        if len(step.queries) == 0:  # A chunk of a prompt can be all padding.
            selection, rows = None, projected.q.new_zeros(0, up.matrices.shape[1] * module.v_head_dim)
        else:
            cache = self._store(projected, token_rotation, step, layer, kwargs)
            inputs = hidden_states, projected.q_resid, rotation, kwargs.get("position_ids"), step, layer
            selection = self._select(inputs, prev_topk_indices)
            rows = self._attend(projected.q, query_rotation, sinks, up, cache, selection, step)
        values = step.queries.unpack(rows)
        if torch.is_grad_enabled():
            gains = [] if projected.norm is None else module.kv_a_layernorm.parameters()
            values = WithoutGradient.apply(values, *projected[:4], *gains, rotation, sinks, *up_sources)
        if self.family.gate:
            gates = getattr(module, self.family.gate)(hidden_states).sigmoid()
            values = (values.unflatten(2, (gates.shape[2], -1)) * gates[..., None]).flatten(2)
        output = module.o_proj(values)
        return (output, None, selection) if self.family.shares_indices else (output, None)

    def _project(self, hidden: Tensor, position_embeddings: Any, kwargs: dict[str, Any]) -> Projections:
        module = self.module
        if getattr(module, "q_lora_rank", None) is None:  # Early releases of bailing_hybrid lack it.
            q_resid, q = hidden, module.q_proj(hidden)
        else:
            q_resid = module.q_a_layernorm(module.q_a_proj(hidden))
            q = module.q_b_proj(q_resid)
        return Projections(q_resid, q, *self._compress(hidden))

    def _compress(self, hidden: Tensor) -> tuple[Tensor, Tensor, Norm | None]:
        module, norm = self.module, None
        latents, rope = module.kv_a_proj_with_mqa(hidden).tensor_split([LATENT_WIDTH], dim=-1)
        # Any other kv_b_proj is called on the normalised latents.
        if self.fuses_norm and is_plain_linear(module.kv_b_proj, latents.device):
            norm = fused_norm(module.kv_a_layernorm, self.family, LATENT_WIDTH, latents.device)
        return module.kv_a_layernorm(latents) if norm is None else latents, rope, norm

    def _advance(self, cache: Any, up: UpProjection, step: Step) -> PagedLayer:
        """Return this layer's part of the cache, with the step's tokens counted."""
        if not keeps_cache(self.module):
            return PagedLayer(step.cache_format)
        if isinstance(cache, StaticCache):
            layer: PagedLayer = cache.layers[self.module.layer_idx]  # The decoder has allocated it.
        elif step.packed_pages is None:
            layer = paged_layer(PagedLayer, cache, self.module.layer_idx, step)
        else:
            layer = PackedLayer(step.cache_format, step.packed_pages)
        if CACHES_EXPANDED_KEYS and self.family.indexer and cache is not None and not torch.compiler.is_compiling():
            _check_same_projection(up, layer, len(step.mask))
        layer.advance(step)
        return layer

    def _store(
        self, projected: Projections, rotation: Rotation | None, step: Step, layer: PagedLayer, kwargs: dict[str, Any]
    ) -> PagedCache:
        tokens = step.tokens
        latents, rope = tokens.pack(projected.latents), tokens.pack(projected.rope)
        cache = layer.latents(LATENT_WIDTH + rope.shape[1])
        if len(tokens) == 0:
            return cache
        dtype = torch.promote_types(latents.dtype, rope.dtype)  # They can differ under autocast.
        rows = (latents.to(dtype), rope.to(dtype)) if rope.shape[1] > 0 else latents
        return sparsemla.append(cache, rows, tokens.batch, norm=projected.norm, rotation=rotation)

    def _select(self, inputs: tuple[Any, ...], earlier: Any) -> Selection | None:
        if self.family.indexer is None:
            return None
        indexer, index = self.module.indexer, self.module.layer_idx
        if indexer is not None:
            return call_part(indexer, "indexer", index, inputs, Selection)
        if earlier is None:
            raise ValueError(f"layer {index} shares its indices, but the layer before it selected none")
        if not isinstance(earlier, Selection):
            raise ValueError(FOREIGN_PART.format("indexer", index))
        return earlier

    def _attend(
        self,
        q: Tensor,
        rotation: Rotation | None,
        sinks: Tensor | None,
        up: UpProjection,
        cache: PagedCache,
        selection: Selection | None,
        step: Step,
    ) -> Tensor:
        """Return `[queries, heads * value width]`."""
        heads = step.queries.pack(q).unflatten(1, (-1, self.module.qk_head_dim))
        outputs = []
        for chunk in step.chunks:
            content, rope = heads[chunk.rows].tensor_split([up.key_width], dim=-1)
            absorbed: Any = up.absorb(content, chunk.requests).bfloat16()
            if rotation is not None:
                rope = sparsemla.norm_rope(rope, rotation=for_rows(rotation, chunk.rows))
            if rope.shape[2] > 0:
                absorbed = absorbed, rope.bfloat16()
            if selection is None:
                keys = Keys(cache, lengths=chunk.visible)
            else:
                keys = Keys(cache, selection.indices[chunk.rows], selection.lengths[chunk.rows])
            latents, lse = sparsemla.attention(absorbed, keys, chunk.batch, scale=self.module.scaling)
            values = up.expand(latents, lse, chunk.requests, q.dtype)
            if sinks is not None:
                # Not attention's own `sinks`: a bias of kv_b_proj shifts the logits, and shrinks with the values.
                lse = lse + self.module.scaling * up.key_bias_products(content, chunk.requests)
                values = (values * (lse - sinks.detach()).sigmoid()[:, :, None]).to(q.dtype)
            outputs.append(values.flatten(1))
        return join(outputs)

    def _rotation(self, table: Tensor | None, rows: Rows) -> Rotation | None:
        rope = self.family.rope
        if table is None or rope is None:
            return None
        interleaved = self.module.config.rope_interleave if rope == "configured" else rope == "interleaved"
        return rotation_of(table, rows, interleaved=bool(interleaved), channels="last")


def _check_same_projection(up: UpProjection, layer: PagedLayer, requests: int) -> None:
    """A model that caches keys and values leaves them as an earlier adapter made them, which latents cannot do."""
    earlier, tolerance = layer.tensors.get("projection"), TOLERANCES[torch.bfloat16]
    layer.is_probed |= up.is_probed
    if earlier is None:
        # Compiled calls, which take only a plain projection, leave no fingerprint.
        has_changed = up.is_probed and layer.get_seq_length() > 0
    else:
        has_changed = (
            layer.is_probed and ((up.fingerprint() - earlier).norm(dim=-1) > tolerance * earlier.norm(dim=-1)).any()
        )
    if has_changed:
        raise ValueError(
            "kv_b_proj's adapters or hooks have changed since the cache was filled. Transformers 5.17 would apply "
            "the change to new tokens alone, which sparsemla cannot: start a new cache, or upgrade Transformers"
        )
    if earlier is None:
        layer.tensors["projection"] = up.fingerprint().expand(requests, -1, -1)
