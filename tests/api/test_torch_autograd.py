"""No gradient is silently lost or wrong, and inference works whatever requires grad."""

import importlib
import weakref

import numpy as np
import pytest

import sparsemla
from conformance.harness import assert_same_bits
from conformance.harness.call import tensors_of
from conformance.harness.examples import EXAMPLES
from sparsemla import PagedCache

from .kinds import TorchTensors, except_caches
from .test_frameworks import RETURNING, ROW

torch = pytest.importorskip("torch")

INTEGER_RESULTS = ("expand_pools", "sample", "select", "select_tree", "verify")


@pytest.fixture(params=["cpu", "cuda"])
def tensors(request):
    torch.compiler.reset()
    return TorchTensors(request.param)


@pytest.fixture(params=["eager", "compiled"])
def prepared(request):
    if request.param == "eager":
        return lambda function: function
    return lambda function: torch.compile(function, backend="aot_eager", fullgraph=True)


def no_gradient(operation):
    return pytest.raises(RuntimeError, match=f"sparsemla.{operation} has no gradient")


def trainable(tensors):
    def put(array):
        tensor = tensors.put(array)
        return tensor.requires_grad_() if tensor.is_floating_point() and tensor.element_size() > 1 else tensor

    return put


@pytest.mark.parametrize("name", [name for name in RETURNING if name != "gather"])
def test_results_are_the_same_and_backward_raises(tensors, prepared, rng, name):
    call = EXAMPLES[name](rng)
    arguments = tensors.place(call, except_caches(call, trainable(tensors), tensors.put))
    results = tensors_of(prepared(getattr(sparsemla, call.op))(**arguments))
    assert_same_bits(tensors.fetch(tuple(result.detach() for result in results)), tensors.run(call))
    floats = [result for result in results if result.is_floating_point()]
    assert bool(floats) == (name not in INTEGER_RESULTS)
    for result in floats:
        with no_gradient(call.op):
            result.float().sum().backward(retain_graph=True)


def test_a_residual_does_not_hide_the_missing_gradient(tensors):
    layer = torch.nn.Linear(5, 5, device=tensors.device)
    x = tensors.put(ROW).requires_grad_()

    def loss():
        return (x + sparsemla.top_k(layer(x), 5)[0]).sum()

    for function in (loss, torch.compile(loss, fullgraph=True)):
        with no_gradient("top_k"):
            function().backward()
        with no_gradient("top_k"):
            torch.autograd.grad(function(), x)


def test_a_loss_that_uses_only_indices_has_its_gradient(tensors, prepared):
    x = tensors.put(ROW).requires_grad_()
    prepared(lambda x: x[sparsemla.top_k(x * 2, 2)[1].long()].sum())(x).backward()
    assert x.grad.tolist() == [0, 1, 0, 1, 0]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_without_grad_mode(tensors, prepared, mode):
    x = torch.nn.Parameter(tensors.put(ROW))
    with mode():
        values, _ = prepared(sparsemla.top_k)(x, 1)
    assert values.tolist() == [3] and not values.requires_grad


def in_inference_mode(device):
    with torch.inference_mode():
        return PagedCache(torch.zeros(1, 4, 512, device=device).half(), "fp16")


CACHES = {
    "floats": lambda device: PagedCache(torch.zeros(1, 4, 512, device=device).half(), "fp16"),
    "bytes": lambda device: PagedCache(torch.zeros(1, 4, 584, dtype=torch.uint8, device=device), "deepseek_v4"),
    "one of a pool": lambda device: PagedCache(torch.zeros(2, 1, 4, 512, device=device).half().unbind()[1], "fp16"),
    "inference tensor": in_inference_mode,
}


def store_and_read(cache, rows, slots):
    sparsemla.append(cache, rows * 2, slots=slots)
    return sparsemla.gather(cache, slots)


@pytest.mark.parametrize(
    ("cache", "prepared"),
    [*((name, "eager") for name in CACHES), *((name, "compiled") for name in CACHES if name != "inference tensor")],
    indirect=["prepared"],
)
def test_backward_does_not_end_silently_at_a_cache(tensors, prepared, cache):
    rows, slots = torch.ones(1, 512, device=tensors.device, requires_grad=True), tensors.put(np.int32([2]))
    read = prepared(store_and_read)(CACHES[cache](tensors.device), rows, slots)
    assert (read == 2).all()
    with no_gradient("gather"):
        (rows + read).sum().backward()


def test_compiled_inference_with_parameters_leaves_no_history_on_a_cache(tensors):
    cache, rows = CACHES["floats"](tensors.device), torch.nn.Parameter(torch.ones(1, 512, device=tensors.device))
    torch.compile(store_and_read, backend="aot_eager", fullgraph=True)(cache, rows, tensors.put(np.int32([2])))
    assert (cache.data[0, 2] == 2).all() and not cache.data.requires_grad


def as_run(how, function):
    return function if how == "eager" else torch.compile(function, backend=how, fullgraph=True)


def store(cache, rows, slots):
    sparsemla.append(cache, rows * 2, slots=slots)


def attend(cache, slots):
    q = torch.zeros(1, 8, 512, dtype=torch.float16 if cache.format == "fp16" else torch.bfloat16, device=slots.device)
    return sparsemla.attention(q, sparsemla.Keys(cache, slots[None], physical=True), scale=1.0)[0]


def check_history(tensors, cache, write, read, operation):
    written, clean, slots = CACHES[cache](tensors.device), CACHES[cache](tensors.device), tensors.put(np.int32([2]))
    rows = torch.ones(1, 512, device=tensors.device, requires_grad=True)
    assert not read(written, slots).requires_grad
    write(written, rows, slots)
    out = read(written, slots)
    assert (out == 2).all()
    with no_gradient(operation):
        torch.autograd.grad((rows + out).sum(), rows)
    assert not read(clean, slots).requires_grad


EDGES = [("aot_eager", "eager"), ("eager", "aot_eager"), ("aot_eager", "aot_eager")]


@pytest.mark.parametrize(
    ("writer", "reader", "cache"),
    [
        *((*edge, cache) for edge in EDGES for cache in ("floats", "bytes", "one of a pool")),
        ("inductor", "inductor", "bytes"),
    ],
)
def test_a_caches_history_crosses_the_edge_of_a_compiled_graph(tensors, writer, reader, cache):
    check_history(tensors, cache, as_run(writer, store), as_run(reader, attend), "attention")


def store_by_operator(cache, rows, slots):
    before, after = (None,) * 5, (None,) * 12
    torch.ops.sparsemla.append(
        cache.data, cache.format, None, None, None, rows * 2, *before, slots, *after, "pow2", False, "auto"
    )


def gather_by_operator(cache, slots):
    return torch.ops.sparsemla.gather.default(cache.data, cache.format, None, None, None, backend="auto", slots=slots)[
        0
    ]


@pytest.mark.parametrize("cache", ["floats", "bytes"])
@pytest.mark.parametrize(("writer", "reader"), EDGES)
def test_a_history_crosses_an_edge_when_the_operators_are_called_directly(tensors, writer, reader, cache):
    importlib.import_module("sparsemla.torch_ops")
    check_history(tensors, cache, as_run(writer, store_by_operator), as_run(reader, gather_by_operator), "gather")


@pytest.mark.parametrize(("writer", "reader"), EDGES)
def test_a_history_follows_views_that_a_compiled_graph_makes(tensors, writer, reader):
    pool, slots = torch.zeros(2, 1, 4, 584, dtype=torch.uint8, device=tensors.device), tensors.put(np.int32([2]))
    rows = torch.ones(1, 512, device=tensors.device, requires_grad=True)
    as_run(writer, lambda pool: store(PagedCache(pool[1], "deepseek_v4"), rows, slots))(pool)
    out = as_run(reader, lambda pool: attend(PagedCache(pool[0], "deepseek_v4"), slots))(pool[1:].detach())
    with no_gradient("attention"):
        out.sum().backward()


@pytest.mark.parametrize("returned", [lambda pool: pool, lambda pool: pool[1:]], ids=["pool", "view"])
def test_a_cache_that_a_compiled_graph_makes_has_a_history(tensors, returned):
    def prefill(rows, slots):
        pool = rows.new_zeros(2, 1, 4, 584, dtype=torch.uint8)
        store(PagedCache(pool[1], "deepseek_v4"), rows, slots)
        return returned(pool)

    slots = tensors.put(np.int32([2]))
    pool = as_run("aot_eager", prefill)(torch.ones(1, 512, device=tensors.device, requires_grad=True), slots)
    with no_gradient("attention"):
        attend(PagedCache(pool[-1], "deepseek_v4"), slots).sum().backward()


@pytest.mark.parametrize(("writer", "reader"), EDGES)
def test_the_history_of_pooled_keys_reaches_out_across_an_edge(tensors, rng, writer, reader):
    arguments, slots = tensors.place(EXAMPLES["append_pooled"](rng)), tensors.put(np.int32([0]))
    arguments["ape"].requires_grad_()
    cache, _ = as_run(writer, sparsemla.append_pooled)(**arguments)
    out = torch.empty_like(sparsemla.gather(cache, slots))
    as_run(reader, sparsemla.gather)(cache, slots, out=out)
    with no_gradient("gather"):
        out.sum().backward()


def test_a_compiled_append_leaves_other_gradients_alone(tensors):
    def loss(cache, rows, slots):
        store(cache, rows, slots)
        return (rows * 3).sum()

    rows = torch.ones(1, 512, device=tensors.device, requires_grad=True)
    as_run("aot_eager", loss)(CACHES["bytes"](tensors.device), rows, tensors.put(np.int32([2]))).backward()
    assert (rows.grad == 3).all()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_compiled_append_of_constants_leaves_no_history(tensors, mode):
    cache, slots = CACHES["bytes"](tensors.device), tensors.put(np.int32([2]))
    rows = torch.ones(1, 512, device=tensors.device, requires_grad=mode is not torch.enable_grad)
    with mode():
        as_run("aot_eager", store)(cache, rows, slots)
    assert not attend(cache, slots).requires_grad


def test_compiled_steps_keep_only_the_last_graph_alive_and_do_not_recompile(tensors):
    cache, slots, steps = CACHES["bytes"](tensors.device), tensors.put(np.int32([2])), []
    step = as_run("aot_eager", store_and_read)
    for number in range(5):
        rows = torch.ones(1, 512, device=tensors.device, requires_grad=True)
        steps.append(weakref.ref(rows))
        with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
            step(cache, rows, slots)
    del rows
    assert [step() is not None for step in steps[2:]] == [False, False, True]


def test_backward_does_not_end_silently_at_pooled_keys(tensors, rng):
    arguments = tensors.place(EXAMPLES["append_pooled"](rng))
    arguments["tail"] = arguments["tail"].clone()
    arguments["ape"].requires_grad_()
    cache, tail = sparsemla.append_pooled(**arguments)
    with no_gradient("append_pooled"):
        tail.sum().backward()
    with no_gradient("gather"):
        sparsemla.gather(cache, tensors.put(np.int32([0]))).sum().backward()


@pytest.mark.parametrize("cache", CACHES)
def test_a_cache_keeps_only_the_last_steps_graph_alive(tensors, cache):
    cache, slots, steps = CACHES[cache](tensors.device), tensors.put(np.int32([2])), []
    for _ in range(3):
        rows = torch.ones(1, 512, device=tensors.device, requires_grad=True)
        steps.append(weakref.ref(rows))
        store_and_read(cache, rows, slots)
    del rows
    assert [step() is not None for step in steps] == [False, False, True]
    del cache
    assert steps[-1]() is None


@pytest.mark.parametrize("step", [1, 2])
def test_out_does_not_keep_the_gradient_of_what_it_held(tensors, step):
    weight = tensors.put(ROW).requires_grad_()
    held = weight + 1
    sparsemla.top_k(tensors.put(ROW), 2, out=(held[::step][:2], None))
    with no_gradient("top_k"):
        held.sum().backward()


def test_a_leaf_that_requires_grad_is_no_output(tensors):
    leaf = tensors.put(ROW).clone().requires_grad_()
    with pytest.raises(RuntimeError, match="leaf"):
        sparsemla.top_k(tensors.put(ROW), 5, out=(leaf, None))
    assert leaf.tolist() == ROW.tolist()


@pytest.mark.parametrize("name", EXAMPLES)
def test_versions_advance_for_what_is_written_and_nothing_else(tensors, rng, name):
    call, placed = EXAMPLES[name](rng), []
    operation = getattr(sparsemla, call.op)
    arguments = tensors.place(call, lambda array: placed.append(tensors.put(array)) or placed[-1])
    written = [tensors.put(np.zeros(sparsemla.workspace_size(operation, **arguments) + 1, np.uint8))]
    if name in RETURNING:
        arguments["out"] = out = tensors.outputs(call)
        written += out if isinstance(out, tuple) else [out]
    else:
        written += [arguments["cache"].data, *([arguments["tail"]] if "tail" in arguments else [])]
    before = {tensor: tensor._version for tensor in placed + written}
    operation(**arguments, workspace=written[0])
    assert {id(tensor) for tensor, version in before.items() if tensor._version != version} == set(map(id, written))


def test_backward_notices_a_saved_tensor_that_append_overwrote(tensors, prepared):
    cache = CACHES["floats"](tensors.device)
    loss = (torch.ones_like(cache.data, requires_grad=True) * cache.data).sum()
    with torch.no_grad():
        prepared(store_and_read)(cache, cache.data.new_ones(1, 512), tensors.put(np.int32([2])))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def with_dual(function):
    def call(x):
        with torch.autograd.forward_ad.dual_level():
            return function(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)))

    return call


TRANSFORMS = {
    "grad": torch.func.grad,
    "jacrev": torch.func.jacrev,
    "jacfwd": torch.func.jacfwd,
    "jvp": lambda function: lambda x: torch.func.jvp(function, (x,), (x,)),
    "dual": with_dual,
    "outer grad": lambda function: torch.func.grad(lambda x: torch.func.grad(lambda y: y * function(x))(x[0].detach())),
    "dynamo": lambda function: lambda x: torch.compile(function, backend="eager")(x.requires_grad_()).backward(),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_raise(tensors, transform):
    with no_gradient("top_k"):
        TRANSFORMS[transform](lambda x: x.sum() + sparsemla.top_k(x, 1)[0].sum())(tensors.put(ROW))


@pytest.mark.parametrize("transform", ["grad", "jvp", "dual"])
def test_transforms_raise_at_a_cache(tensors, transform):
    cache, slots = CACHES["bytes"](tensors.device), tensors.put(np.int32([2]))
    with no_gradient("append"):
        TRANSFORMS[transform](lambda rows: store_and_read(cache, rows, slots).sum() + rows.sum())(
            torch.ones(1, 512, device=tensors.device)
        )


@pytest.mark.parametrize("transform", ["grad", "jacfwd"])
def test_transforms_pass_a_call_on_detached_tensors(tensors, transform):
    gradient = TRANSFORMS[transform](lambda x: x[0] * sparsemla.top_k(x.detach(), 1)[0][0])(tensors.put(ROW))
    assert gradient.tolist() == [3, 0, 0, 0, 0]
