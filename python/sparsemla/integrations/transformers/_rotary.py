"""Rotary position embeddings."""

from dataclasses import replace

import torch
from torch import Tensor

from sparsemla import Rotation
from sparsemla.integrations.transformers._step import Rows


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


def trailing_rotation(embeddings: tuple[Tensor, Tensor], rows: Rows, width: int) -> Rotation:
    """Return each row's rotation of neighbouring channels among its last `width`."""
    stride = 2 * embeddings[0].shape[-1] // width  # Later releases give each cosine and sine twice.
    table = rows.pack(torch.cat([part[..., ::stride] for part in embeddings], dim=-1)).float().contiguous()
    return Rotation(table, torch.arange(len(table), device=table.device), interleaved=True, channels="last")


def leading_rotation(embeddings: tuple[Tensor, Tensor], rows: Rows) -> Rotation:
    """Return each row's rotation of the two halves of its first channels."""
    # Older releases of qwen4_exp also give the cached columns.
    halves = [part[:, -rows.shape[1] :].chunk(2, dim=-1)[0] for part in embeddings]
    table = rows.pack(torch.cat(halves, dim=-1)).float().contiguous()
    return Rotation(table, torch.arange(len(table), device=table.device), interleaved=False, channels="first")


def for_rows(rotation: Rotation, rows: slice) -> Rotation:
    """Return the rotation of some of the rows."""
    assert rotation.positions is not None
    return replace(rotation, positions=rotation.positions[rows])
