"""The plot: each row's speed-up and, where they were run, time against context and batch size."""

from __future__ import annotations

import io

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from sparsemla._tools.streams import printable

from .records import CHAINED, FLOOR, OUR_COLUMNS, OURS, PEER_COLUMNS, PYTORCH, Results
from .rows import GROUPS, ROWS, K, LayerRow

_COLOURS = {OURS: "#1f6fb2", CHAINED: "#d9822b", PYTORCH: "#7a9a3a", FLOOR: "#888888"}
_SWEEPS = {"context": "context, K tokens (4 requests)", "batch": "requests (32K context)"}


def _draw_speedups(axes: Axes, results: Results) -> None:
    swept = {row.id for group in _SWEEPS for row in GROUPS[group]}
    bars = {}
    for row in (row for row in ROWS if row not in swept):
        for column in results.our_columns(row, "total"):
            name = row + column.removeprefix(OURS).replace(" ", "\n")
            if ratio := results.speedup(row, "total", column, PEER_COLUMNS):
                bars[name] = ratio, OURS
            elif ratio := results.speedup(row, "total", column, (PYTORCH,)):
                bars[name] = ratio, PYTORCH
    for colour, label in ((OURS, "over the peers"), (PYTORCH, "over PyTorch")):
        shown = {row: bar[0] for row, bar in bars.items() if bar[1] == colour}
        if shown:
            drawn = axes.bar(list(shown), list(shown.values()), color=_COLOURS[colour], label=label)
            axes.bar_label(drawn, fmt="%.1f", fontsize=7)
            axes.legend(frameon=False)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.tick_params(axis="x", labelsize=8)
    axes.set_ylabel("speed-up")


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
    figure = Figure(figsize=(11, 7.5 if sweeps else 4), layout="constrained")
    grid = figure.add_gridspec(2 if sweeps else 1, max(len(sweeps), 1))
    _draw_speedups(figure.add_subplot(grid[0, :]), results)
    for position, group in enumerate(sweeps):
        _draw_sweep(figure.add_subplot(grid[1, position]), results, group)
    machines = [str(results.environment[name]) for name in ("GPU", "CPU") if name in results.environment]
    figure.suptitle(printable(f"sparsemla on {'; '.join(machines)}"), parse_math=False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()
