"""Imports, allocation, threads, fork, streams and graphs."""

import subprocess
import sys
import textwrap
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sparsemla
from conformance.harness import assert_same_bits
from conformance.harness.examples import EXAMPLES
from sparsemla._frameworks import numpy_arrays

from .kinds import NumpyArrays, except_caches
from .test_conversions import with_gaps
from .test_frameworks import RETURNING


def run_alone(script):
    finished = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, timeout=300)
    assert (finished.returncode, finished.stderr.decode()) == (0, "")


def test_import_loads_neither_a_framework_nor_the_cuda_driver():
    run_alone("""
        import sys, sparsemla
        assert not {"torch", "jax"} & set(sys.modules)
        assert "libcuda.so" not in open("/proc/self/maps").read()
    """)


def test_a_forked_child_of_a_process_that_has_used_threads():
    run_alone("""
        import os, warnings, numpy as np, sparsemla
        warnings.simplefilter("ignore", DeprecationWarning)
        x = np.random.rand(64, 50_000).astype(np.float32)
        sparsemla.set_cpu_threads(4)
        expected = sparsemla.top_k(x, 9)[1]
        if os.fork() == 0:
            os._exit(int((sparsemla.top_k(x, 9)[1] != expected).any()))
        assert os.wait()[1] == 0
    """)


def test_a_child_forked_after_the_import_can_use_the_gpu():
    if "sm80" not in sparsemla.backends():
        pytest.skip("no GPU back end is usable here")
    run_alone("""
        import os, warnings, numpy as np, sparsemla
        from sparsemla._device import to_device, to_host
        warnings.simplefilter("ignore", DeprecationWarning)
        x = np.float32([1, 3, 2])
        sparsemla.top_k(x, 1)
        if os.fork() == 0:
            os._exit(int(to_host(sparsemla.top_k(to_device(x), 1)[1])[0] != 1))
        assert os.wait()[1] == 0
    """)


def test_backends_are_listed_in_order():
    listed = sparsemla.backends()
    assert listed[0] == "reference"
    assert listed == [name for name in ("reference", "cpu", "sm80", "sm90") if name in listed]


def test_the_thread_count_can_be_set_and_restored():
    if "cpu" not in sparsemla.backends():
        pytest.skip("built without the cpu back end")
    default = sparsemla.cpu_threads()
    sparsemla.set_cpu_threads(default + 1)
    assert sparsemla.cpu_threads() == default + 1
    sparsemla.set_cpu_threads(0)
    assert sparsemla.cpu_threads() == default


def test_another_thread_runs_during_a_call():
    x, released, ran = np.random.rand(1, 500_000).astype(np.float32), threading.Event(), []
    waiter = threading.Thread(target=lambda: ran.append(released.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # So the waiter runs only if a call gives up the GIL.
    try:
        out = sparsemla.top_k(x, 9)
        workspace = np.empty(sparsemla.workspace_size(sparsemla.top_k, x, 9, backend="reference"), np.uint8)
        waiter.start()
        released.set()
        for _ in range(1000):
            sparsemla.top_k(x, 9, out=out, workspace=workspace, backend="reference")
            if ran:
                break
        assert ran
    finally:
        sys.setswitchinterval(interval)
        waiter.join()


@pytest.mark.parametrize("name", RETURNING)
def test_out_and_workspace_leave_the_framework_nothing_to_do(monkeypatch, rng, name):
    call, arrays = EXAMPLES[name](rng), NumpyArrays()
    operation, arguments, out = getattr(sparsemla, call.op), arrays.place(call), arrays.outputs(call)
    expected = arrays.run(call)
    for function in ("empty", "copy", "saturate_to_int32", "assign", "random_seed"):
        monkeypatch.delattr(f"sparsemla._frameworks.numpy_arrays.{function}")
    workspace = np.empty(sparsemla.workspace_size(operation, **arguments), np.uint8)
    assert_same_bits(arrays.fetch(operation(**arguments, out=out, workspace=workspace)), expected)


def test_a_remembered_workspace_size_is_that_of_the_call(monkeypatch):
    sizes, empty = [], numpy_arrays.empty

    def noting_workspaces(like, shape, dtype):
        sizes.extend(shape if dtype == "uint8" else ())
        return empty(like, shape, dtype)

    monkeypatch.setattr(numpy_arrays, "empty", noting_workspaces)
    calls = [(np.zeros((2, columns), np.float32), k) for columns in range(100, 5000, 350) for k in range(1, 99, 12)]
    expected = []
    for x, k in calls * 2:
        for backend in ("auto", "reference", "reference"):
            sparsemla.top_k(x, k, backend=backend)
            expected.append(sparsemla.workspace_size(sparsemla.top_k, x, k, backend=backend))
    assert sizes == [size for size in expected if size] and len(set(sizes)) > 8


def test_calls_leak_nothing():
    x = np.zeros((2, 8000), np.float32)[:, ::2]

    def succeed_and_fail():
        sparsemla.top_k(x, 2000, row_k=np.int64([1, 2]))
        sparsemla.workspace_size(sparsemla.top_k, x, 2000)
        with pytest.raises(ValueError, match="row_k"):
            sparsemla.top_k(x, 2000, row_k=np.int64([1, 2, 3]))

    succeed_and_fail()
    references = sys.getrefcount(x)
    arrays_only = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
    tracemalloc.start()
    try:
        succeed_and_fail()
        held = tracemalloc.take_snapshot().filter_traces(arrays_only).traces
    finally:
        tracemalloc.stop()
    assert (len(held), sys.getrefcount(x)) == (0, references)


def captured(torch, work):
    """A graph of `work`, and its results. Capture fails if anything waits for the device or uses another stream."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = work()
    return graph, results


@pytest.mark.parametrize("name", RETURNING)
def test_a_graph_holds_conversions_results_and_the_workspace(cuda, rng, name):
    call = EXAMPLES[name](rng)

    def awkward(array):
        holds_indices = array.dtype == np.int32 and array is not call.get("allowed")
        return with_gaps(cuda)(array.astype(np.int64) if holds_indices else array)

    arguments = cuda.place(call, except_caches(call, awkward, cuda.put))
    graph, results = captured(cuda.torch, lambda: getattr(sparsemla, call.op)(**arguments))
    graph.replay()
    assert_same_bits(cuda.fetch(results), cuda.run(call))


def test_a_thread_whose_first_use_of_the_gpu_is_a_call(cuda, rng):
    """The kernel is loaded already, but the thread has no context yet."""
    call = EXAMPLES["append"](rng)
    expected, arguments = cuda.run(call), cuda.place(call)
    with ThreadPoolExecutor(1) as pool:
        updated = pool.submit(sparsemla.append, **arguments).result()
    assert_same_bits(cuda.fetch(updated), expected)


def test_replays_of_an_unseeded_draw_differ(cuda):
    logits = cuda.put(np.zeros((16, 1000), np.float32))
    graph, (tokens, _) = captured(cuda.torch, lambda: sparsemla.sample(logits))
    draws = set()
    for _ in range(3):
        graph.replay()
        draws.add(tuple(tokens.tolist()))
    assert len(draws) == 3


@pytest.mark.parametrize("name", RETURNING)
def test_the_workspace_goes_back_to_the_allocator(cuda, rng, name):
    call = EXAMPLES[name](rng)
    arguments, out = cuda.place(call), cuda.outputs(call)
    before = cuda.torch.cuda.memory_allocated()
    getattr(sparsemla, call.op)(**arguments, out=out)
    assert cuda.torch.cuda.memory_allocated() <= before
