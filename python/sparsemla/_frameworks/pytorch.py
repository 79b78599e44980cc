"""PyTorch tensors. Nothing here waits for the device, so all of it can be captured in a CUDA graph."""

import functools
import threading
from typing import Any

import torch

from sparsemla._frameworks import INT32_MAX, INT32_MIN, Description, DirectAllocator

KIND = "PyTorch tensor"

# Odd, with bits that look random, so that no two pairs of a small seed and an offset mix to the same number.
_SEED_STEP = 0x9E3779B97F4A7C15
_PHILOX_WORDS = 4
_generator_lock = threading.Lock()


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


def _reserve(size: int, stream: int) -> int:
    return torch.cuda.caching_allocator_alloc(size, stream=stream)


def direct_allocator(tensor_class: type) -> DirectAllocator | None:
    """The functions that compiled code allocates with, which skip the dispatcher. They are private, so may be gone."""
    if tensor_class not in (torch.Tensor, torch.nn.Parameter):
        return None  # A subclass expects results of its own class.
    try:
        functions: Any = torch._C._dynamo.guards
        on_cpu, on_gpu = functions._empty_strided_cpu, functions._empty_strided_cuda
    except AttributeError:
        return None
    current_gpu = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
    reserve = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_alloc", _reserve)
    release = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_delete", torch.cuda.caching_allocator_delete)
    return DirectAllocator(on_cpu, on_gpu, current_gpu, reserve, release, functools.partial(getattr, torch))


def copy(tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    return empty(tensor, tensor.shape, dtype).copy_(tensor.detach())


def saturate_to_int32(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.int64:
        return copy(tensor.clamp(INT32_MIN, INT32_MAX), "int32")
    signed = tensor.view(torch.int32)  # uint32 has no arithmetic.
    return signed.masked_fill(signed < 0, INT32_MAX).contiguous()


def assign(destination: torch.Tensor, source: torch.Tensor) -> None:
    destination.detach().copy_(source)


def random_seed(like: torch.Tensor) -> torch.Tensor | int:
    if not like.is_cuda or torch.cuda.is_current_stream_capturing():
        return empty(like, (), "int64").random_()
    # Outside a graph the generator's state is on the host, so no kernel need draw from it.
    generator = torch.cuda.default_generators[like.get_device()]
    with _generator_lock:
        offset = generator.get_offset() + _PHILOX_WORDS
        generator.set_offset(offset)
    return (generator.initial_seed() + offset * _SEED_STEP) % 2**64
