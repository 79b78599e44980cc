"""Chooses between the extension and the PyTorch operators, which take the same arguments."""

import sys
from typing import Any

from sparsemla import _native
from sparsemla._frameworks.torch_profiler import RECORDED


def operations() -> Any:
    """Return the extension, unless something in PyTorch has to see the call. So eager calls skip its dispatcher."""
    torch = sys.modules.get("torch")
    if torch is None:
        return _native
    if torch.compiler.is_dynamo_compiling():
        from sparsemla._frameworks import torch_calls

        return torch_calls
    state, autograd = torch._C, torch.autograd
    if (
        state._len_torch_dispatch_stack()
        or torch.overrides.has_torch_function_unary(None)  # True under any function mode.
        or state._is_tracing()  # 0.1 us sooner than torch.jit.is_tracing().
        or state._are_functorch_transforms_active()
        or autograd.forward_ad._current_level >= 0
    ):
        from sparsemla._frameworks import torch_modes

        return torch_modes.Operations(operations)
    return RECORDED if autograd.profiler._is_profiler_enabled else _native  # `extension()`, without the call.
