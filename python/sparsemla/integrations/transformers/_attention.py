"""What replaces the `forward` of an attention module."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

import sparsemla
from sparsemla import Keys, PagedCache, Selection
from sparsemla.integrations.transformers._cache import LATENT_WIDTH, PagedLayer, cache_in, paged_layer
from sparsemla.integrations.transformers._families import Family, Module
from sparsemla.integrations.transformers._rotary import rotate, rotations
from sparsemla.integrations.transformers._step import Step, join


class LatentAttention:
    """Attends to cached latents. `kv_b_proj` is applied to queries and results, so no key or value is expanded."""

    def __init__(self, module: Module, family: Family) -> None:
        self.module = module
        self.family = family
        self.is_interleaved = family.indexer is not None or module.config.rope_interleave

    @torch.compiler.disable
    def __call__(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        *,
        prev_topk_indices: Selection | None = None,
        sparsemla_step: Step | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        if sparsemla_step is None:
            raise ValueError("with sparsemla, attention runs only within a call of the whole model, as in model(...)")
        _check_input(hidden_states)
        step = sparsemla_step.on(hidden_states.device)
        layer = paged_layer(cache_in(kwargs), self.module.layer_idx, step.cache_format)
        layer.advance(step)
        with torch.no_grad():
            rows, selection = step.pack(hidden_states.detach()), None
            if len(rows) > 0:  # A chunk of a prompt can be all padding.
                rotation = None if position_embeddings is None else rotations(position_embeddings, step)
                rows, selection = self._attend(rows, rotation, step, layer, prev_topk_indices)
            output = step.unpack(rows)
        if torch.is_grad_enabled():
            output = _WithoutGradient.apply(output, hidden_states, *self.module.parameters())
        return (output, None, selection) if self.family.shares_indices else (output, None)

    def _attend(
        self, hidden: Tensor, rotation: Tensor | None, step: Step, layer: PagedLayer, selection: Selection | None
    ) -> tuple[Tensor, Selection | None]:
        module = self.module
        cache = self._store(hidden, rotation, step, layer)
        if module.q_lora_rank is None:
            q_input, q_proj = hidden, module.q_proj
        else:
            q_input, q_proj = module.q_a_layernorm(module.q_a_proj(hidden)), module.q_b_proj
        if self.family.indexer and module.indexer is not None:
            selection = module.indexer(hidden, q_input, rotation, step, layer)
        elif self.family.indexer and selection is None:
            raise ValueError(f"layer {module.layer_idx} shares its indices, but the layer before it selected none")

        key_up, value_up = self._up_projections(hidden)
        outputs = []
        for rows, batch in step.chunks:
            heads = q_proj(q_input[rows]).unflatten(1, (-1, module.qk_head_dim))
            content, rope = heads.tensor_split([module.qk_nope_head_dim], dim=-1)
            q: Any = _per_head_product(content, key_up).bfloat16()
            if rotation is not None:
                q = q, rotate(rope, rotation[rows], interleaved=self.is_interleaved).bfloat16()
            keys = Keys(cache) if selection is None else Keys(cache, selection.indices[rows], selection.lengths[rows])
            latents, _ = sparsemla.attention(q, keys, batch, scale=module.scaling)
            outputs.append(module.o_proj(_per_head_product(latents.to(value_up.dtype), value_up.mT).flatten(1)))
        return join(outputs), selection

    def _store(self, hidden: Tensor, rotation: Tensor | None, step: Step, layer: PagedLayer) -> PagedCache:
        latents, rope = self.module.kv_a_proj_with_mqa(hidden).tensor_split([LATENT_WIDTH], dim=-1)
        rows = self.module.kv_a_layernorm(latents)
        if rotation is not None:
            rows = torch.cat([rows, rotate(rope[:, None], rotation, interleaved=self.is_interleaved)[:, 0]], dim=-1)
        return sparsemla.append(layer.latents(rows.shape[1]), rows, step.batch)

    def _up_projections(self, like: Tensor) -> tuple[Tensor, ...]:
        """Return `kv_b_proj` as `[heads, key width, 512]` and `[heads, value width, 512]`."""
        module, projection = self.module, self.module.kv_b_proj
        if _is_its_weight(projection) and projection.weight.device == like.device:
            matrix = projection.weight
        else:
            # Quantised, offloaded, sharded or with an adapter: any linear map shows its matrix on the identity.
            matrix = projection(torch.eye(LATENT_WIDTH, dtype=like.dtype, device=like.device)).T
        widths = [module.qk_nope_head_dim, module.v_head_dim]
        return matrix.unflatten(0, (-1, sum(widths))).split(widths, dim=1)


class _WithoutGradient(torch.autograd.Function):
    """Lets a forward pass run outside `no_grad`, and a backward pass fail instead of leaving attention out."""

    @staticmethod
    def forward(context: Any, output: Tensor, *sources: Tensor) -> Tensor:
        return output.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("sparsemla's attention has no backward pass: train a model that was not passed to enable()")


def _check_input(hidden_states: Tensor) -> None:
    if hidden_states.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"sparsemla needs a model in float32, bfloat16 or float16, not {hidden_states.dtype}")
    if hidden_states.device.type not in ("cpu", "cuda"):
        raise ValueError(f"sparsemla needs a model on the CPU or a CUDA device, not on {hidden_states.device}")


def _is_its_weight(projection: Module) -> bool:
    """Quantisers and wrappers change the module's class or the weight's, or add a scale."""
    kinds = [type(tensor) for tensor in (*projection.parameters(), *projection.buffers())]
    return type(projection) is nn.Linear and kinds == [nn.Parameter]


def _per_head_product(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiply `[rows, heads, m]` by `[heads, m, n]`."""
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)
