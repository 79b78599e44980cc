"""Signals during CPU calls. Each endless call would take an hour or more, and so outlast the process's time limit."""

import signal

import numpy as np
import pytest

import sparsemla

from .test_process import needs_cpu
from .test_runtime import run_alone

CPU_BACKENDS = ["reference", pytest.param("cpu", marks=needs_cpu)]

ENDLESS = {
    "attention": """
        cache = sm.PagedCache(np.ones((1, 64, 576), np.float16), "fp16", table)
        q = np.broadcast_to(np.ones(576, np.float16), (2048, 128, 576))
        call = lambda: sm.attention(q, cache, batch(2048), scale=0.01, backend=backend)
    """,
    "select": """
        cache = sm.PagedCache(np.zeros((1, 64, 132), np.uint8), "index_fp8", table)
        q = np.broadcast_to(np.ones(128, ml_dtypes.float8_e4m3fn), (65536, 64, 128))
        call = lambda: sm.select(q, np.ones((65536, 64), np.float32), cache, batch(65536), 1, backend=backend)
    """,
    "top_k": """
        rows = np.broadcast_to(np.zeros(2**23, np.float32), (2**20, 2**23))
        call = lambda: sm.top_k(rows, 1, backend=backend)
    """,
}


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("name", ENDLESS)
def test_ctrl_c_ends_a_call_and_the_next_one_works(name, backend):
    run_alone(f"""
        import os, signal, threading, ml_dtypes, numpy as np, sparsemla as sm
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
        backend, table = {backend!r}, np.zeros((1, 2**14), np.int32)
        batch = lambda rows: sm.Batch(np.int32([0, rows]), np.int32([2**20 - rows]))
        x = np.random.rand(64, 50_000).astype(np.float32)
        {ENDLESS[name]}
        for threads in (1, 3):
            sm.set_cpu_threads(threads)
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                call()
            except KeyboardInterrupt:
                assert (sm.top_k(x, 1)[1][:, 0] == x.argmax(1)).all()
            else:
                raise AssertionError("the call ended by itself")
    """)


@pytest.fixture
def ticking():
    """Takes a handler, and has it called whenever the process has computed for a millisecond."""

    def start(handler):
        signal.signal(signal.SIGVTALRM, lambda *_: handler())
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)

    yield start
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, signal.SIG_IGN)
    sparsemla.set_cpu_threads(0)


class Stop(Exception):
    pass


def stop_once_written(array):
    """A handler that raises the first time that it finds the first element of a zeroed array written."""
    raised = []

    def handler():
        if array.flat[0] and not raised:
            raised.append(True)
            raise Stop

    return handler


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_handler_may_make_calls_and_let_the_first_go_on(ticking, rng, backend):
    row = rng.permutation(2**18).astype(np.float32)
    x = np.broadcast_to(row, (2**20, row.size))
    out = np.zeros((len(x), 1), np.float32), np.zeros((len(x), 1), np.int32)
    inner = []

    def handler():
        if out[0][0, 0] and len(inner) < 3:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            inner.append(sparsemla.top_k(x[:4], 1)[1].ravel().tolist())
            if len(inner) == 3:
                raise Stop
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)

    sparsemla.set_cpu_threads(3)
    ticking(handler)
    with pytest.raises(Stop):
        sparsemla.top_k(x, 1, out=out, backend=backend)
    assert inner == [[row.argmax()] * 4] * 3
    written = out[0] != 0
    assert 0 < written.sum() < len(x) and (out[1][written] == row.argmax()).all()


def test_autograd_learns_of_an_output_that_is_partly_written(ticking, torch):
    x = torch.ones(2**18).expand(2**20, -1)
    values, indices = torch.zeros(len(x), 1), torch.zeros(len(x), 1, dtype=torch.int32)
    ticking(stop_once_written(values.numpy()))
    with pytest.raises(Stop):
        sparsemla.top_k(x, 1, out=(values, indices))
    assert values._version == 1 and values[-1] == 0


def test_an_update_in_place_is_finished_first(ticking):
    x = np.zeros((1024, 128, 512), np.float16)
    norm = sparsemla.Norm("layer", bias=np.ones(512, np.float32), eps=1.0)
    ticking(stop_once_written(x))
    with pytest.raises(Stop):
        sparsemla.norm_rope(x, norm=norm, out=x, backend="reference")
        for _ in range(10**7):  # Python runs the handler in here.
            pass
    assert (x[:, 0, 0] == 1).all()
