"""Tracers, modes and subclasses see a call, and tensors whose memory does not hold their values are honoured."""

import numpy as np
import pytest

import sparsemla
from conformance.harness import assert_same_bits
from conformance.harness.examples import EXAMPLES

from .kinds import TorchTensors, except_caches
from .test_frameworks import RETURNING, ROW

torch = pytest.importorskip("torch")
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
TorchDispatchMode = pytest.importorskip("torch.utils._python_dispatch").TorchDispatchMode

TRACERS = {
    "make_fx": lambda function, inputs: make_fx(function)(*inputs),
    "make_fx symbolic": lambda function, inputs: make_fx(function, tracing_mode="symbolic")(*inputs),
    "make_fx pre_dispatch": lambda function, inputs: make_fx(function, pre_dispatch=True)(*inputs),
    "jit.trace": lambda function, inputs: torch.jit._trace.trace(function, tuple(inputs), check_trace=False),
}


@pytest.fixture(params=["cpu", "cuda"])
def tensors(request):
    return TorchTensors(request.param)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_computes_on_new_inputs(tensors, rng, tracer, name):
    traced_call, later_call = EXAMPLES[name](rng), EXAMPLES[name](rng)

    def inputs_of(call):
        placed = []
        tensors.place(call, lambda array: placed.append(tensors.put(array)))
        return placed

    def function(*inputs):
        given = iter(inputs)
        results = getattr(sparsemla, traced_call.op)(**tensors.place(traced_call, lambda array: next(given)))
        results = results if isinstance(results, tuple) else (results,)
        return tuple(
            item.data if isinstance(item, sparsemla.PagedCache) else item for item in results if item is not None
        )

    traced = TRACERS[tracer](function, inputs_of(traced_call))
    assert_same_bits(tensors.fetch(traced(*inputs_of(later_call))), tensors.run(later_call))


class Noting:
    def __init__(self):
        super().__init__()
        self.seen = []

    def note(self, function, types, arguments=(), keywords=None):
        self.seen.append(str(function))
        return function(*arguments, **keywords or {})


class FunctionMode(Noting, torch.overrides.TorchFunctionMode):
    __torch_function__ = Noting.note


class DispatchMode(Noting, TorchDispatchMode):
    __torch_dispatch__ = Noting.note


@pytest.mark.parametrize("mode_class", [FunctionMode, DispatchMode])
def test_a_mode_sees_calls_on_tensors_and_leaves_the_rest(tensors, mode_class):
    x = tensors.put(ROW)
    size = sparsemla.workspace_size(sparsemla.top_k, x, 2)
    with mode_class() as mode:
        indices = sparsemla.top_k(x, 2)[1]
        assert sparsemla.top_k(ROW, 2)[1].tolist() == [1, 3]
        assert sparsemla.workspace_size(sparsemla.top_k, x, 2) == size
    assert indices.tolist() == [1, 3]
    assert sum(name.startswith("sparsemla.top_k") for name in mode.seen) == 1


def test_a_default_device_changes_nothing(tensors):
    x = tensors.put(ROW)
    with torch.device("meta"):
        indices = sparsemla.top_k(x, 2)[1]
        with pytest.raises(ValueError, match="workspace has 0 bytes"):  # An operator would not use the workspace.
            sparsemla.top_k(x.cpu(), 2, workspace=torch.zeros(0, dtype=torch.uint8, device="cpu"))
        assert torch.zeros(1).is_meta
    assert indices.tolist() == [1, 3]


def test_one_tensor_for_two_results_of_an_operator(tensors):
    x = tensors.put(np.int32(ROW))
    out = torch.empty_like(x)
    with DispatchMode(), pytest.raises(ValueError, match=r"out\.values overlaps out\.indices"):
        sparsemla.top_k(x, 5, out=(out, out))
    with pytest.raises(ValueError, match="overlaps"):
        torch.compile(sparsemla.top_k, backend="aot_eager")(x, 5, out=(out, out))


def test_fake_tensors_give_shapes():
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(3, 50)
        inside = sparsemla.top_k(x, 2)
    for values, indices in (inside, sparsemla.top_k(x, 2)):
        assert (type(values), values.shape, indices.dtype) == (type(x), (3, 2), torch.int32)


def test_vmap_is_refused_and_functionalize_sees_pending_updates(tensors):
    def updated(x):
        x = x.clone()
        x[:1].add_(9)
        return sparsemla.top_k(x, 1)[0]

    assert torch.func.functionalize(updated)(tensors.put(ROW)).tolist() == [10]
    with pytest.raises(RuntimeError, match="sparsemla::top_k"):
        torch.func.vmap(updated)(tensors.put(np.stack([ROW, -ROW])))


def negate_arguments(cls, function, types, arguments=(), keywords=None):
    return function(*(-value.inner if isinstance(value, cls) else value for value in arguments), **keywords or {})


@pytest.mark.parametrize("hook", ["__torch_function__", "__torch_dispatch__"])
def test_a_subclass_decides_what_its_values_are(tensors, hook):
    hooks = {"__torch_function__": torch._C._disabled_torch_function_impl, hook: classmethod(negate_arguments)}
    x = torch.Tensor._make_subclass(type("Negated", (torch.Tensor,), hooks), tensors.put(ROW))
    x.inner = tensors.put(ROW)
    assert sparsemla.top_k(x, 2)[1].tolist() == [4, 0]


def test_a_subclass_that_passes_calls_on_gets_results_of_its_class(tensors):
    class Passing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments, **keywords):
            return super().__torch_function__(*arguments, **keywords)

    indices = sparsemla.top_k(tensors.put(ROW).as_subclass(Passing), 2)[1]
    assert type(indices) is Passing and indices.tolist() == [1, 3]


def negated_view(tensors):
    def put(array):
        negatable = array.dtype.itemsize > 1
        return torch._neg_view(tensors.put(-array)) if negatable else tensors.put(array)

    return put


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_negative_bit_of_inputs_and_outputs(tensors, rng, name):
    call, put = EXAMPLES[name](rng), negated_view(tensors)
    arguments = tensors.place(call, except_caches(call, put, tensors.put))
    if name in RETURNING:
        arguments["out"] = tensors.outputs(call, put)
    results = getattr(sparsemla, call.op)(**arguments)
    results = results if isinstance(results, tuple) else (results,)
    resolved = tuple(item.resolve_neg() if isinstance(item, torch.Tensor) else item for item in results)
    assert_same_bits(tensors.fetch(resolved), tensors.run(call))


def test_the_imaginary_part_of_a_conjugate(tensors):
    column = tensors.put(ROW[:, None])
    assert sparsemla.top_k(torch.complex(column, column).conj().imag, 1)[0].tolist() == (-column).tolist()


def test_a_zero_tensor_reads_as_zeros_and_cannot_be_written(tensors):
    zeros = torch._efficientzerotensor(3, 5, device=tensors.device)
    assert sparsemla.top_k(zeros[1:], 2)[0].tolist() == [[0, 0], [0, 0]]
    with pytest.raises(ValueError, match=r"out\.values is read-only"):
        sparsemla.top_k(torch.ones(3, 5, device=tensors.device), 5, out=(zeros, None))


def test_a_cache_must_hold_its_values(tensors):
    data, slots = tensors.put(np.ones((1, 4, 512), np.float16)), tensors.put(np.int32([0]))
    for lazy in (torch._neg_view(data), torch._efficientzerotensor(data.shape, dtype=data.dtype, device=data.device)):
        with pytest.raises(ValueError, match=r"cache\.data is a negated view or a zero tensor"):
            sparsemla.gather(sparsemla.PagedCache(lazy, "fp16"), slots)
