"""Finds a user's changes to the code that sparsemla stands in for, which would otherwise have no effect."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from sparsemla.integrations.transformers._families import Family, Module

# The methods of attention and the indexer, in any release, and the functions that they call.
METHODS = (
    "forward",
    "expand_kv",
    "build_attention_mask_from_topk",
    "get_visible_tokens",
    "get_pooled_states",
    "append_visible_tail",
    "build_block_mask",
    "_select_tokens",
)
FUNCTIONS = (
    "apply_rotary_emb",
    "apply_rotary_pos_emb",
    "apply_rotary_pos_emb_interleave",
    "eager_attention_forward",
    "prepare_indexer_keys",
    "select_indexer_tokens",
    "compress_kv",
    "prepare_compression_groups",
    "select_compression_indices",
    "build_attention_mask_from_topk",
)
LIBRARIES = ("transformers", "torch")


def is_original(function: Any) -> bool:
    """Whether a function and its decorators are all Transformers' or PyTorch's. `functools.wraps` hides the rest."""
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function) or function.__globals__["__name__"].split(".")[0] not in LIBRARIES:
        return False
    return not hasattr(function, "__wrapped__") or is_original(function.__wrapped__)


def has_original(owner: Any, name: str) -> bool:
    """Whether a method is original. It is not read as a bound method, whose function Dynamo cannot see."""
    return is_original(getattr(owner if name in vars(owner) else type(owner), name))


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of the module runs any forward hook, its own or a global one."""
    shared = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    return bool(shared or module._forward_hooks or module._forward_pre_hooks)


def is_plain(module: Module, device: torch.device) -> bool:
    """Whether a call of the module does only what its class says, with a weight and a bias that can be read.

    Quantisers, adapters and parametrizations change the module's class or `forward`, or the weight's class.
    """
    return (
        has_original(module, "forward")
        and not has_hooks(module)
        and type(module.weight) is nn.Parameter
        and type(getattr(module, "bias", None)) in (nn.Parameter, type(None))
        and module.weight.device == device
    )


def forward_name(module: nn.Module) -> str:
    """Under a device map, Accelerate wraps `forward` to move inputs and weights. Its wrapper must stay outermost."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def check_forward(module: Module) -> None:
    """Raise if installing a `forward` would discard another."""
    if getattr(getattr(module, forward_name(module)), "__func__", None) is not type(module).forward:
        raise _replaced(f"{type(module).__name__}.forward")
    check_methods(module)


def check_fused(module: Module) -> None:
    """Raise if a module whose work is part of one of the library's operations does more than its class says."""
    if module._forward_hooks or module._forward_pre_hooks:
        raise ValueError(f"{type(module).__name__} has a hook, but sparsemla computes it within another operation")
    check_forward(module)


def fused_gain(norm: Module, width: int, eps: float, device: torch.device) -> Tensor:
    """Return the f32 gain of an RMSNorm that the library applies. A call gives it even if the weight is offloaded."""
    check_fused(norm)
    gain: Tensor = norm(torch.ones(width, dtype=torch.float32, device=device))
    return gain * (1 + eps) ** 0.5


def check_methods(module: Module) -> None:
    """Raise if the class or the instance has a method of its own, the instance's `forward` aside."""
    for name in METHODS:
        method = getattr(type(module), name, None)
        if method is not None and (not is_original(method) or (name != "forward" and name in vars(module))):
            raise _replaced(f"{type(module).__name__}.{name}")


def check_functions(family: Family) -> None:
    for name in FUNCTIONS:
        function = getattr(sys.modules[family.module], name, None)
        # With the package `kernels`, some are modules that hold the function.
        if function is not None and not isinstance(function, nn.Module) and not is_original(function):
            raise _replaced(f"{family.module}.{name}")


def _replaced(name: str) -> ValueError:
    return ValueError(
        f"{name} has been replaced, but sparsemla computes Transformers' own attention and never calls it"
    )
