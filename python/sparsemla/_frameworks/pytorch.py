"""PyTorch tensors. Nothing here waits for the device, so all of it can be captured in a CUDA graph."""

import torch

from sparsemla._frameworks import INT32_MAX, INT32_MIN, Description

KIND = "PyTorch tensor"


def describe(tensor: torch.Tensor) -> Description:
    size = tensor.element_size()
    return Description(
        address=tensor.data_ptr(),
        dtype=str(tensor.dtype).removeprefix("torch."),
        element_bytes=size,
        shape=tuple(tensor.shape),
        byte_strides=tuple(stride * size for stride in tensor.stride()),
        device=tensor.device.type,
        device_index=tensor.device.index or 0,
    )


def current_stream(device_index: int) -> int:
    return torch.cuda.current_stream(device_index).cuda_stream


def empty(like: torch.Tensor, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
    return like.new_empty(size=shape, dtype=getattr(torch, dtype))  # PyTorch parses the keyword sooner.


def copy(tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    return empty(tensor, tensor.shape, dtype).copy_(tensor.detach())


def saturate_to_int32(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.int64:
        return copy(tensor.clamp(INT32_MIN, INT32_MAX), "int32")
    signed = tensor.view(torch.int32)  # uint32 has no arithmetic.
    return signed.masked_fill(signed < 0, INT32_MAX).contiguous()


def assign(destination: torch.Tensor, source: torch.Tensor) -> None:
    destination.detach().copy_(source)


def random_seed(like: torch.Tensor) -> torch.Tensor:
    return empty(like, (), "int64").random_()
