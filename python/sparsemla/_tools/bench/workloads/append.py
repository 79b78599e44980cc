"""One request's new tokens, for `append` and `append_pooled`."""

from __future__ import annotations

import torch
from torch import Tensor

from ..rows import PAGE_SIZE, AppendRow
from .base import Bounds, Output, largest_error, layer_count
from .paged import Packing, PagedRows, Tokens

_CHECKED_PAGES = 16
# A pooled value next to a rounding boundary may fall on either side. Other entries are exact.
_POOLED_ERROR = 2e-3


def _rotated(rows: Tensor) -> Tensor:
    x, width = rows.float(), rows.shape[-1]
    for level in range(width.bit_length() - 1):
        low, high = x.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.stack([low + high, low - high], -2).flatten(-3)
    return (x * width**-0.5).to(rows.dtype)


class Append:
    """`inputs[layer]` holds the bf16 rows and, for pools, their gates. `moved` counts bytes read and written."""

    def __init__(self, row: AppendRow) -> None:
        self.row = row
        layout, entries = Packing(row.format), row.tokens // row.kpool
        planes = 2 if row.kpool > 1 else 1
        self.moved = planes * row.tokens * layout.width * 2 + entries * layout.row_bytes
        self.layers = layer_count(self.moved, row.device)
        self.tokens = Tokens([row.tokens], row.tokens, row.device)
        self.rows = PagedRows(row.format, self.layers, [entries], row.device)
        shape = (self.layers, planes, row.tokens, layout.width)
        self.inputs = torch.randn(shape, dtype=torch.bfloat16, device=row.device)
        self.ape = torch.randn(row.kpool, layout.width, device=row.device)

    def _entries(self, pages: Tensor) -> Tensor:
        """What the request's `pages` should hold before quantisation. The CPU's division is IEEE."""
        inputs = self.inputs[0].unflatten(1, (-1, PAGE_SIZE, self.row.kpool))[:, pages].cpu().double()
        weights = (inputs[-1] + self.ape.cpu()).softmax(-2)
        entries = (weights * inputs[0]).sum(-2).to(torch.bfloat16)
        return (_rotated(entries) if self.row.hadamard else entries).float()

    def check(self, output: Output, bounds: Bounds) -> float:
        assert output.cache is not None
        layout, table = self.rows.layout, self.rows.tables[0, 0]
        pages = torch.linspace(0, len(table) - 1, _CHECKED_PAGES, device=table.device).round().long()
        written = output.cache[table[pages]].cpu().view(torch.uint8)
        due = torch.empty_like(written)
        layout.pack(self._entries(pages), due, self.row.scale_rule)
        got, exact = (layout.unpack(*layout.segments(data), torch.float64) for data in (written, due))
        return largest_error([(got, exact)], _POOLED_ERROR if self.row.kpool > 1 else 0.0, "cache")
