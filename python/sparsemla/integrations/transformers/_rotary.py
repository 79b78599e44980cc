"""Rotary position embeddings."""

import torch
from torch import Tensor


def rotations(position_embeddings: tuple[Tensor, Tensor] | Tensor) -> Tensor:
    """Return complex `[requests or 1, new, 1, pairs]`. Most models give each cosine and sine twice."""
    if isinstance(position_embeddings, Tensor):  # DeepSeek-V2's are complex already.
        return position_embeddings[:, :, None]
    cos, sin = (part.chunk(2, dim=-1)[0].float() for part in position_embeddings)
    return torch.complex(cos, sin)[:, :, None]


def rotate(x: Tensor, rotation: Tensor, *, interleaved: bool) -> Tensor:
    """Rotate `[rows, heads, 2 * pairs]`. Results are always interleaved, which leaves their products unchanged."""
    wide = x.float()
    real, imaginary = wide.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else wide.chunk(2, dim=-1)
    return torch.view_as_real(torch.complex(real, imaginary) * rotation).flatten(-2).to(x.dtype)
