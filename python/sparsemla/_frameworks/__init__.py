"""What the extension asks of a tensor framework: one module each, imported when its first tensor arrives.

A module defines `KIND`, its tensors' name in errors, and these functions. New tensors are contiguous and aligned,
and a `dtype` is a name such as "bfloat16".

- `describe(tensor)`, and `current_stream(device_index)` if it has GPUs. A type with DLPack's C exchange table is read
  through that instead, which is much quicker.
- `empty(like, shape, dtype)`, on the device of `like`.
- `copy(tensor, dtype)`.
- `saturate_to_int32(tensor)`, from int64 or uint32. A value out of range becomes a limit of int32.
- `assign(destination, source)`.
- `random_seed(like)`, an integer or an int64 tensor of rank 0 from the framework's generator.
- Optionally `direct_allocator(tensor_class)`, a `DirectAllocator` or None.
- Optionally `autograd(tensor)`, an `Autograd`, for a framework that records operations as they run.
- Optionally `intercepts(tensor_class)`. If it is true, a call with such a tensor becomes
  `dispatch(operation, arguments)`.

A framework that traces has `outline`, `first_gpu` and `custom_call` in place of `empty`, `assign` and `random_seed`.
"""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

INT32_MIN = -(2**31)
INT32_MAX = 2**31 - 1

# The module that defines a tensor class, the class, and the module here that handles it.
_ADAPTERS = [
    ("torch", "Tensor", "pytorch"),
    ("numpy", "ndarray", "numpy_arrays"),
    ("jax", "Array", "jax_arrays"),
    ("jax.core", "Tracer", "jax_arrays"),
    ("sparsemla._device", "DeviceArray", "device_arrays"),
]


class Description(NamedTuple):
    """Where a tensor's elements are."""

    address: int
    dtype: str
    element_bytes: int
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    device: str = "cpu"
    device_index: int = 0
    writable: bool = True


class DirectAllocator(NamedTuple):
    """Makes tensors sooner than `empty` does. `on_cpu` and `on_current_gpu` take a shape, strides and a type.

    `reserve_on_gpu` takes a size and a stream of the current GPU, and returns an address for `release_on_gpu`.
    A framework that is built without CUDA has only the first two fields.
    """

    dtype: Callable[[str], Any]
    on_cpu: Callable[..., Any]
    on_current_gpu: Callable[..., Any] | None = None
    current_gpu: Callable[[], int] | None = None
    reserve_on_gpu: Callable[[int, int], int] | None = None
    release_on_gpu: Callable[[int], None] | None = None


class Autograd(NamedTuple):
    """What a call owes to PyTorch beyond its tensors' memory.

    A tensor's object points to its TensorImpl at `implementation_offset`, which has its dispatch keys at `keys_offset`.
    While `is_recording()`, a call runs `refuse_gradients` if one of its tensors requires grad or `histories` has an
    entry. `advance_versions` takes the tensors that a call has overwritten.
    """

    implementation_offset: int
    keys_offset: int
    negative_key: int
    zero_key: int
    is_recording: Callable[[], bool]
    histories: dict[int, Any]
    refuse_gradients: Callable[..., None]
    advance_versions: Callable[[tuple[Any, ...]], None]


def find(tensor_class: type) -> ModuleType | None:
    """Return the module for a class of tensors. A framework that is not imported yet cannot have made one."""
    for package, name, adapter in _ADAPTERS:
        if issubclass(tensor_class, getattr(sys.modules.get(package), name, ())):
            return importlib.import_module(f"{__name__}.{adapter}")
    return None
