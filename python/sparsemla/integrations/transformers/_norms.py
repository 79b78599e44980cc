"""Finds the norms that `append` can apply in place of a call of their module."""

import torch
from torch import nn

from sparsemla import Norm
from sparsemla.integrations.transformers._families import Family, Module
from sparsemla.integrations.transformers._patches import is_plain


def fused_norm(module: Module, family: Family, width: int, device: torch.device) -> Norm | None:
    """Return the module as a norm of a row's first `width` channels, or None if a call of it could do more."""
    kind = type(module)
    if kind is nn.LayerNorm and is_plain(module, device) and module.eps > 0:
        bias = None if module.bias is None else module.bias.detach()
        return Norm("layer", module.weight.detach(), bias, eps=module.eps, end=width)
    is_rms = kind.__module__ == family.module and kind.__name__.endswith("RMSNorm")
    if is_rms and is_plain(module, device) and module.variance_epsilon > 0:
        return Norm("rms", module.weight.detach(), eps=module.variance_epsilon, end=width)
    return None
