"""Rotary position embeddings."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from sparsemla import Rotation
from sparsemla.integrations.transformers._step import Rows


def rotation_table(embeddings: tuple[Tensor, Tensor] | Tensor) -> Tensor:
    """Return f32 `[requests or 1, new, channels]`: cosines, then sines. Most models give each of them twice."""
    if isinstance(embeddings, Tensor):  # DeepSeek-V2's are complex.
        return torch.view_as_real(embeddings).mT.flatten(2).float()
    return torch.cat([part.chunk(2, dim=-1)[0] for part in embeddings], dim=-1).float()


def rotation_of(table: Tensor, rows: Rows, *, interleaved: bool, channels: Literal["first", "last"]) -> Rotation:
    """Return each row's rotation, from a table in the shape of `rotation_table`'s."""
    table = rows.pack(table).float().contiguous()
    return Rotation(table, torch.arange(len(table), device=table.device), interleaved=interleaved, channels=channels)


def trailing_rotation(embeddings: tuple[Tensor, Tensor], rows: Rows, width: int) -> Rotation:
    """Return each row's rotation of neighbouring channels among its last `width`."""
    stride = 2 * embeddings[0].shape[-1] // width  # Later releases give each cosine and sine twice.
    table = torch.cat([part[..., ::stride] for part in embeddings], dim=-1)
    return rotation_of(table, rows, interleaved=True, channels="last")


def leading_rotation(embeddings: tuple[Tensor, Tensor], rows: Rows) -> Rotation:
    """Return each row's rotation of the two halves of its first channels."""
    # Older releases of qwen4_exp also give the cached columns.
    halves = [part[:, -rows.shape[1] :].chunk(2, dim=-1)[0] for part in embeddings]
    return rotation_of(torch.cat(halves, dim=-1), rows, interleaved=False, channels="first")


def for_rows(rotation: Rotation, rows: slice) -> Rotation:
    """Return the rotation of some of the rows."""
    assert rotation.positions is not None
    return replace(rotation, positions=rotation.positions[rows])
