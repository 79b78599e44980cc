"""The plot: each row's speed-up and, where they were run, time against context and batch size."""

from __future__ import annotations

import io

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from sparsemla._tools.streams import printable

from .groups import GROUPS, ROWS
from .records import CHAINED, FLOOR, OUR_COLUMNS, OURS, OURS_BF16, PEER_COLUMNS, PYTORCH, Results
from .rows import K, LayerRow

_COLOURS = {OURS: "#1f6fb2", CHAINED: "#d9822b", PYTORCH: "#7a9a3a", FLOOR: "#888888"}
_SWEEPS = {"context": "context, K tokens (4 requests)", "batch": "requests (32K context)"}


def _speedups(results: Results) -> dict[str, tuple[float, str]]:
    """For each case, its speed-up and whose colour it has."""
    swept = {row.id for group in _SWEEPS for row in GROUPS[group]}
    bars = {}
    for row in (row for row in ROWS.values() if row.id not in swept):
        for column in results.our_columns(row.id, "total"):
            name = f"{row.id}: {row.describe()}" + (", bf16 cache" if column == OURS_BF16 else "")
            if ratio := results.speedup(row.id, "total", column, PEER_COLUMNS):
                bars[name] = ratio, OURS
            elif ratio := results.speedup(row.id, "total", column, (PYTORCH,)):
                bars[name] = ratio, PYTORCH
    return bars


def _draw_speedups(axes: Axes, bars: dict[str, tuple[float, str]]) -> None:
    for colour, label in ((OURS, "over the peers"), (PYTORCH, "over PyTorch")):
        if shown := {name: bar[0] for name, bar in bars.items() if bar[1] == colour}:
            # Bars start at 1, so that a loss points the other way.
            widths = [ratio - 1 for ratio in shown.values()]
            drawn = axes.barh(list(shown), widths, left=1, color=_COLOURS[colour], label=label)
            axes.bar_label(drawn, [f"{ratio:.2f}" for ratio in shown.values()], padding=2, fontsize=7)
            axes.legend(frameon=False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(axis="y", labelsize=8)
    axes.use_sticky_edges = False
    axes.margins(x=0.08, y=0.01)
    axes.invert_yaxis()
    axes.set_xlabel("speed-up")


def _draw_sweep(axes: Axes, results: Results, group: str) -> None:
    sizes = {
        row.id: row.contexts[0] // K if group == "context" else len(row.contexts)
        for row in GROUPS[group]
        if isinstance(row, LayerRow)
    }
    for column, colour in _COLOURS.items():
        times = {x: t for row, x in sizes.items() if (t := results.best(row, "total", (column,)))}
        if times:
            axes.loglog(list(times), list(times.values()), "o-", color=colour, label=column)
    axes.set_xticks(list(sizes.values()), [str(size) for size in sizes.values()])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel=_SWEEPS[group], ylabel="microseconds a decode layer")
    axes.legend(frameon=False)


def plot(results: Results) -> bytes:
    """Returns a PNG file's contents."""
    sweeps = [group for group in _SWEEPS if any(results.best(row.id, "total", OUR_COLUMNS) for row in GROUPS[group])]
    bars = _speedups(results)
    inches = [1.2 + 0.17 * len(bars), *([3.5] if sweeps else [])]
    figure = Figure(figsize=(9, sum(inches)), layout="constrained")
    grid = figure.add_gridspec(len(inches), max(len(sweeps), 1), height_ratios=inches)
    _draw_speedups(figure.add_subplot(grid[0, :]), bars)
    for position, group in enumerate(sweeps):
        _draw_sweep(figure.add_subplot(grid[1, position]), results, group)
    machines = [str(results.environment[name]) for name in ("GPU", "CPU") if name in results.environment]
    figure.suptitle(printable(f"sparsemla on {'; '.join(machines)}"), parse_math=False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()
