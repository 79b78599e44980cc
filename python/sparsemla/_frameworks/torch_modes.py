"""Stands in for the extension under PyTorch's modes, tracers and transforms, which see only calls of operators."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._device import DeviceContext

from sparsemla import _native
from sparsemla._frameworks import pytorch
from sparsemla._frameworks.dispatch import operations
from sparsemla._types import PagedCache


def _starts_with_tensor(arguments: Any) -> bool:
    first = arguments[0]
    if isinstance(first, (tuple, list)):
        return len(first) > 0 and _starts_with_tensor(first)
    return isinstance(first.data if isinstance(first, PagedCache) else first, torch.Tensor)


def _call(name: str, *arguments: Any) -> Any:
    modes = torch._C._len_torch_function_stack()
    if modes and type(torch._C._get_function_stack_at(modes - 1)) is DeviceContext:
        # torch.set_default_device is a mode too, but no concern of ours: results go where the inputs are.
        mode = torch._C._pop_torch_function_stack()
        try:
            return getattr(operations(), name)(*arguments)
        finally:
            torch._C._push_on_torch_function_stack(mode)
    only_measures = arguments[-1] is Ellipsis
    if only_measures or not _starts_with_tensor(arguments):
        return getattr(_native, name)(*arguments)
    return pytorch.dispatch(name, arguments)


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("_") or not hasattr(_native, name):
        raise AttributeError(f"sparsemla has no operation {name!r}")
    return globals().setdefault(name, functools.partial(_call, name))
