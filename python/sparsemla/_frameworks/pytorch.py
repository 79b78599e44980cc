"""PyTorch tensors. Nothing here waits for the device, so all of it can be captured in a CUDA graph."""

import ctypes
import functools
import inspect
import threading
from typing import Any

import torch

from sparsemla._frameworks import INT32_MAX, INT32_MIN, Autograd, Description, DirectAllocator, torch_gradients

KIND = "PyTorch tensor"

# Odd, with bits that look random, so that no two pairs of a small seed and an offset mix to the same number.
_SEED_STEP = 0x9E3779B97F4A7C15
_PHILOX_WORDS = 4
_TENSOR_IMPL_BYTES = 26 * 8  # At most, by an assertion in c10/core/TensorImpl.h.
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


def direct_allocator(tensor_class: type) -> DirectAllocator | None:
    """Private functions, each sooner than its public form.

    They save 0.9 us for a result (`new_empty`), 1.4 us for a GPU workspace (`torch.cuda.caching_allocator_alloc` and
    its inverse), and 0.2 us where there are several GPUs (`torch.cuda.current_device`).
    """
    if tensor_class not in (torch.Tensor, torch.nn.Parameter):
        return None  # A subclass expects results of its own class.
    state: Any = torch._C
    on_cpu = DirectAllocator(functools.partial(getattr, torch), state._dynamo.guards._empty_strided_cpu)
    if not torch.backends.cuda.is_built():
        return on_cpu
    return on_cpu._replace(
        on_current_gpu=state._dynamo.guards._empty_strided_cuda,
        current_gpu=state._cuda_getDevice,
        reserve_on_gpu=state._cuda_cudaCachingAllocator_raw_alloc,
        release_on_gpu=state._cuda_cudaCachingAllocator_raw_delete,
    )


def _offset_of(word: int, address: int, size: int) -> int:
    for offset in range(0, size, 8):
        if ctypes.c_uint64.from_address(address + offset).value == word:
            return offset
    raise RuntimeError(f"sparsemla cannot read the dispatch keys of PyTorch {torch.__version__}'s tensors")


def autograd(tensor: torch.Tensor) -> Autograd:
    """Finds where tensors keep their dispatch keys, which tell negated views and zero tensors.

    `is_neg()` would cost 0.13 us for each tensor of a call and give up the GIL, and zero tensors have no public test.
    """
    state: Any = torch._C
    with state.DisableTorchFunction():
        address, keys = tensor._cdata, state._dispatch_keys(tensor).raw_repr()
    return Autograd(
        implementation_offset=_offset_of(address, id(tensor), torch.Tensor.__basicsize__),
        keys_offset=_offset_of(keys, address, _TENSOR_IMPL_BYTES),
        negative_key=torch.DispatchKeySet(torch.DispatchKey.Negative).raw_repr(),
        zero_key=torch.DispatchKeySet(torch.DispatchKey.ZeroTensor).raw_repr(),
        is_recording=torch.is_grad_enabled,
        histories=torch_gradients.histories,
        refuse_gradients=torch_gradients.refuse_gradients,
        advance_versions=state._increment_version,  # 0.3 us sooner than torch.autograd.graph.increment_version.
    )


def intercepts(tensor_class: type) -> bool:
    for hook in ("__torch_function__", "__torch_dispatch__"):
        own = inspect.getattr_static(tensor_class, hook)
        if all(own is not inspect.getattr_static(plain, hook) for plain in (torch.Tensor, torch.nn.Parameter)):
            return True
    return False


def dispatch(operation: str, arguments: tuple[Any, ...]) -> Any:
    from sparsemla._frameworks import torch_calls

    return getattr(torch_calls, operation)(*arguments)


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
