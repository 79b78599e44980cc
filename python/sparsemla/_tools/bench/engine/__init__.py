"""`sparsemla bench --engine`: times a live server without the plugin and with it."""

import argparse
import contextlib
import importlib.util
import itertools
import json
import os
import shlex
import signal
import statistics
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from sparsemla import __version__
from sparsemla._tools import destination
from sparsemla._tools.errors import CommandError
from sparsemla._tools.streams import printable
from sparsemla.integrations._engines.opt_in import VARIABLE, chosen_stages

from .cases import CASES, in_running_order, measure, warm_up
from .server import serving

DEFAULT_LAYERS, DEFAULT_RUNS = 61, 3

Seconds = dict[str, list[float]]


def _check(args: argparse.Namespace) -> None:
    if args.checkpoint and args.layers:
        raise CommandError("--checkpoint excludes --layers")
    if args.checkpoint and not (args.checkpoint / "config.json").is_file():
        raise CommandError(f"--checkpoint {args.checkpoint} is not a folder with a config.json")
    if not importlib.util.find_spec(args.engine):
        raise CommandError(f"{args.engine} is not installed beside sparsemla")
    destination.check_name(args.output)
    Path(args.output).parent.mkdir(parents=True, exist_ok=True)
    for suffix in (".json", ".md", ".log"):
        destination.check(args.output + suffix, [args.checkpoint and args.checkpoint / "config.json"])


def _is_v4(args: argparse.Namespace) -> bool:
    """Whether the random checkpoint is DeepSeek-V4's, without which that stage has no call to route."""
    return args.engine == "vllm" and chosen_stages().deepseek_v4


@contextlib.contextmanager
def _checkpoint(args: argparse.Namespace, progress: Progress) -> Iterator[Path]:
    if args.checkpoint:
        yield args.checkpoint
        return
    from .checkpoint import write_checkpoint

    layers = args.layers or DEFAULT_LAYERS
    with tempfile.TemporaryDirectory(prefix="sparsemla-") as folder:
        task = progress.add_task("writing a checkpoint", total=layers + 1)
        for _ in write_checkpoint(Path(folder), layers, _is_v4(args)):
            progress.advance(task)
        yield Path(folder)


def _measure(args: argparse.Namespace, rows: list[str], checkpoint: Path, stages: str, progress: Progress) -> Seconds:
    name, runs, path = "sparsemla" if stages else "stock", args.runs or DEFAULT_RUNS, Path(f"{args.output}.log")
    task = progress.add_task(f"{name}: starting {args.engine}", total=len(rows) * runs)
    seconds: Seconds = {row: [] for row in rows}
    try:
        with (
            path.open("ab" if stages else "wb") as log,
            serving(args.engine, checkpoint, args.engine_args or [], stages, log, args.timeout) as client,
        ):
            warm_up(client)
            if stages and b"sparsemla runs" not in path.read_bytes():
                raise CommandError(f"{args.engine} logged no stage that sparsemla runs")
            for run, row in itertools.product(range(runs), in_running_order(rows)):
                progress.update(task, description=f"{name}: {row}, {CASES[row].title}")
                seconds[row].append(measure(row, run, client))
                progress.advance(task)
                progress.console.print(f"{name} {row}, run {run + 1}: {1e3 * seconds[row][-1]:,.2f} ms")
    except CommandError as error:
        raise CommandError(f"{error}; see {path}") from error
    return seconds


def _table(stock: Seconds, routed: Seconds) -> str:
    lines = [
        f"| id  | {'case':36} |  stock, ms | sparsemla, ms | ratio |",
        f"| --- | {'-' * 36} | ---------: | ------------: | ----: |",
    ]
    for row in stock:
        theirs, ours = (1e3 * statistics.median(side[row]) for side in (stock, routed))
        lines.append(f"| {row:3} | {CASES[row].title:36} | {theirs:10,.2f} | {ours:13,.2f} | {theirs / ours:4.2f}x |")
    return "\n".join(lines) + "\n"


def main(args: argparse.Namespace) -> int:
    rows, stages = args.rows or list(CASES), os.environ[VARIABLE] if any(chosen_stages()) else "all"
    _check(args)
    model = "random DeepSeek-V4" if _is_v4(args) else "random"
    setup = {
        "engine": f"{args.engine} {metadata.version(args.engine)}",
        "sparsemla": __version__,
        "stages": stages,
        "checkpoint": str(args.checkpoint or f"{model}, {args.layers or DEFAULT_LAYERS} layers"),
        "engine_args": shlex.join(args.engine_args or []),
    }
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with contextlib.ExitStack() as stack:
        # The server has a session of its own, so only this process can stop it.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        progress = stack.enter_context(Progress(*columns, console=Console(stderr=True), transient=True))
        checkpoint = stack.enter_context(_checkpoint(args, progress))
        stock, routed = (_measure(args, rows, checkpoint, side, progress) for side in ("", stages))

    table = _table(stock, routed)
    print(table)
    results = setup | {"seconds": {"stock": stock, "sparsemla": routed}}
    destination.write(f"{args.output}.json", json.dumps(results, indent=1).encode())
    destination.write(f"{args.output}.md", table.encode())
    print(printable(f"Wrote {args.output}.json, {args.output}.md, {args.output}.log"), file=sys.stderr)
    return 0
