"""Registers each operation as `torch.ops.sparsemla.<name>`, with the extension as its kernel on every device."""

from typing import Any

import torch

from sparsemla import _native
from sparsemla._frameworks import torch_shapes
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
    "index_scores": {**_QUERY, "kpool": INTEGER, "causal": FLAG, **_RANGE},
    "select": {
        **_QUERY, "k": INTEGER, "kpool": INTEGER, "causal": FLAG, "expand": FLAG, "always_select_tail": FLAG, **_RANGE,
        "slots_in": Optional(CACHE), "return_scores": FLAG,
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

_library = torch.library.Library("sparsemla", "DEF")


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

    declared = ", ".join(entry for key, parameter in parameters.items() for entry in parameter.declare(key))
    schema = f"{name}({declared}, str backend) -> {'()' if shapes is None else 'Tensor[]'}"
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order))
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # As in an eager call, no result has a gradient.
    torch.library.register_fake(f"sparsemla::{name}", fake, lib=_library)


for _name, _parameters in PARAMETERS.items():
    _register(_name, _parameters)
