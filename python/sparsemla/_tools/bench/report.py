"""Tables, as Markdown that is aligned for a terminal."""

from __future__ import annotations

import re
import statistics
from collections.abc import Callable

from sparsemla._tools.streams import printable

from .records import COLUMNS, COPY, OUR_COLUMNS, PEER_COLUMNS, PYTORCH, Results
from .rows import GROUPS, STAGES, Row

_TITLES = {
    "decode": "Decode: select, then attention",
    "attention": "Attention alone",
    "prefill": "Prefill: the last chunk of one request",
    "sampling": "Top-k and sampling",
    "shapes": "Other sizes and types of top-k and sampling",
    "variants": "Uneven lengths, pools and batch invariance",
    "long": "Dense prefill, sliding windows and ten times the context",
    "ragged": "Ragged and mixed batches, apart and in one call",
    "append": "Appending, beside a copy that moves as many bytes",
    "host": "Host time of an eager call",
    "context": "Decode against context",
    "batch": "Decode against batch size",
    "cpu": "CPU",
}
_RIVALS = {"vs peers": PEER_COLUMNS, "vs PyTorch": (PYTORCH,)}
_TEXT_COLUMNS = ("id", "case", "stage")
# Markdown gives an underscore no meaning inside a word.
_MARKUP = re.compile(r"[\\`*\[<&~$#]|(?<![^\W_])_|_(?![^\W_])")

Line = dict[str, str]


def _literal(text: str) -> str:
    """File names and error messages must stay text, both on a terminal and as Markdown."""
    return printable(_MARKUP.sub(r"\\\g<0>", text))


def _markdown(lines: list[Line]) -> str:
    """Leaves out the columns that are empty throughout."""
    names = [name for name in lines[0] if any(line.get(name) for line in lines)]
    widths = {name: max(len(name), 3, *(len(line.get(name, "")) for line in lines)) for name in names}
    rule = {n: "-" * w if n in _TEXT_COLUMNS else "-" * (w - 1) + ":" for n, w in widths.items()}

    def render(line: Line) -> str:
        cells = (
            (str.ljust if name in _TEXT_COLUMNS else str.rjust)(line.get(name, ""), width)
            for name, width in widths.items()
        )
        return f"| {' | '.join(cells)} |"

    return "\n".join(map(render, [{name: name for name in names}, rule, *lines]))


def _number(value: float) -> str:
    return f"{value:,.1f}" if value < 1000 else f"{value:,.0f}"


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def _time_line(results: Results, row: Row, stage: str) -> Line:
    line = {"id": row.id}
    line |= {"case": row.describe()} if stage == "total" else {"stage": stage}
    for column in COLUMNS:
        best = results.best(row.id, stage, (column,))
        failed = "failed" if results.at(row.id, stage, (column,)) else ""
        line[column] = failed if best is None else _number(best)
    for name, rivals in _RIVALS.items():
        line[name] = _ratio(results.speedup(row.id, stage, rivals))
    ours = results.best(row.id, stage, OUR_COLUMNS)
    base = results.best(row.baseline, stage, OUR_COLUMNS) if row.baseline else results.best(row.id, stage, (COPY,))
    line["cost"] = f"{_ratio(ours / base)} {row.baseline or COPY}" if ours and base else ""
    return line


def _mean_line(results: Results, rows: list[Row]) -> Line:
    """A mean is shown only if every row has a ratio: leaving out a failed row would flatter it."""
    line: Line = {}
    for name, rivals in _RIVALS.items():
        ratios = [r for row in rows if (r := results.speedup(row.id, "total", rivals))]
        if len(ratios) == len(rows) > 1:
            line |= {"case": "geometric mean", name: _ratio(statistics.geometric_mean(ratios))}
    return line


def _totals(results: Results, rows: list[Row]) -> list[Line]:
    rows = [row for row in rows if results.at(row.id, "total")]
    lines = [_time_line(results, row, "total") for row in rows]
    mean = _mean_line(results, rows)
    return [*lines, mean] if mean else lines


def _stages(results: Results, rows: list[Row]) -> list[Line]:
    parts = [(row, stage) for row in rows for stage in STAGES[:-1] if results.at(row.id, stage)]
    return [_time_line(results, row, stage) for row, stage in parts]


def _memory(results: Results, rows: list[Row]) -> list[Line]:
    lines = []
    for row in rows:
        for stage in ("select", "total"):
            found = results.at(row.id, stage)
            peaks = {m.column: _number(m.peak_bytes / 2**20) for m in found if m.peak_bytes}
            if peaks:
                lines.append({"id": row.id, "stage": stage} | dict.fromkeys(COLUMNS, "") | peaks)
    return lines


def _group(results: Results, group: str) -> list[str]:
    tables: dict[str, Callable[[Results, list[Row]], list[Line]]] = {
        "Microseconds a layer:": _totals,
        "Each stage alone, microseconds:": _stages,
    }
    if group in ("prefill", "long"):
        tables["Peak memory of results and scratch, MiB:"] = _memory
    blocks = [
        f"{caption}\n\n{_markdown(lines)}"
        for caption, table in tables.items()
        if (lines := table(results, list(GROUPS[group])))
    ]
    return [f"### {_TITLES[group]}", *blocks] if blocks else []


def report(results: Results) -> str:
    blocks = ["; ".join(_literal(f"{name}: {value}") for name, value in results.environment.items())]
    blocks += [block for group in GROUPS for block in _group(results, group)]
    failures = [f"- {_literal(str(m))}" for m in results.measurements if m.failure]
    if failures:
        blocks += ["### Failures", "\n".join(failures)]
    return "\n\n".join(blocks) + "\n"
