"""What the stand-ins share. Nothing here copies from the host, so all of it can be captured in a CUDA graph."""

import torch
from torch import Tensor


def check_shape(call: str, name: str, tensor: object, *axes: int | str) -> None:
    """Raise unless `tensor` has these axes. A string names an axis of any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{call}: {name} is of type {type(tensor).__name__}, but must be a PyTorch tensor")
    if tensor.ndim != len(axes) or any(
        isinstance(axis, int) and axis != size for axis, size in zip(axes, tensor.shape, strict=True)
    ):
        raise ValueError(f"{call}: {name} has shape {list(tensor.shape)}, but must be [{', '.join(map(str, axes))}]")


def refuse(call: str, reason: str, **arguments: object) -> None:
    """Raise for the first of `arguments` that is neither None nor False."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise ValueError(f"{call}: {name} is given, but {reason}")


def even_row_offsets(requests: int, rows_each: int, device: torch.device) -> Tensor:
    step = max(rows_each, 1)  # Without rows, no offset is read.
    return torch.arange(0, (requests + 1) * step, step, dtype=torch.int32, device=device)


def for_each_row(per_request: Tensor, rows_each: int) -> Tensor:
    return per_request[:, None].expand(-1, rows_each, *per_request.shape[1:]).flatten(0, 1)
