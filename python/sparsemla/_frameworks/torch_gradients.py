"""No operation has a gradient. What one writes gets a node in autograd's graph that raises if backward reaches it."""

import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

# Some caches cannot have a grad_fn, such as those of bytes. This maps the storage of each to a scalar that has it.
# PyTorch keeps one Python object for a storage as long as it lives, so the key is that object's id.
histories: dict[int, torch.Tensor] = {}
# The same for traced caches, which a compiler keeps alive. Eager calls skip their search while `histories` is empty.
_traced_histories: dict[int, torch.Tensor] = {}
# Until this is set, compiled code does not look for histories. It is never cleared, since each change recompiles.
any_history_yet = False


def _refuse(operation: str) -> NoReturn:
    raise RuntimeError(
        f"sparsemla.{operation} has no gradient, but one is asked for. To go on without it, detach the call's inputs "
        "or make the call under torch.no_grad()."
    )


# A compiler traces backward ahead of time, so the error is an operator, which raises only when it runs.
_library = torch.library.Library("sparsemla", "FRAGMENT")
_library.define("no_gradient(Tensor gradient, str operation, SymInt[] shape, ScalarType dtype) -> Tensor")
_library.impl("no_gradient", lambda gradient, operation, shape, dtype: _refuse(operation), "CompositeExplicitAutograd")
_library.impl("no_gradient", lambda gradient, operation, shape, dtype: gradient.new_empty(shape, dtype=dtype), "Meta")


class NoGradient(_SingleLevelFunction):
    """Declares that `written` was computed in place from `sources`.

    Operators apply it inside the dispatcher, where a plain Function would start all of torch.func's levels anew.
    """

    @staticmethod
    def forward(ctx: Any, written: torch.Tensor, operation: str, *sources: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(written)
        ctx.refused_operation = operation
        ctx.layouts = [(written.shape, written.dtype), None, *((source.shape, source.dtype) for source in sources)]
        return written

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return tuple(
            torch.ops.sparsemla.no_gradient(gradients[0], ctx.refused_operation, *layout) if needed else None
            for layout, needed in zip(ctx.layouts, ctx.needs_input_grad, strict=True)
        )


def _has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def _is_traced(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _is_refusing(tensor: torch.Tensor) -> bool:
    return hasattr(tensor.grad_fn, "refused_operation")


def _mark(tensor: torch.Tensor, operation: str, sources: Sequence[torch.Tensor]) -> torch.Tensor:
    if type(tensor) is torch.Tensor and _is_refusing(tensor) and not tensor._is_view():
        tensor.detach_()  # Or a tensor that every step writes would keep all steps' graphs alive.
    return _link(tensor, operation, sources)


def _link(result: torch.Tensor, operation: str, sources: Sequence[torch.Tensor]) -> torch.Tensor:
    with enable_single_level_autograd_function():
        return NoGradient.apply(result, operation, *sources)  # type: ignore[attr-defined]


_library.define("link(Tensor(a!) result, str operation, Tensor[] sources) -> Tensor(a!)")
_library.impl("link", _link, "CompositeImplicitAutograd")
# Adds to what backward cannot pass at a result. As an operator, it can be traced.
link = torch.ops.sparsemla.link


def _remember(cache: torch.Tensor, operation: str, sources: Sequence[torch.Tensor]) -> None:
    global any_history_yet
    storage, table = cache.untyped_storage(), _traced_histories if _is_traced(cache) else histories
    any_history_yet |= table is histories
    if id(storage) not in table:
        weakref.finalize(storage, table.pop, id(storage))
    table[id(storage)] = _mark(sources[0].new_empty((), dtype=torch.float32), operation, sources)


def _takes_grad_fn(cache: torch.Tensor) -> bool:
    """PyTorch refuses one to several kinds of view, and compiled code would copy a cache that has one at every step."""
    if cache.requires_grad:
        return not cache.is_leaf
    return cache.is_floating_point() and not (_is_traced(cache) or cache._is_view() or cache.is_inference())


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def history_of(cache: torch.Tensor) -> torch.Tensor | None:
    return histories.get(id(unwrapped(cache).untyped_storage()))


def keep_history(cache: torch.Tensor, source: torch.Tensor) -> None:
    """Notes that compiled code has written to a cache from `source`."""
    with torch.enable_grad():
        _remember(cache, "append", [source])


def refuse_gradients(
    operation: str, inputs: Sequence[torch.Tensor], updated: Sequence[torch.Tensor], results: Sequence[torch.Tensor]
) -> None:
    """Make backward raise at the results and updated tensors of a call. Forward mode raises at once."""
    results = [result for result in results if result.is_floating_point()]
    if not (results or updated):
        return
    if any(map(_has_tangent, [*inputs, *updated])):
        _refuse(operation)
    if not torch.is_grad_enabled():
        return
    sources = [tensor for tensor in inputs if tensor.requires_grad]
    for table in filter(None, (histories, _traced_histories)):
        stored = [id(unwrapped(tensor).untyped_storage()) for tensor in inputs]
        sources += [table[key] for key in stored if key in table]
    if updated and sources and torch._C._are_functorch_transforms_active():
        _refuse(operation)  # A transform wraps a captured cache anew for each call, and would lose the node.

    for result in results:
        if sources or result.requires_grad:
            _mark(result, operation, sources)
    for cache in updated:
        if not _takes_grad_fn(cache):
            if sources:
                _remember(cache, operation, sources)
        elif sources or (cache.requires_grad and not _is_refusing(cache)):
            _mark(cache, operation, sources)
