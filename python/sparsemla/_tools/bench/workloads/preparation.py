"""The outputs of a DeepSeek-V3.2 layer's projections, for the calls that norm and rotate them, and entries to copy."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..rows import INDEX_WIDTH, PreparationRow
from .base import VALUE_WIDTH, Bounds, Output, largest_error, layer_count, sample_rows
from .paged import E4M3, Packing, PagedRows, Tokens

EPS = 1e-6
_ROTARY = 64
_POSITIONS = 8192
# Half a step of the result's type.
_E4M3_ERROR, _BF16_ERROR = 2**-4, 2**-8


def _rotated(x: Tensor, cos_sin: Tensor, *, is_index: bool) -> Tensor:
    """The indexer rotates the halves of its first channels, and attention neighbours among its last."""
    cos, sin = cos_sin.double().chunk(2, -1)
    if is_index:
        a, b = x[..., :_ROTARY].chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., _ROTARY:]], -1)
    a, b = x[..., -_ROTARY:].unflatten(-1, (-1, 2)).unbind(-1)
    return torch.cat([x[..., :-_ROTARY], torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)], -1)


class _Rotated:
    """`inputs[layer]` is bf16 `[tokens, heads, width]`. `moved` counts it and the result, but not the angles."""

    def __init__(self, row: PreparationRow, width: int, written_bytes: int) -> None:
        self.row, self.is_index = row, width == INDEX_WIDTH
        self.moved = row.tokens * row.heads * (2 * width + written_bytes)
        self.layers = layer_count(self.moved, row.device)
        self.inputs = torch.randn(self.layers, row.tokens, row.heads, width, dtype=torch.bfloat16, device=row.device)
        angles = torch.randn(_POSITIONS, _ROTARY // 2, device=row.device)
        self.table = torch.cat([angles.cos(), angles.sin()], 1)
        self.positions = torch.arange(row.tokens, device=row.device) % _POSITIONS
        self._checked = sample_rows(row.tokens)

    def _error(self, got: Tensor, unrotated: Tensor, bound: float) -> float:
        exact = _rotated(unrotated, self.table[self.positions[self._checked], None], is_index=self.is_index)
        return largest_error(list(zip(got, exact, strict=True)), bound, "prepared")


class NormedAppend(_Rotated):
    """Latent rows get an RMSNorm, and index keys a LayerNorm."""

    def __init__(self, row: PreparationRow) -> None:
        layout = Packing(row.format)
        super().__init__(row, layout.width, layout.row_bytes)
        self.tokens = Tokens([row.tokens], row.tokens, row.device)
        self.rows = PagedRows(row.format, self.layers, [row.tokens], row.device)
        self.gain, self.bias = torch.randn(2, min(layout.width, VALUE_WIDTH), device=row.device).bfloat16()

    def check(self, output: Output, bounds: Bounds) -> float:
        x, gain = self.inputs[0, self._checked].double(), self.gain.double()
        if self.is_index:
            x = torch.nn.functional.layer_norm(x, gain.shape, gain, self.bias.double(), EPS)
        else:
            x[..., :VALUE_WIDTH] = torch.nn.functional.rms_norm(x[..., :VALUE_WIDTH], gain.shape, gain, EPS)
        got = self.rows.read(0, self.rows.slots(0, 0, torch.tensor(self._checked, device=x.device)))
        return self._error(got[:, None], x, _E4M3_ERROR if self.rows.layout.quantized else _BF16_ERROR)


class IndexQueries(_Rotated):
    """Every weight is 1, so the weights that come back are the scales."""

    def __init__(self, row: PreparationRow) -> None:
        super().__init__(row, INDEX_WIDTH, INDEX_WIDTH + 2 + 4)
        self.weights = self.inputs.new_ones(self.inputs.shape[:-1])

    def check(self, output: Output, bounds: Bounds) -> float:
        assert output.cache is not None
        assert output.scores is not None
        got = output.cache[self._checked].view(E4M3).double() * output.scores[self._checked, :, None]
        return self._error(got, self.inputs[0, self._checked].double(), _E4M3_ERROR)


class RotaryQueries(_Rotated):
    """The part of attention's queries that is rotated."""

    def __init__(self, row: PreparationRow) -> None:
        super().__init__(row, _ROTARY, 2 * _ROTARY)

    def check(self, output: Output, bounds: Bounds) -> float:
        assert output.attention is not None
        return self._error(output.attention[self._checked], self.inputs[0, self._checked].double(), _BF16_ERROR)


class CopiedEntries:
    """One request's entries go to another's slots. The output is a page of those."""

    def __init__(self, row: PreparationRow) -> None:
        self.row, self.moved = row, 2 * row.tokens * Packing(row.format).row_bytes
        self.layers = layer_count(self.moved, row.device)
        self.rows = PagedRows(row.format, self.layers, [row.tokens] * 2, row.device)
        self.slots = [
            [self.rows.first_slots(layer, request, row.tokens) for request in (0, 1)] for layer in range(self.layers)
        ]
        self.first_pages = self.rows.tables[0, :, 0].tolist()

    def check(self, output: Output, bounds: Bounds) -> float:
        assert output.cache is not None
        source = self.rows.data[0, self.first_pages[0]].view(torch.int8)
        return largest_error([(output.cache, source.double())], 0.0, "cache")


Preparation = NormedAppend | IndexQueries | RotaryQueries | CopiedEntries
PREPARATIONS: dict[str, Callable[[PreparationRow], Preparation]] = {
    "append": NormedAppend,
    "quantize_index_queries": IndexQueries,
    "norm_rope": RotaryQueries,
    "copy_entries": CopiedEntries,
}
