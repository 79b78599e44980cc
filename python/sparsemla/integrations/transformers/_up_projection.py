"""Absorbs `kv_b_proj` into queries and results, which is right only if it is an affine map of each latent."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sparsemla.integrations.transformers._cache import LATENT_WIDTH
from sparsemla.integrations.transformers._families import Module
from sparsemla.integrations.transformers._patches import has_hooks, is_plain
from sparsemla.integrations.transformers._step import CHUNK_ROWS, join

# How far the module may be from its affine map, relative to the terms of its sums. Each is several times the rounding
# error of the type (TF32 for float32), or of a quantised layer's FP8 activations.
TOLERANCES = {torch.float32: 2**-9, torch.float16: 2**-7, torch.bfloat16: 2**-6}
QUANTISED_TOLERANCE = 2**-4


@dataclass(frozen=True)
class UpProjection:
    """`kv_b_proj` as an affine map.

    Attributes:
        matrices: `[1 or requests, heads, key width + value width, 512]`. Requests may have different adapters.
        biases: `[1 or requests, heads, key width + value width]`, or None.
        key_width: Where each head's value starts.
        is_probed: Whether it was recovered from calls of the module, and not read from its parameters.
    """

    matrices: Tensor
    biases: Tensor | None
    key_width: int
    is_probed: bool

    def absorb(self, q: Tensor, requests: Tensor) -> Tensor:
        """Turn `[rows, heads, key width]` into queries for latents. The keys' bias cancels in the softmax."""
        return _per_head_product(q.to(_compute_type(q.dtype)), self.matrices[:, :, : self.key_width], requests)

    def expand(self, latents: Tensor, lse: Tensor, requests: Tensor, dtype: torch.dtype) -> Tensor:
        """Turn attention's results into `[rows, heads, value width]`."""
        values = _per_head_product(latents.to(_compute_type(dtype)), self.matrices[:, :, self.key_width :].mT, requests)
        if self.biases is not None:
            biases = self.biases[requests if len(self.biases) > 1 else 0, :, self.key_width :]
            values = values + biases * ~lse.isneginf()[:, :, None]  # A row that sees no key has no value.
        return values.to(dtype)

    def key_bias_products(self, q: Tensor, requests: Tensor) -> Tensor | float:
        """Return `[rows, heads]`: what `absorb` leaves out of a head's products. It matters beside a sink."""
        if self.biases is None:
            return 0.0
        return (q.float() * self.biases[requests if len(self.biases) > 1 else 0, :, : self.key_width]).sum(-1)

    def fingerprint(self) -> Tensor:
        """Return `[1 or requests, heads, key width + value width]`, the result for a fixed latent."""
        matrices = self.matrices.to(_compute_type(self.matrices.dtype))
        latent = torch.arange(LATENT_WIDTH, device=matrices.device).square().sin().to(matrices.dtype)
        with torch.autocast(latent.device.type, enabled=False):
            return (matrices @ latent).float() + (0 if self.biases is None else self.biases)


def up_projection(attention: Module, latents: Tensor) -> tuple[UpProjection, list[Tensor]]:
    """Return the map for a call with `[requests, new, 512]` latents, and the tensors that it depends on."""
    module, key_width = attention.kv_b_proj, attention.qk_nope_head_dim
    heads = (-1, key_width + attention.v_head_dim)
    if is_plain_linear(module, latents.device):
        biases = None if module.bias is None else module.bias.detach().view(1, *heads)
        matrices = module.weight.detach().unflatten(0, heads)[None]
        return UpProjection(matrices, biases, key_width, is_probed=False), list(module.parameters())

    refusal = (
        f"sparsemla absorbs kv_b_proj, which must apply one affine map to all of a request's tokens. In layer "
        f"{attention.layer_idx}, a hook, an adapter, dropout or a replaced forward"
    )
    try:
        matrices, biases = _probe(module, latents.detach())
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError, ValueError) as error:
        raise ValueError(f"{refusal} fails on {LATENT_WIDTH + 1} other tokens: {error}") from error
    up = UpProjection(matrices.unflatten(1, heads), biases.unflatten(1, heads), key_width, is_probed=True)
    expanded = module(latents[:, None].clone())[:, 0]
    tolerance = QUANTISED_TOLERANCE if _is_quantised(module) else TOLERANCES[expanded.dtype]
    if torch.stack(list(_departures(up, latents.detach(), expanded.detach(), tolerance))).any():
        raise ValueError(f"{refusal} makes it do something else")
    return up, [expanded]


def is_plain_linear(module: Module, device: torch.device) -> bool:
    return type(module) is nn.Linear and is_plain(module, device)


@torch.no_grad()
def _probe(module: Module, latents: Tensor) -> tuple[Tensor, Tensor]:
    """Return `[1 or requests, outputs, 512]` and `[1 or requests, outputs]`, from results for unit vectors and 0."""
    # Hooks tell a module which request has which adapter.
    requests = len(latents) if any(map(has_hooks, module.modules())) else 1
    # A power of two near the largest activation, since a quantiser would clip a longer vector.
    length = latents.abs().nan_to_num(0, 0).amax().float().log2().floor().nan_to_num(neginf=0).exp2()
    device = latents.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else latents.dtype
    if dtype == torch.bfloat16 and not _is_quantised(module):
        length *= 16  # About a latent's norm. With eight bits, a bias would drown the result for a shorter vector.
    vectors = torch.eye(LATENT_WIDTH + 1, LATENT_WIDTH, device=latents.device) * length
    results = module(vectors.to(latents.dtype).repeat(requests, 1, 1, 1))
    if results.shape[1:-1] != (1, LATENT_WIDTH + 1):
        raise ValueError(f"its result is {list(results.shape)}")
    results = results[:, 0].to(_compute_type(results.dtype))
    return (results[:, :-1] - results[:, -1:]).div_(length).mT, results[:, -1].clone()


def _is_quantised(module: Module) -> bool:
    tensors = [*module.parameters(), *module.buffers()]
    # Some quantisers keep their bytes inside a subclass of tensor, which then names them.
    wrappers = [tensor for tensor in tensors if hasattr(tensor, "__tensor_flatten__")]
    tensors += [getattr(wrapper, name) for wrapper in wrappers for name in wrapper.__tensor_flatten__()[0]]
    return any(isinstance(t, Tensor) and t.element_size() == 1 and t.dtype != torch.bool for t in tensors)


def _departures(up: UpProjection, latents: Tensor, expanded: Tensor, tolerance: float) -> Iterator[Tensor]:
    """For each piece of the tokens, yield whether any head's key or value is not what `up` gives."""
    assert up.biases is not None
    columns = max(CHUNK_ROWS // len(latents), 1)
    expanded = expanded.unflatten(-1, up.biases.shape[1:])
    floor = torch.finfo(expanded.dtype).tiny ** 2
    with torch.autocast(latents.device.type, enabled=False):
        for part in (slice(up.key_width), slice(up.key_width, None)):
            matrices, biases = up.matrices[:, :, part].float(), up.biases[:, None, :, part].float()
            gains = torch.linalg.vector_norm(matrices, dim=2).square()
            for x, found in zip(latents.split(columns, 1), expanded[..., part].split(columns, 1), strict=True):
                expected = torch.einsum("btl,bhwl->bthw", x.float(), matrices) + biases
                size = x.float().square() @ gains.mT + expected.square().sum(-1) + biases.square().sum(-1)
                is_close = (found - expected).square().sum(-1) <= tolerance**2 * size + floor
                yield (found.isfinite().all(-1) & ~is_close).any()


def _compute_type(dtype: torch.dtype) -> torch.dtype:
    """Absorbed queries and averaged latents can leave float16's range where keys and values do not."""
    return torch.bfloat16 if dtype == torch.bfloat16 else torch.float32


def _per_head_product(x: Tensor, matrices: Tensor, requests: Tensor) -> Tensor:
    """Multiply `[rows, heads, m]` by `[1 or requests, heads, m, n]`. `requests` is `[rows]`."""
    matrices = matrices.to(x.dtype)
    with torch.autocast(x.device.type, enabled=False):
        if len(matrices) == 1:
            return torch.bmm(x.transpose(0, 1), matrices[0]).transpose(0, 1)
        order = requests.argsort(stable=True)  # With fixed shapes, the padding of all requests comes last.
        pairs = zip(x[order].split(requests.bincount(minlength=len(matrices)).tolist()), matrices, strict=True)
        products = join([torch.bmm(part.transpose(0, 1), matrix).transpose(0, 1) for part, matrix in pairs])
        return products[order.argsort()]
