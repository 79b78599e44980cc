"""Registers each operation as `torch.ops.sparsemla.<name>`, with the extension as its kernel on every device."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from sparsemla import _native
from sparsemla._frameworks import torch_gradients
from sparsemla._frameworks.torch_parameters import parameters_of
from sparsemla._registry import OPERATIONS

PARAMETERS = {name: parameters_of(operation) for name, operation in OPERATIONS.items()}

# Where each of an operator's arguments stands among the flattened parameters and the back end. Defaults come last.
ORDER: dict[str, list[int]] = {}

_WRITES: dict[str, list[bool]] = {}
_DEVICES = (torch.DispatchKey.CPU, torch.DispatchKey.CUDA)
_library = torch.library.Library("sparsemla", "DEF")


def _tensors_in(arguments: Iterable[Any]) -> list[torch.Tensor]:
    items = [item for value in arguments for item in (value if isinstance(value, list) else [value])]
    return [item for item in items if isinstance(item, torch.Tensor)]


def _spread(results: Any) -> list[torch.Tensor]:
    if isinstance(results, tuple):
        return [tensor for result in results for tensor in _spread(result)]
    return [] if results is None else [results]


def split_tensors(name: str, flat: Sequence[Any]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The tensors that an operator reads, and those that it updates."""
    read = [flat[i] for i in range(len(flat)) if not _WRITES[name][i]]
    return _tensors_in(read), _tensors_in([flat[i] for i in range(len(flat)) if _WRITES[name][i]])


def _fake_result(like: torch.Tensor, shape: tuple[Any, ...], dtype: str | torch.dtype) -> torch.Tensor:
    """A negative `k` must get through tracing, for the kernel to name it."""
    sizes = [0 if isinstance(size, int) and size < 0 else size for size in shape]
    return like.new_empty(sizes, dtype=getattr(torch, dtype) if isinstance(dtype, str) else dtype)


def _register(name: str) -> None:
    kernel, parameters = getattr(_native, name), PARAMETERS[name]
    shapes = OPERATIONS[name].results  # None for an operation that only updates its arguments.

    def rebuild(flat: tuple[Any, ...]) -> tuple[list[Any], str]:
        """The parameters, and the back end. The dispatcher leaves out the last arguments if they are the defaults."""
        whole = flat + defaults[len(flat) :]
        arguments = iter([whole[place] for place in places])
        return [parameter.rebuild(arguments) for parameter in parameters.values()], next(arguments)

    def run(*flat: Any) -> list[torch.Tensor] | None:
        own, backend = rebuild(flat)
        if shapes is None:
            return kernel(*own, backend, None)
        results = kernel(*own, None, backend, None)
        return _spread(results)

    def fake(*flat: Any) -> list[torch.Tensor] | None:
        if shapes is None:
            return None
        results = shapes(**dict(zip(parameters, rebuild(flat)[0], strict=True)))
        return [_fake_result(flat[0], shape, dtype) for shape, dtype in results]

    def record(keys: torch.DispatchKeySet, *flat: Any) -> list[torch.Tensor] | None:
        """The kernel at autograd's level of the dispatcher."""
        below = keys & torch._C._after_autograd_keyset
        if below.highestPriorityTypeId() in _DEVICES and forward_ad._current_level < 0:
            return run(*flat)  # Only the extension is left, which sees to backward by itself.
        with torch._C._AutoDispatchBelowAutograd():
            results = operator.redispatch(below, *flat)
        torch_gradients.refuse_gradients(name, *split_tensors(name, flat), results or [])
        return results

    declared = [entry for key, parameter in parameters.items() for entry in parameter.declare(key)] + ["str backend"]
    order = ORDER[name] = sorted(range(len(declared)), key=lambda index: "=" in declared[index])
    declared, places = [declared[index] for index in order], [order.index(index) for index in range(len(order))]
    schema = f"{name}({', '.join(declared)}) -> {'()' if shapes is None else 'Tensor[]'}"
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order))
    _library.impl(name, run, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.sparsemla, name).default
    defaults = tuple(argument.default_value for argument in operator._schema.arguments)
    _WRITES[name] = ["!" in entry for entry in declared]
    _library.impl(name, record, "Autograd", with_keyset=True)
    torch.library.register_fake(f"sparsemla::{name}", fake, lib=_library)


for _name in OPERATIONS:
    _register(_name)
