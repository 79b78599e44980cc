"""Clocks. Each runs the layers in descending order and returns seconds a layer, as the median of
its passes, with the output of layer 0 in the last pass."""

from __future__ import annotations

import statistics
import time
from functools import cache

import torch

from .contenders.base import Step
from .workloads.base import Output

_FLUSH_BYTES = 1 << 29


def _run_layers(step: Step, layers: int) -> Output:
    for layer in range(layers - 1, 0, -1):
        step(layer)
    return step(0)


@cache
def _flush_buffer() -> torch.Tensor:
    return torch.zeros(_FLUSH_BYTES // 4, device="cuda")


def peak_bytes(step: Step) -> int:
    """The most GPU memory that one layer takes beyond its inputs: results and scratch."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(0)
    return torch.cuda.max_memory_allocated() - before


def time_graph(step: Step, layers: int, passes: int) -> tuple[float, Output]:
    """Replays one CUDA graph of all layers. The current stream must not be the default one."""
    flush, graph = _flush_buffer(), torch.cuda.CUDAGraph()
    # torch.cuda.graph would empty the allocator at each capture, which takes longer than a row.
    graph.capture_begin()
    try:
        output = _run_layers(step, layers)
    finally:
        graph.capture_end()
    graph.replay()
    output.poison()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(passes)]
    for start, end in events:
        # Empties the L2 cache, and keeps the GPU busy while the host launches the graph.
        flush.sum()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(start.elapsed_time(end) for start, end in events)
    return milliseconds * 1e-3 / layers, output


def time_host(step: Step, layers: int, passes: int) -> tuple[float, Output]:
    """Wall time of eager calls. On a GPU it ends when they are queued, not when they finish."""
    output = _run_layers(step, layers)
    seconds = []
    for _ in range(passes):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        start = time.perf_counter()
        output = _run_layers(step, layers)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) / layers, output
