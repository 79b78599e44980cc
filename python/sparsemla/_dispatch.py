"""Chooses between the extension and the PyTorch operators, which take the same arguments."""

import sys
from typing import Any

from sparsemla import _native


def operations() -> Any:
    """Return the extension, unless PyTorch is compiling. An eager call so never pays for PyTorch's dispatcher."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.compiler.is_compiling():
        return _native
    from sparsemla._frameworks import torch_calls

    return torch_calls
