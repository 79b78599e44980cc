"""Chooses between the extension and the PyTorch operators, which take the same arguments."""

import sys
from typing import Any

from sparsemla import _native


def operations() -> Any:
    """Return the extension, unless PyTorch is tracing. An eager call so never pays for PyTorch's dispatcher."""
    torch = sys.modules.get("torch")
    if torch is None:
        return _native
    # torch.export traces under a dispatch mode, without Dynamo. is_compiling alone is true in other threads too.
    if torch.compiler.is_dynamo_compiling() or (torch._C._len_torch_dispatch_stack() and torch.compiler.is_compiling()):
        from sparsemla._frameworks import torch_calls

        return torch_calls
    return _native
