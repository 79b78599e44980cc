"""Stands in for the extension under PyTorch's modes, tracers and transforms, which see only calls of operators."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._device import DeviceContext

from sparsemla._frameworks import pytorch
from sparsemla._frameworks.torch_profiler import extension
from sparsemla._types import PagedCache


def _starts_with_tensor(arguments: Any) -> bool:
    first = arguments[0]
    if isinstance(first, (tuple, list)):
        return len(first) > 0 and _starts_with_tensor(first)
    return isinstance(first.data if isinstance(first, PagedCache) else first, torch.Tensor)


def _call(choose_again: Callable[[], Any], name: str, *arguments: Any) -> Any:
    modes = torch._C._len_torch_function_stack()
    if modes and type(torch._C._get_function_stack_at(modes - 1)) is DeviceContext:
        # torch.set_default_device is a mode too, but no concern of ours: results go where the inputs are.
        mode = torch._C._pop_torch_function_stack()
        try:
            return getattr(choose_again(), name)(*arguments)
        finally:
            torch._C._push_on_torch_function_stack(mode)
    only_measures = arguments[-1] is Ellipsis
    if only_measures or not _starts_with_tensor(arguments):
        return getattr(extension(), name)(*arguments)
    return pytorch.dispatch(name, arguments)


class Operations:
    """`choose_again` tells where a call goes once the mode of the default device is set aside."""

    def __init__(self, choose_again: Callable[[], Any]) -> None:
        self._choose_again = choose_again

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(_call, self._choose_again, name)
