"""The checks that every replaced attention module makes of its call."""

from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from sparsemla.integrations.transformers._families import Module
from sparsemla.integrations.transformers._mask import FOREIGN_MASK, UnbuiltMask
from sparsemla.integrations.transformers._patches import check_methods, has_hooks
from sparsemla.integrations.transformers._step import Step

# What Transformers' attention functions take from the model's keyword arguments.
UNSUPPORTED_OPTIONS = ("position_bias", "softcap", "s_aux", "sliding_window")
FOREIGN_PART = (
    "a hook or a replaced forward on the {0} of layer {1} expects Transformers' arguments or indices, "
    "but sparsemla's {0} has its own"
)

Result = TypeVar("Result")


def checked_step(module: Module, hidden_states: Tensor, mask: Any, step: Step | None, options: dict[str, Any]) -> Step:
    """Raise unless sparsemla can compute the call, and return the step on the layer's device."""
    if step is None:
        raise ValueError("with sparsemla, attention runs only within a call of the whole model, as in model(...)")
    _check_module(module, mask, options)
    _check_input(hidden_states, step)
    return step.on(hidden_states.device)


def call_part(part: Module, name: str, layer_index: int, inputs: tuple[Any, ...], expected: type[Result]) -> Result:
    """Call an indexer or a compressor, whose arguments and result are not those that a user's code would expect."""
    try:
        result = part(*inputs)
    except (TypeError, AttributeError, LookupError) as error:
        if has_hooks(part) or part.forward is not getattr(part, "_sparsemla", None):
            raise ValueError(f"{FOREIGN_PART.format(name, layer_index)}: {error}") from error
        raise
    if not isinstance(result, expected):
        raise ValueError(FOREIGN_PART.format(name, layer_index))
    return result


class WithoutGradient(torch.autograd.Function):
    """Lets a forward pass run outside `no_grad`, and a backward pass fail instead of leaving attention out."""

    @staticmethod
    def forward(context: Any, output: Tensor, *sources: Tensor | None) -> Tensor:
        return output.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("sparsemla's attention has no backward pass: call disable(model) before training")


def _check_module(module: Module, mask: Any, options: dict[str, Any]) -> None:
    check_methods(module)
    masks = mask.values() if isinstance(mask, dict) else [mask]  # A layer of deepseek_v4 may get all of them.
    if not masks or not all(isinstance(each, UnbuiltMask) for each in masks):
        raise ValueError(FOREIGN_MASK)
    if not module.is_causal or options.get("is_causal") is False:
        raise ValueError(f"sparsemla's attention is causal, but is_causal is False in layer {module.layer_idx}")
    if module.training and module.attention_dropout:
        raise ValueError(f"sparsemla has no attention_dropout, which is {module.attention_dropout}: call model.eval()")
    for name in UNSUPPORTED_OPTIONS:
        if options.get(name) is not None:
            raise ValueError(f"sparsemla's attention in this model takes no {name}")


def _check_input(hidden_states: Tensor, step: Step) -> None:
    if hidden_states.shape[:2] != step.tokens.shape:
        raise ValueError(
            f"the model got {list(step.tokens.shape)} tokens, but attention got {list(hidden_states.shape[:2])}: "
            "with sparsemla, no hook may add or drop any between them"
        )
    if hidden_states.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"sparsemla needs a model in float32, bfloat16 or float16, not {hidden_states.dtype}")
    if hidden_states.device.type not in ("cpu", "cuda"):
        raise ValueError(f"sparsemla needs a model on the CPU or a CUDA device, not on {hidden_states.device}")
