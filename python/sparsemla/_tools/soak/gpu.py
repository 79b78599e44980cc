"""Runs the server's steps on a GPU through PyTorch: from CUDA graphs, ahead of the device, beside a busy stream."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import sparsemla
from sparsemla._tools.checks import Check
from sparsemla._tools.soak.host import HostRunner
from sparsemla._tools.soak.plan import PADDED_ROWS, Geometry, Plan
from sparsemla._tools.soak.server import Results
from sparsemla._tools.soak.stock import Stock
from sparsemla._types import Backend, Tensor

_STEPS_IN_FLIGHT = 128
_STEPS_AN_EAGER_ONE = 13  # A replay runs none of the library's host code, where a leak would be.
_BUSY_CALLS = 64  # In one graph, which then outlasts several steps.


def _capture(work: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = work()
    return graph, results


class _BusyStream:
    """Keeps a second stream at work on `top_k`, and counts the indices that differ from the first result."""

    def __init__(self, logits: torch.Tensor, backend: Backend) -> None:
        self._top_k = functools.partial(sparsemla.top_k, logits[:32], 1024, backend=backend)
        self._expected = self._top_k()[1]
        self._differences = torch.zeros(1, dtype=torch.int64, device="cuda")
        self._graph, _ = _capture(self._work)
        self._stream = torch.cuda.Stream()
        self._replays = [torch.cuda.Event(), torch.cuda.Event()]  # One runs while the other is queued.
        self._calls = 0

    def _work(self) -> None:
        for _ in range(_BUSY_CALLS):
            self._differences += (self._top_k()[1] != self._expected).sum()

    def top_up(self) -> None:
        if self._replays[0].query():
            with torch.cuda.stream(self._stream):
                self._graph.replay()
                self._replays[0].record()
            self._replays.reverse()
            self._calls += _BUSY_CALLS

    def check(self) -> Check:
        self._stream.synchronize()
        count = int(self._differences)
        return Check("second stream", count == 0, f"{count:,} indices changed in {self._calls:,} calls of top_k")


class GpuRunner(HostRunner):
    def __init__(self, geometry: Geometry, stock: Stock, backend: Backend, seed: int) -> None:
        super().__init__(geometry, stock, backend, seed)
        # The plan is still all zeros, a batch without rows, so warming up leaves the caches alone.
        self._graphs = {rows: _capture(functools.partial(self.server.step, rows)) for rows in PADDED_ROWS}
        self._busy = _BusyStream(self.put(stock.logits), backend)
        pinned = torch.empty((_STEPS_IN_FLIGHT, geometry.plan_size), dtype=torch.int32, pin_memory=True)
        self._staging = [(buffer, buffer.numpy(), torch.cuda.Event()) for buffer in pinned]
        self._steps = 0
        torch.cuda.synchronize()

    def put(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.view(np.uint8)).cuda().view(getattr(torch, array.dtype.name))

    def get(self, tensor: Tensor) -> np.ndarray:
        return tensor.view(torch.uint8).cpu().numpy().view(str(tensor.dtype).removeprefix("torch."))

    def step(self, plan: Plan, rows: int) -> Results:
        pinned, pinned_array, copied = self._staging[self._steps % _STEPS_IN_FLIGHT]
        self._steps += 1
        copied.synchronize()
        pinned_array[:] = plan.buffer
        self.server.plan.buffer.copy_(pinned, non_blocking=True)
        copied.record()
        self._busy.top_up()
        if self._steps % _STEPS_AN_EAGER_ONE == 1:
            return self.server.step(rows)
        graph, results = self._graphs[rows]
        graph.replay()
        return results

    def memory(self) -> dict[str, int]:
        return {**super().memory(), "GPU memory": torch.cuda.memory_reserved()}

    def checks(self) -> list[Check]:
        return [*super().checks(), self._busy.check()]
