"""Logits for `top_k` and `sample`."""

from __future__ import annotations

import torch
from torch import Tensor

from ..rows import LogitsRow
from .base import Bounds, Output, check_top, layer_count, require, sample_rows
from .real import extended_logits

# Room for f32 sums of probabilities at the edge of the nucleus.
_MASS_SLACK = 1e-3


def _random_logits(shape: tuple[int, int, int], kind: str, device: str) -> Tensor:
    deviation = {"normal": 3.0, "peaked": 2.0, "flat": 0.01, "equal": 0.0}[kind]
    logits = torch.randn(shape, device=device) * deviation + 1
    if kind == "peaked":
        # As a language model's are: a few tokens hold nearly all the mass.
        columns = torch.randint(shape[-1], (*shape[:2], 8), device=device)
        logits.scatter_(-1, columns, (22.0 - torch.arange(8, device=device)).expand_as(columns))
    return logits


class Logits:
    def __init__(self, row: LogitsRow, kind: str = "normal", real: Tensor | None = None) -> None:
        self.row = row
        dtype = getattr(torch, row.dtype)
        self.layers = layer_count(dtype.itemsize * row.rows * row.vocabulary, row.device)
        shape = (self.layers, row.rows, row.vocabulary)
        logits = _random_logits(shape, kind, row.device) if real is None else extended_logits(real, shape)
        self.logits = list(logits.to(dtype))

    def check(self, output: Output, bounds: Bounds) -> float:
        if output.tokens is not None:
            self.check_tokens(self.logits[0], output.tokens)
            return 0.0
        assert output.indices is not None and self.row.top_k
        for row in sample_rows(self.row.rows):
            check_top(self.logits[0][row], output.indices[row], self.row.top_k)
        return 0.0

    def check_tokens(self, logits: Tensor, tokens: Tensor) -> None:
        """Every token must pass the filters. Implementations draw differently, so no more is due."""
        row, logits, tokens = self.row, logits.double(), tokens.long().reshape(-1, 1)
        assert row.top_p is not None
        require(((tokens >= 0) & (tokens < row.vocabulary)).all(), "a token is out of range")
        drawn = logits.gather(1, tokens)
        if row.top_k:
            logits = logits.topk(row.top_k).values
            require((drawn >= logits[:, -1:]).all(), "a token is outside the top k")
        mass_before = ((logits / row.temperature).softmax(-1) * (logits > drawn)).sum(-1)
        require((mass_before < row.top_p + _MASS_SLACK).all(), "a token is outside the nucleus")
