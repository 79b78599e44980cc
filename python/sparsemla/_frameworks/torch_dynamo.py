"""What a call under `torch.compile` needs to know of the real tensors that its graph takes and returns.

An operator cannot learn it: by the time that one runs, the compiler may have copied or merged its arguments. So these
functions work while Dynamo traces. Each `comptime` callback reads its caller's local variables, and may set one.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import install_guard
from torch._dynamo.variables import (
    ConstantVariable,
    TensorVariable,
    TorchInGraphFunctionVariable,
    TupleVariable,
    UserFunctionVariable,
)

from sparsemla._frameworks import torch_gradients, torch_overlap

# Dynamo guards on an attribute of an input, and assigns to one after the graph has run. As a property, this one
# takes a history across the graph's edge in both directions, for every view of a storage.
torch.Tensor._sparsemla_history = property(  # type: ignore[attr-defined]
    torch_gradients.history_of, torch_gradients.keep_history
)
# What is assigned to this one becomes an output of the graph, and is dropped at once.
torch.Tensor._sparsemla_outputs = property(lambda _: None, lambda *_: None)  # type: ignore[attr-defined]


def _tracer(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def _fake(variable: Any) -> torch.Tensor:
    return variable.as_proxy().node.meta["example_value"]


def _storage(variable: Any) -> int:
    return torch_gradients.unwrapped(_fake(variable)).untyped_storage()._cdata


def _inputs(tracer: Any) -> list[Any]:
    return [known for known in tracer.output.input_source_to_var.values() if isinstance(known, TensorVariable)]


def _input_behind(tracer: Any, variable: Any) -> Any:
    """The input of the graph that a tensor is, or is a view of. None if the graph has made its storage."""
    inputs = _inputs(tracer)
    same = [known for known in inputs if _fake(known) is _fake(variable)]
    return next(iter(same or [known for known in inputs if _storage(known) == _storage(variable)]), None)


def _find_input(context: Any) -> None:
    tracer = _tracer(context)
    # An exported program calls the operators eagerly, and so has its histories without us.
    if not tracer.output.export and (found := _input_behind(tracer, tracer.symbolic_locals["tensor"].realize())):
        tracer.symbolic_locals["found"] = found


def _assign_history(context: Any) -> None:
    """A plain assignment would make Dynamo trace the property's setter."""
    tracer = _tracer(context)
    if tracer.output.export:
        return
    tensor, effects = tracer.symbolic_locals["tensor"].realize(), tracer.output.side_effects
    holder = _input_behind(tracer, tensor)
    if holder is None:
        # Dynamo drops an assignment to a tensor that stays inside the graph, though a later view of it may leave.
        holder, anchor, name = tensor, _inputs(tracer)[0], "_sparsemla_outputs"
        earlier = effects.load_attr(anchor, name).items if effects.has_pending_mutation_of_attr(anchor, name) else []
        effects.store_attr(anchor, name, TupleVariable([*earlier, holder]))
    effects.store_attr(holder, "_sparsemla_history", tracer.symbolic_locals["history"])


def _history_of(tensor: torch.Tensor) -> torch.Tensor | None:
    found: Any = None
    comptime(_find_input)
    return None if found is None else found._sparsemla_history


def _set_history(tensor: torch.Tensor, history: torch.Tensor) -> None:
    comptime(_assign_history)


def histories_of(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if not torch_gradients.any_history_yet:
        return []
    histories = [_history_of(tensor) for tensor in inputs if tensor.dtype not in (torch.int32, torch.int64)]
    return [history for history in histories if history is not None]


def leave_history(inputs: Sequence[torch.Tensor], updated: Sequence[torch.Tensor]) -> None:
    """Gives the updated tensors a history that outlives the graph, if an input requires grad."""
    # A fresh view's flag is right even if an in-place operation has changed it. Summing no elements links the history
    # to the sources without making backward raise, which only a reader of the cache must do.
    sources = [tensor.unsqueeze(0)[:0] for tensor in (*inputs, *histories_of(inputs)) if tensor.is_floating_point()]
    links = [source.float().sum() for source in sources if source.requires_grad]
    if links:
        history = torch.stack(links).sum()
        for tensor in updated:
            _set_history(tensor, history)


def trace_through(name: str, function: Any) -> None:
    """Makes Dynamo trace `function(name, *arguments)` in place of an operator that other code calls."""
    packet = getattr(torch.ops.sparsemla, name)
    declared = packet.default._schema.arguments
    keys = [argument.name for argument in declared]
    defaults = {argument.name: argument.default_value for argument in declared if argument.has_default_value()}

    def handle(_: Any, tracer: Any, /, *positional: Any, **named: Any) -> Any:
        rest = keys[len(positional) :]
        named = {key: ConstantVariable.create(defaults[key]) for key in rest if key in defaults} | named
        if tracer.f_code is function.__code__ or len(positional) > len(keys) or named.keys() != set(rest):
            return None  # Dynamo goes on as usual, and the schema names a wrong argument.
        arguments = [ConstantVariable.create(name), *positional, *(named[key] for key in rest)]
        return tracer.inline_user_function_return(UserFunctionVariable(function), arguments, {})

    TorchInGraphFunctionVariable._get_handlers().update({packet: handle, packet.default: handle})


def _guard_overlap(tracer: Any, written: list[Any], read: list[Any]) -> None:
    """Dynamo would reuse a graph for inputs that overlap in other ways than those it was traced with."""
    groups = [[found.source for each in group if (found := _input_behind(tracer, each))] for group in (written, read)]
    if tracer.output.export or not groups[0]:
        return

    def add(builder: Any, _: Any) -> None:
        names = [[builder.arg_ref(source.make_guard(add)) for source in group] for group in groups]
        call = f"list(overlapping({', '.join('[' + ', '.join(group) + ']' for group in names)}))"
        scope = {"overlapping": torch_overlap.overlapping}
        code = [f"{call} == {eval(call, scope | builder.scope)}"]
        builder.add_python_lambda_leaf_guard_to_root(code, code, closure_vars=scope)

    install_guard(groups[0][0].make_guard(add))


def _find_overlap(context: Any) -> None:
    tracer, named, variables = _tracer(context), [], []
    for key in ("written", "read"):
        pairs = [pair.items for pair in tracer.symbolic_locals[key].items]
        variables.append([tensor.realize() for _, tensor in pairs])
        named.append([(name.as_python_constant(), _fake(tensor)) for name, tensor in pairs])
    _guard_overlap(tracer, *variables)
    tracer.symbolic_locals["found"] = ConstantVariable.create(torch_overlap.complaint(*named))


def overlap_complaint(written: torch_overlap.Named, read: torch_overlap.Named) -> str:
    found = ""
    comptime(_find_overlap)
    return found
