"""Results are copied into `out` after the operator, so the extension cannot see what `out` overlaps. This can."""

from collections.abc import Iterator, Sequence
from itertools import product
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch

from sparsemla._frameworks.torch_gradients import unwrapped

Named: TypeAlias = Sequence[tuple[str, torch.Tensor]]

# NumPy takes no null address.
_FIRST_ADDRESS = 4096


def _memory(tensor: torch.Tensor) -> tuple[Any, int, int]:
    """A name for the address space of a tensor's storage, and where the storage starts and ends in it."""
    storage = tensor.untyped_storage()
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not (
        tensor.is_meta or torch._is_functional_tensor(tensor)
    ):
        return tensor.device, storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    return storage._cdata, _FIRST_ADDRESS, _FIRST_ADDRESS + 1


def _example(size: Any) -> Any:
    """A symbolic size's value in the call that is being traced, unless it depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _footprint(tensor: torch.Tensor, start: int) -> np.ndarray:
    """An array with the addresses of the tensor's elements. It must never be read."""
    sizes: list[Any] = [_example(size) for size in (tensor.storage_offset(), *tensor.shape, *tensor.stride())]
    if None in sizes or 0 in sizes[1 : tensor.ndim + 1]:
        return np.empty(0)
    size = tensor.element_size()
    layout = {
        "version": 3,
        "data": (start + sizes[0] * size, True),
        "typestr": f"|V{size}",
        "shape": tuple(sizes[1 : tensor.ndim + 1]),
        "strides": tuple(stride * size for stride in sizes[tensor.ndim + 1 :]),
    }
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def _overlaps_itself(array: np.ndarray) -> bool:
    """Only the difference of two indices matters, so each axis's first slice is compared with its others."""
    while array.ndim and not array.flags.c_contiguous:
        if np.shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def overlapping(written: Sequence[torch.Tensor], read: Sequence[torch.Tensor]) -> Iterator[tuple[int, int]]:
    """The index of each written tensor with that of each in `[*read, *written]` that it shares a byte with."""
    tensors = [unwrapped(tensor) for tensor in (*read, *written)]
    spaces, starts, ends = zip(*map(_memory, tensors), strict=True)
    for own, other in product(range(len(read), len(tensors)), range(len(tensors))):
        if spaces[own] != spaces[other] or starts[own] >= ends[other] or starts[other] >= ends[own]:
            continue
        array = _footprint(tensors[own], starts[own])
        if (
            _overlaps_itself(array)
            if own == other
            else np.shares_memory(array, _footprint(tensors[other], starts[other]))
        ):
            yield own - len(read), other


def complaint(written: Named, read: Named) -> str:
    """What the extension would say of these arguments, or nothing."""
    names = [name for name, _ in (*read, *written)]
    for own, other in overlapping([tensor for _, tensor in written], [tensor for _, tensor in read]):
        name = written[own][0]
        if other == len(read) + own:
            return f"{name} overlaps itself, but the call writes to it, so its elements must lie apart"
        return f"{name} overlaps {names[other]}, but the call writes to it, so it must share no memory"
    return ""
