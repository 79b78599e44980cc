"""What `sparsemla run` prints."""

import statistics
from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from sparsemla._tools.checks import Check
from sparsemla._tools.engine import Engine
from sparsemla._tools.models import MODELS
from sparsemla._tools.streams import printable
from sparsemla._tools.workload import Workload

Times = Mapping[str, Mapping[str, Sequence[float]]]  # Seconds, by the kind of step and then by stage.

_VERDICTS = {True: Text("ok", "green"), False: Text("FAILED", "bold red"), None: Text("")}
_LABEL_WIDTH = 15


def _print(*lines: Text | Table) -> None:
    console = Console(highlight=False, soft_wrap=True)
    for line in lines:
        console.print(line)


def _labelled(label: str, *pieces: str | Text) -> Text:
    return Text.assemble((label.ljust(_LABEL_WIDTH), "bold"), *pieces)


def _duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def print_heading(workload: Workload, engine: Engine) -> None:
    model = workload.model
    lines = {
        "back end": f"{engine.backend}, on {engine.hardware()}",
        "model": f"{model.name}: {model.describe_heads()}, {model.describe_caches()}",
        "scale": f"{model.scale:.6g}" + ", the model's default" * (model.scale == MODELS[model.name].scale),
        "keys": model.describe_keys(),
        **workload.notes,
    }
    _print(*(_labelled(label, printable(text)) for label, text in lines.items()), Text())


def print_times(times: Times) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("time a step", min_width=_LABEL_WIDTH - 2)
    for kind in times:
        table.add_column(kind, justify="right", min_width=10)
    for stage in next(iter(times.values())):
        table.add_row(stage, *(_duration(statistics.median(stages[stage])) for stages in times.values()))
    _print(table, Text())


def print_checks(checks: Sequence[Check]) -> None:
    for check in checks:
        verdict = _VERDICTS[check.passed]
        _print(_labelled(check.name, verdict, " " * (8 - len(verdict)), check.detail))
    failed = [check.name for check in checks if check.passed is False]
    _print(Text(), Text(f"FAILED: {', '.join(failed)}", "bold red") if failed else Text("All checks passed.", "green"))
