"""Threads that the process does not control: those of a parent, of other callers, and daemons at exit."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sparsemla

from .test_runtime import run_alone

needs_cpu = pytest.mark.skipif("cpu" not in sparsemla.backends(), reason="built without the cpu back end")


@needs_cpu
@pytest.mark.parametrize("in_parent", ["", "import sparsemla; sparsemla.top_k(x, 9)"], ids=["unused", "used"])
def test_a_child_of_a_process_that_ran_parallel_pytorch_has_threads_of_its_own(torch, in_parent):
    run_alone(f"""
        import os, signal, warnings, torch
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.set_num_threads(3)
        x = torch.rand(64, 50_000)
        expected = x.topk(9).values.tolist()
        {in_parent}
        if os.fork() == 0:
            signal.alarm(60)
            import sparsemla
            sparsemla.set_cpu_threads(3)  # LLVM's OpenMP forgets its count in a child.
            right = sparsemla.top_k(x, 9)[0].tolist() == expected
            os._exit(0 if right and len(os.listdir("/proc/self/task")) == 3 else 1)
        assert os.wait()[1] == 0
    """)


@needs_cpu
def test_callers_share_one_pool(rng):
    x = rng.standard_normal((4, 16, 20_000)).astype(np.float32)
    sparsemla.set_cpu_threads(4)
    try:
        sparsemla.top_k(x, 1)
        with ThreadPoolExecutor(4) as callers:
            before = len(os.listdir("/proc/self/task"))
            best = list(callers.map(lambda index: sparsemla.top_k(x[index % 4], 1)[1], range(40)))
            assert len(os.listdir("/proc/self/task")) <= before + 4
    finally:
        sparsemla.set_cpu_threads(0)
    np.testing.assert_array_equal(best, np.tile(x.argmax(-1, keepdims=True), (10, 1, 1)))


WAITING_IN = {
    "the kernel": "x = np.zeros((64, 50_000), np.float32)",
    "a copy": "x = np.zeros((64, 50_000), np.float32).T",
    "Python code": "x = np.zeros(9, np.float32); numpy_arrays.empty = lambda _, *a: time.sleep(0.01) or np.empty(*a)",
    "PyTorch": "import torch; x = torch.zeros(9, 9).T",
}


@pytest.mark.parametrize("place", WAITING_IN)
def test_python_exits_while_daemon_threads_are_inside_calls(place):
    if place == "PyTorch":
        pytest.importorskip("torch")
    run_alone(f"""
        import sys, threading, time, numpy as np, sparsemla
        from sparsemla._frameworks import numpy_arrays
        {WAITING_IN[place]}

        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.5)  # So that the threads ask for the GIL while Python is finalising.

        def serve(started):
            while True:
                sparsemla.top_k(x, np.int32(9))
                started.set()

        for _ in range(3):
            started = threading.Event()
            threading.Thread(target=serve, args=(started,), daemon=True).start()
            started.wait()
        sys.slow_exit = SlowExit()
    """)
