"""Each row's random inputs, and the check of a result against float64."""

from __future__ import annotations

from ..records import Options
from ..rows import DenseRow, LayerRow, LogitsRow, Row, WindowRow
from .attention import Dense, Window
from .base import Workload
from .layer import Layer
from .logits import Logits


def workload_for(row: Row, options: Options) -> Workload:
    if isinstance(row, LayerRow):
        return Layer(row, options.scores)
    if isinstance(row, WindowRow):
        return Window(row)
    if isinstance(row, DenseRow):
        return Dense(row)
    if isinstance(row, LogitsRow):
        return Logits(row, options.logits)
    raise TypeError(f"no workload for {row!r}")
