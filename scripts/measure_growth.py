"""Prints how time and memory grow when one size of a job is ten times the usual. Needs PyTorch.

Memory is what a call allocates: its results and its workspace.
"""

import argparse
import time
import timeit
from dataclasses import replace

import torch

from sparsemla._tools.bench import timing
from sparsemla._tools.bench.contenders import contenders_for
from sparsemla._tools.bench.measure import environment
from sparsemla._tools.bench.records import Options
from sparsemla._tools.bench.rows import DenseRow, K, LayerRow, LogitsRow, Row
from sparsemla._tools.bench.workloads import workload_for

OPTIONS = Options(implementations=("ours",))
PASSES = 5


def jobs(device: str) -> list[tuple[Row, list[str]]]:
    """Return the usual jobs, each with the sizes to grow."""
    requests, chunk, context = (16, 512, 64 * K) if device == "cuda" else (1, 8, 24 * K)
    return [
        (LayerRow("decode", device, contexts=(context,) * requests), ["context", "requests", "k"]),
        (LayerRow("prefill", device, contexts=(context,), tokens=chunk), ["context", "tokens"]),
        (DenseRow("decode", device, requests=requests), ["context", "requests"]),
        (LogitsRow("logits", device, rows=32, top_k=50), ["vocabulary", "rows", "top_k"]),
        (LogitsRow("logits", device, rows=32, top_p=0.95), ["vocabulary", "rows"]),
    ]


def grown(row: Row, size: str) -> Row:
    if isinstance(row, LayerRow) and size == "context":
        return replace(row, contexts=tuple(10 * context for context in row.contexts))
    name = "contexts" if isinstance(row, LayerRow) and size == "requests" else size
    return replace(row, **{name: 10 * getattr(row, name)})


def cost(row: Row) -> tuple[float, float]:
    """Return microseconds and MiB. On the CPU the time is that of all threads together, which other load spares."""
    work = workload_for(row, OPTIONS)
    step = contenders_for(work, OPTIONS)[0].prepare()
    step(0)
    if row.device == "cuda":
        size = timing.peak_bytes(step)
        seconds, _ = timing.time_graph(step, work.layers, PASSES)
    else:
        with torch.profiler.profile(profile_memory=True) as profile:
            step(0)
        size = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
        seconds = min(timeit.repeat(lambda: step(0), timer=time.process_time, repeat=PASSES, number=1))
    return seconds * 1e6, size / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=("cuda", "cpu"))
    device = parser.parse_args().device
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # The default one cannot be captured.
    print(environment(jobs(device)[0][0], OPTIONS), end="\n\n")
    print("| usual job | ten times the | us | ratio | MiB |\n| --- | --- | --- | --- | --- |")
    for row, sizes in jobs(device):
        usual_time, usual_memory = cost(row)
        for size in sizes:
            duration, memory = cost(grown(row, size))
            times = f"{usual_time:,.0f} to {duration:,.0f} | {duration / usual_time:.1f}"
            print(f"| {row.describe()} | {size} | {times} | {usual_memory:.2f} to {memory:.2f} |", flush=True)


if __name__ == "__main__":
    main()
