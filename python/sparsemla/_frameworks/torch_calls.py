"""Stands in for the extension while PyTorch traces: each function takes the same arguments, and calls an operator."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from sparsemla._frameworks import torch_overlap
from sparsemla._frameworks.torch_gradients import link
from sparsemla._frameworks.torch_operators import ORDER, PARAMETERS, split_tensors
from sparsemla._frameworks.torch_parameters import OPTIONAL_TENSOR, TENSOR, TEXT, expect
from sparsemla._registry import OPERATIONS
from sparsemla._types import Selection

# As the extension calls them in errors. A single result is "out".
_SELECTION = ("indices", "lengths", "scores")
_LOGPROBS = ("chosen", "rank", "top_values", "top_tokens")
_RESULT_NAMES = {
    "attention": ("out", "lse", "max_logits"),
    "gather": ("keys", "values"),
    "merge_attention": ("out", "lse"),
    "merge_top_k": _SELECTION,
    "quantize_index_queries": ("q", "weights"),
    "sample": ("tokens", "valid", *_LOGPROBS),
    "select": _SELECTION,
    "top_k": ("values", "indices"),
    "verify": ("tokens", "lengths", "rows", "valid", *_LOGPROBS),
}


def _call_operator(name: str, *arguments: Any) -> Any:
    *own, backend, workspace = arguments
    OPTIONAL_TENSOR.flatten(f"{name}: workspace", workspace)  # Not used: the operator allocates its own.
    flat = []
    for (key, parameter), value in zip(PARAMETERS[name].items(), own, strict=True):
        flat += parameter.flatten(f"{name}: {key}", value)
    flat += TEXT.flatten(f"{name}: backend", backend)
    return call_flat(name, *[flat[index] for index in ORDER[name]])


def call_flat(name: str, *arguments: Any) -> Any:
    results = getattr(torch.ops.sparsemla, name)(*arguments)
    if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
        return _with_histories(name, list(arguments), results)
    return results


def _with_histories(name: str, flat: list[Any], results: list[torch.Tensor] | None) -> list[torch.Tensor] | None:
    """Takes the histories of caches into the compiled graph, and out of it."""
    from sparsemla._frameworks import torch_dynamo

    inputs, updated = split_tensors(name, flat)
    if results is None:
        torch_dynamo.leave_history(inputs, updated)
        return None
    floating = [result.is_floating_point() for result in results]
    if histories := torch_dynamo.histories_of(inputs if any(floating) else []):
        return [link(results[i], name, histories) if floating[i] else results[i] for i in range(len(results))]
    return results


def _named_tensors(name: str, value: Any) -> list[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        return [(name, value)]
    if isinstance(value, (tuple, list)):
        return [pair for item in value for pair in _named_tensors(name, item)]
    keys = getattr(type(value), "__dataclass_fields__", ())
    return [pair for key in keys for pair in _named_tensors(f"{name}.{key}", getattr(value, key))]


def _refuse_overlap(name: str, arguments: list[Any], out: Any) -> None:
    written = _named_tensors("out", out)
    if name in _RESULT_NAMES and isinstance(out, (tuple, list)):
        keys = _RESULT_NAMES[name]
        if name == "select" and len(out) > len(keys):
            keys = (*keys[: len(out) // 2], *[f"entries.{key}" for key in keys])
        given = zip(keys, out, strict=False)
        written = [pair for key, value in given for pair in _named_tensors(f"out.{key}", value)]
    if not written:
        return
    read = [pair for key, value in zip(PARAMETERS[name], arguments, strict=True) for pair in _named_tensors(key, value)]
    if name == "norm_rope" and out is arguments[0]:  # It works in place.
        read = read[1:]
    if torch.compiler.is_dynamo_compiling():
        from sparsemla._frameworks import torch_dynamo

        complaint = torch_dynamo.overlap_complaint(written, read)
    else:
        complaint = torch_overlap.complaint(written, read)
    if complaint:
        raise ValueError(f"{name}: {complaint}")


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
    if out is not None:
        _refuse_overlap(name, own, out)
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


def _choose(name: str, *arguments: Any) -> Selection | tuple[Selection, Selection]:
    results = _compute(name, *arguments)
    if len(results) <= len(_SELECTION):
        return Selection(*results)
    return Selection(*results[: len(results) // 2]), Selection(*results[len(results) // 2 :])


def _draw(name: str, *arguments: Any) -> Any:
    given, seed = list(arguments), list(PARAMETERS[name]).index("seed")
    if given[seed] is None and isinstance(given[0], torch.Tensor):
        # Outside the operator, which must be a pure function.
        given[seed] = torch.randint(2**62, (), device=given[0].device)
    return _compute(name, *given)


def _stand_in(name: str) -> Callable[..., Any]:
    if OPERATIONS[name].results is None:
        return partial(_call_operator, name)
    if _RESULT_NAMES.get(name) is _SELECTION:
        return partial(_choose, name)
    return partial(_draw if "seed" in PARAMETERS[name] else _compute, name)


globals().update({name: _stand_in(name) for name in OPERATIONS})
