"""Stands in for the extension while PyTorch traces: each function takes the same arguments, and calls an operator."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_type_hints

import torch

from sparsemla._frameworks.torch_operators import PARAMETERS, refuse_shared_outputs
from sparsemla._frameworks.torch_parameters import OPTIONAL_TENSOR, TENSOR, TEXT, expect
from sparsemla._registry import OPERATIONS
from sparsemla._types import Selection


def _call_operator(name: str, *arguments: Any) -> Any:
    *own, backend, workspace = arguments
    OPTIONAL_TENSOR.flatten(f"{name}: workspace", workspace)  # Not used: the operator allocates its own.
    flat = []
    for (key, parameter), value in zip(PARAMETERS[name].items(), own, strict=True):
        flat += parameter.flatten(f"{name}: {key}", value)
    return getattr(torch.ops.sparsemla, name)(*flat, *TEXT.flatten(f"{name}: backend", backend))


def _store(name: str, result: torch.Tensor, out: Any, may_widen: bool) -> torch.Tensor:
    if out is None:
        return result
    TENSOR.flatten(f"{name}: out", out)
    if out.shape != result.shape:
        raise ValueError(f"{name}: out has shape {out.shape}, but the result has shape {result.shape}")
    if out.dtype != result.dtype and not (may_widen and out.dtype == torch.int64):
        raise TypeError(f"{name}: out has type {out.dtype}, but must be {result.dtype}")
    return out.copy_(result)


def _compute(name: str, *arguments: Any) -> Any:
    *own, out, backend, workspace = arguments
    refuse_shared_outputs(name, own, out)
    results = _call_operator(name, *own, backend, workspace)
    if len(results) == 1:
        return _store(name, results[0], out, may_widen=False)
    if out is None:
        return tuple(results)
    expect(f"{name}: out", out, (tuple, list), "a tuple of tensors")
    if name == "select" and len(out) == len(results) + 1 and out[-1] is None:
        out = out[:-1]
    if len(out) != len(results):
        raise ValueError(f"{name}: out has {len(out)} entries, but the call returns {len(results)} tensors")
    return tuple([_store(name, results[i], out[i], name == "top_k" and i == 1) for i in range(len(results))])


def _choose(name: str, *arguments: Any) -> Selection:
    return Selection(*_compute(name, *arguments))


def _draw(name: str, *arguments: Any) -> Any:
    given, seed = list(arguments), list(PARAMETERS[name]).index("seed")
    if given[seed] is None and isinstance(given[0], torch.Tensor):
        # Outside the operator, which must be a pure function.
        given[seed] = torch.randint(2**62, (), device=given[0].device)
    return _compute(name, *given)


def _stand_in(name: str) -> Callable[..., Any]:
    if OPERATIONS[name].results is None:
        return partial(_call_operator, name)
    if get_type_hints(OPERATIONS[name].function)["return"] is Selection:
        return partial(_choose, name)
    return partial(_draw if "seed" in PARAMETERS[name] else _compute, name)


globals().update({name: _stand_in(name) for name in OPERATIONS})
