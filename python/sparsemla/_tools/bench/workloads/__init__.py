"""Each row's random inputs, and the check of a result against float64."""

from __future__ import annotations

import torch

from ..activations import read_activations
from ..records import Options
from ..rows import (
    AppendRow,
    DenseHeadsRow,
    DenseRow,
    LayerRow,
    LogitsRow,
    PreparationRow,
    RequestsRow,
    Row,
    SelectionRow,
    SparseHeadsRow,
    WindowRow,
)
from .append import Append
from .attention import Dense, Window
from .base import Workload
from .key_heads import DenseHeads, SparseHeads
from .layer import Layer
from .logits import Logits
from .preparation import PREPARATIONS
from .requests import Requests
from .selection import Selection


def workload_for(row: Row, options: Options) -> Workload:
    arrays = read_activations(options.input, [row]) if options.input else {}
    real = {name: torch.tensor(array, device=row.device) for name, array in arrays.items()}
    if isinstance(row, LayerRow):
        return Layer(row, options.scores, real)
    if isinstance(row, WindowRow):
        return Window(row)
    if isinstance(row, DenseRow):
        return Dense(row)
    if isinstance(row, SparseHeadsRow):
        return SparseHeads(row)
    if isinstance(row, DenseHeadsRow):
        return DenseHeads(row)
    if isinstance(row, SelectionRow):
        return Selection(row)
    if isinstance(row, LogitsRow):
        return Logits(row, options.logits, real.get("logits"))
    if isinstance(row, RequestsRow):
        return Requests(row, options.logits, real.get("logits"))
    if isinstance(row, AppendRow):
        return Append(row)
    if isinstance(row, PreparationRow):
        return PREPARATIONS[row.call](row)
    raise TypeError(f"no workload for {row!r}")
