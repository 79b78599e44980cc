"""`sparsemla soak`: one layer driven as a server drives it, for many steps, and checked along the way."""

import argparse
import sys
import time
from dataclasses import replace

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeRemainingColumn

from sparsemla._tools import report, settings, streams
from sparsemla._tools.engine import BACKENDS, Engine, choose_engine
from sparsemla._tools.errors import CommandError
from sparsemla._tools.models import DEFAULT_MODEL, LAYER_FILE_MODELS, MOST_HEADS
from sparsemla._tools.soak.audit import Audit, MemoryWatch
from sparsemla._tools.soak.host import HostRunner
from sparsemla._tools.soak.plan import Geometry
from sparsemla._tools.soak.scheduler import Scheduler
from sparsemla._tools.soak.stock import Stock

_GPU_STEPS = 100_000
_CPU_STEPS = 400

_SUMMARY = """\
{steps:,} steps of {rows:,} rows in all
{arrived:,} requests arrived, {shared:,} shared a prefix and {finished:,} finished
{chunks:,} prefill chunks; {drafts:,} drafts, of which {rejected:,} were rejected
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    number = settings.number_option
    add = parser.add_argument
    add("--backend", choices=("auto", *BACKENDS), default="auto", help="default: the fastest that is usable")
    add("--model", choices=LAYER_FILE_MODELS, default=DEFAULT_MODEL, help=f"default: {DEFAULT_MODEL}")
    add("--steps", type=number(1, 10**12), help=f"default: {_GPU_STEPS:,} on a GPU, else {_CPU_STEPS}")
    add("--checks", type=number(1, 10**6), default=100, help="steps to compare with the reference (default: 100)")
    add("--context", type=number(512, 131_072), default=4096, help="the most tokens of a request (default: 4096)")
    add("--heads", type=number(1, MOST_HEADS), default=16, help="attention heads (default: 16)")
    add("--top-k", type=settings.option(settings.PARSERS["top_k"]), help="entries to select (default: the model's)")
    add("--seed", type=number(0, 2**63 - 1), default=0, help="for the requests and the tensors (default: 0)")


def _runner_class(engine: Engine) -> type[HostRunner]:
    if not engine.on_gpu:
        return HostRunner
    advice = "a GPU soak needs PyTorch with CUDA for its graphs and streams: install it, or pass --backend cpu"
    try:
        import torch
    except ImportError as error:
        raise CommandError(advice) from error
    if not torch.cuda.is_available():
        raise CommandError(advice)
    from sparsemla._tools.soak.gpu import GpuRunner

    return GpuRunner


def _progress() -> Progress:
    """A bar on standard error, if that is a terminal. It is erased before the report."""
    return Progress(
        "step {task.completed:,} of {task.total:,}",
        BarColumn(),
        TimeRemainingColumn(),
        "left",
        console=Console(stderr=True, quiet=not sys.stderr.isatty()),
        refresh_per_second=2,
        transient=True,
        redirect_stdout=False,
    )


class _Soak:
    def __init__(self, geometry: Geometry, engine: Engine, seed: int) -> None:
        stock = Stock(geometry.model, seed)
        self.audit = Audit(geometry, stock, seed)
        self._runner = _runner_class(engine)(geometry, stock, engine.argument, seed)
        self._scheduler = Scheduler(geometry, seed)
        self._watch = MemoryWatch()
        self._start = time.perf_counter()

    def serve(self, steps: int, checks: int) -> None:
        scheduler, runner = self._scheduler, self._runner
        with _progress() as progress:
            task = progress.add_task("", total=steps)
            for step in range(1, steps + 1):
                results = runner.step(scheduler.plan, scheduler.advance())
                # A check that is due waits for a step with rows.
                if step * checks // steps > self.audit.compared and scheduler.plan.row_offsets[-1] > 0:
                    self.audit.compare(scheduler, {name: runner.get(tensor) for name, tensor in results.items()})
                    self._watch.record(runner.memory())
                progress.advance(task)

    def report(self) -> bool:
        """Print the findings so far, and return whether all is well."""
        checks = [*self.audit.checks(), *self._runner.checks(), *self._watch.checks()]
        print(f"In {time.perf_counter() - self._start:.1f} s:", _SUMMARY.format_map(self._scheduler.counts), sep="\n")
        report.print_checks(checks)
        return all(check.passed is not False for check in checks)


def main(args: argparse.Namespace) -> int:
    model = settings.model_from({"model": args.model, **({"top_k": args.top_k} if args.top_k else {})})
    engine = choose_engine(args.backend)
    soak = _Soak(Geometry(replace(model, heads=args.heads), args.context), engine, args.seed)
    report.print_heading(soak.audit.workload, engine)
    streams.check_stdout()  # The report is the only result, and may be hours away.
    try:
        soak.serve(args.steps or (_GPU_STEPS if engine.on_gpu else _CPU_STEPS), args.checks)
    except KeyboardInterrupt:
        soak.report()
        raise
    return 0 if soak.report() else 1
