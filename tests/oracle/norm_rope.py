"""The norm and the rotation of rows and queries."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Norm:
    kind: str
    weight: np.ndarray | None = None
    bias: np.ndarray | None = None
    eps: float | None = None
    unit_offset: bool = False
    start: int = 0
    end: int | None = None

    def apply(self, x, sizes):
        own = np.s_[..., self.start : self.end]
        values, size = x[own], sizes[own]
        if self.kind == "layer":
            values, size = values - values.mean(axis=-1, keepdims=True), size + size.mean(axis=-1, keepdims=True)
        gain = 1 if self.weight is None else self.weight.astype(np.float64) + self.unit_offset
        factor = gain / np.sqrt(np.square(values).mean(axis=-1, keepdims=True) + np.float32(self.eps))
        bias = 0 if self.bias is None else self.bias.astype(np.float64)
        x[own], sizes[own] = values * factor + bias, size * np.abs(factor) + np.abs(bias)


@dataclass
class Rotation:
    table: np.ndarray
    positions: np.ndarray | None = None
    interleaved: bool | None = None
    channels: str = "last"
    inverse: bool = False

    def positions_in(self, batch, rows):
        """The position of each row that is rotated, keyed by row."""
        if self.positions is None:
            found = {token.row: token.start + token.position for token in batch.tokens()}
        else:
            found = dict(enumerate(self.positions.tolist()))
        return {row: position for row, position in found.items() if position >= 0 and row < rows}

    def apply(self, x, sizes, batch):
        count = self.table.shape[1]
        own = np.arange(count) + (0 if self.channels == "first" else x.shape[-1] - count)
        a, b = (own[0::2], own[1::2]) if self.interleaved else np.split(own, 2)
        for row, position in self.positions_in(batch, len(x)).items():
            angles = self.table[position] if position < len(self.table) else np.full(count, np.nan)
            cos, sin = np.split(angles.astype(np.float64), 2)
            sin = -sin if self.inverse else sin
            for array, c, s, minus in ((x[row], cos, sin, -1), (sizes[row], np.abs(cos), np.abs(sin), 1)):
                first, second = array[..., a], array[..., b]
                array[..., a], array[..., b] = first * c + minus * second * s, second * c + first * s


def with_sizes(x, batch=None, *, norm=None, rotation=None, sizes=None):
    """(float64 results, the same sums with every term's magnitude). Rounding errors are relative to the latter.

    `sizes` stands in for the magnitudes of `x`.
    """
    x = x.astype(np.float64)
    sizes = np.abs(x) if sizes is None else sizes.copy()
    with np.errstate(invalid="ignore"):
        if norm:
            norm.apply(x, sizes)
        if rotation:
            rotation.apply(x, sizes, batch)
    return x, sizes


def norm_rope(x, batch=None, *, norm=None, rotation=None):
    return with_sizes(x, batch, norm=norm, rotation=rotation)[0]


def prepared(x, batch, norm, rotation):
    """What a writer encodes: f32 after a norm or a rotation, and otherwise `x` in its own type."""
    return norm_rope(x, batch, norm=norm, rotation=rotation).astype(np.float32) if norm or rotation else x
