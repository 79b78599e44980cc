"""Registers each operation as `torch.ops.sparsemla.<name>`, with the extension as its kernel on every device."""

from collections.abc import Iterable
from itertools import compress
from typing import Any

import torch
from torch.autograd import forward_ad

from sparsemla import _native
from sparsemla._frameworks import torch_gradients, torch_shapes
from sparsemla._frameworks.torch_parameters import (
    BATCH,
    CACHE,
    FLAG,
    INTEGER,
    KEYS,
    OPTIONAL_TENSOR,
    REAL,
    TENSOR,
    TEXT,
    UPDATED_CACHE,
    UPDATED_TAIL,
    IndexQueries,
    MaskSteps,
    Optional,
    Parameter,
    PerRow,
    Queries,
    Word,
)

_QUERY = {"q": IndexQueries(), "weights": TENSOR, "cache": CACHE, "batch": BATCH}
_RANGE = {"starts": OPTIONAL_TENSOR, "ends": OPTIONAL_TENSOR}
_QUANTIZATION = {"scale_rule": TEXT, "hadamard": FLAG}

# In the extension's order, up to `out`, `backend` and `workspace`.
PARAMETERS: dict[str, dict[str, Parameter]] = {
    "append": {
        "cache": UPDATED_CACHE, "rows": TENSOR, "batch": Optional(BATCH), "slots": OPTIONAL_TENSOR, **_QUANTIZATION,
    },
    "append_pooled": {
        "cache": UPDATED_CACHE, "keys": TENSOR, "gates": TENSOR, "ape": TENSOR, "tail": UPDATED_TAIL, "batch": BATCH,
        "max_drafts": INTEGER, "tail_slots": OPTIONAL_TENSOR, **_QUANTIZATION,
    },
    "gather": {"cache": CACHE, "slots": TENSOR},
    "quantize_index_queries": {"q": TENSOR, "weights": TENSOR, **_QUANTIZATION},
    "index_scores": {**_QUERY, "kpool": INTEGER, "causal": FLAG, **_RANGE, "mask": MaskSteps()},
    "select": {
        **_QUERY, "k": INTEGER, "kpool": INTEGER, "causal": FLAG, "expand": FLAG, "always_select_tail": FLAG, **_RANGE,
        "mask": MaskSteps(), "slots_in": Optional(CACHE), "return_scores": FLAG,
    },
    "expand_pools": {"pool_ids": TENSOR, "batch": BATCH, "kpool": INTEGER, "always_select_tail": FLAG, "packed": FLAG},
    "merge_top_k": {"scores": TENSOR, "indices": TENSOR, "k": INTEGER},
    "attention": {
        "q": Queries(), "keys": KEYS, "batch": Optional(BATCH), "scale": REAL, "extra": Optional(KEYS),
        "mask": MaskSteps(), "sinks": OPTIONAL_TENSOR, "splits": Optional(INTEGER), "batch_invariant": FLAG,
        "return_max_logits": FLAG,
    },
    "merge_attention": {"outs": TENSOR, "lses": TENSOR, "sinks": OPTIONAL_TENSOR},
    "top_k": {"x": TENSOR, "k": INTEGER, "row_k": OPTIONAL_TENSOR, **_RANGE, "largest": FLAG, "order": TEXT},
    "sample": {
        "logits": TENSOR, "top_k": PerRow(INTEGER), "temperature": PerRow(REAL), "top_p": PerRow(REAL),
        "min_p": PerRow(REAL), "rule": TEXT, "seed": PerRow(Word()), "offset": PerRow(Word()),
    },
}  # fmt: skip

_DEVICES = (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)
_library = torch.library.Library("sparsemla", "DEF")


def refuse_shared_outputs(name: str, arguments: list[Any], out: Any) -> None:
    """Results are copied into `out` after the operator, so the extension cannot see that one is given twice."""
    others = list(zip(PARAMETERS[name], arguments, strict=True))
    for index, given in enumerate(out if isinstance(out, (tuple, list)) else [out]):
        if not isinstance(given, torch.Tensor):
            continue
        for key, other in others:
            if isinstance(other, torch.Tensor) and other is given:
                raise ValueError(f"{name}: out[{index}] overlaps {key}, but the call writes to it")
        others.append((f"out[{index}]", given))


def _tensors_in(arguments: Iterable[Any]) -> list[torch.Tensor]:
    items = (item for value in arguments for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if isinstance(item, torch.Tensor)]


def _without_negatives(shape: tuple[Any, ...]) -> list[Any]:
    """A wrong `k` must get through tracing, for the kernel to name it."""
    return [0 if isinstance(size, int) and size < 0 else size for size in shape]


def _register(name: str, parameters: dict[str, Parameter]) -> None:
    kernel = getattr(_native, name)
    shapes = getattr(torch_shapes, name, None)  # None for an operation that only updates its arguments.

    def rebuild(flat: tuple[Any, ...]) -> list[Any]:
        arguments = iter(flat)
        return [parameter.rebuild(arguments) for parameter in parameters.values()]

    def run(*flat: Any) -> list[torch.Tensor] | None:
        if shapes is None:
            return kernel(*rebuild(flat), flat[-1], None)
        results = kernel(*rebuild(flat), None, flat[-1], None)
        return [result for result in results if result is not None] if isinstance(results, tuple) else [results]

    def fake(*flat: Any) -> list[torch.Tensor] | None:
        if shapes is None:
            return None
        results = shapes(**dict(zip(parameters, rebuild(flat), strict=True)))
        return [flat[0].new_empty(_without_negatives(shape), dtype=dtype) for shape, dtype in results]

    def record(keys: torch._C.DispatchKeySet, *flat: Any) -> list[torch.Tensor] | None:
        """The kernel at autograd's level of the dispatcher."""
        below = keys & torch._C._after_autograd_keyset
        if below.highestPriorityTypeId() in _DEVICES and forward_ad._current_level < 0:
            return run(*flat)  # Only the extension is left, which sees to backward by itself.
        with torch._C._AutoDispatchBelowAutograd():
            results = operator.redispatch(below, *flat)
        inputs = _tensors_in([value for value, written in zip(flat, writes, strict=True) if not written])
        torch_gradients.refuse_gradients(name, inputs, _tensors_in(compress(flat, writes)), results or [])
        return results

    declared = ", ".join(entry for key, parameter in parameters.items() for entry in parameter.declare(key))
    schema = f"{name}({declared}, str backend) -> {'()' if shapes is None else 'Tensor[]'}"
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order))
    _library.impl(name, run, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.sparsemla, name).default
    writes = [argument.alias_info is not None for argument in operator._schema.arguments]
    _library.impl(name, record, "Autograd", with_keyset=True)
    torch.library.register_fake(f"sparsemla::{name}", fake, lib=_library)


for _name, _parameters in PARAMETERS.items():
    _register(_name, _parameters)
