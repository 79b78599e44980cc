"""Stands in for the extension while PyTorch traces: each function takes the same arguments, and calls an operator."""

from functools import partial
from typing import Any

import torch

from sparsemla._frameworks.torch_operators import PARAMETERS, refuse_shared_outputs
from sparsemla._frameworks.torch_parameters import OPTIONAL_TENSOR, TENSOR, TEXT, expect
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


def sample(
    logits: Any, top_k: Any, temperature: Any, top_p: Any, min_p: Any, rule: Any, seed: Any, *rest: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    if seed is None and isinstance(logits, torch.Tensor):
        seed = torch.randint(2**62, (), device=logits.device)  # Outside the operator, which must be a pure function.
    return _compute("sample", logits, top_k, temperature, top_p, min_p, rule, seed, *rest)


append = partial(_call_operator, "append")
append_pooled = partial(_call_operator, "append_pooled")
attention = partial(_compute, "attention")
expand_pools = partial(_compute, "expand_pools")
gather = partial(_compute, "gather")
index_scores = partial(_compute, "index_scores")
merge_attention = partial(_compute, "merge_attention")
merge_top_k = partial(_choose, "merge_top_k")
quantize_index_queries = partial(_compute, "quantize_index_queries")
select = partial(_choose, "select")
top_k = partial(_compute, "top_k")
