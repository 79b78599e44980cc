"""The cache formats, as `src/formats/` describes them. `layout.h` there explains the fields."""

from typing import Any, Literal, NamedTuple

from sparsemla import _native
from sparsemla._types import Format


class Segment(NamedTuple):
    """A run of channels of one type, each of `bits` bits, that starts `offset` bytes into a row."""

    dtype: str
    bits: int
    channels: int
    offset: int

    @property
    def bytes(self) -> int:
        return self.channels * self.bits // 8


class Scales(NamedTuple):
    """A row's scales start `offset` bytes into it, or follow the page's rows, which are then `offset` bytes each."""

    type: str
    group_channels: int
    after_rows: bool
    offset: int
    bytes: int


class Layout(NamedTuple):
    """One row size of a format."""

    format: Format
    role: Literal["attention", "indexer"]
    row_bytes: int
    value_width: int
    quantized: Segment
    plain: Segment
    scales: Scales

    @property
    def width(self) -> int:
        return self.quantized.channels + self.plain.channels

    @property
    def dtype(self) -> str:
        """The type of a cache's `data`."""
        return "uint8" if self.quantized.channels else self.plain.dtype

    @property
    def row_length(self) -> int:
        """The last axis of a cache's `data`."""
        return self.row_bytes if self.quantized.channels else self.row_bytes * 8 // self.plain.bits


def _layout(quantized: dict[str, Any], plain: dict[str, Any], scales: dict[str, Any], **rest: Any) -> Layout:
    return Layout(quantized=Segment(**quantized), plain=Segment(**plain), scales=Scales(**scales), **rest)


LAYOUTS = tuple(_layout(**fields) for fields in _native.layouts())
# The formats without scales, by the name of their type.
PLAIN_FORMATS = {layout.dtype: layout.format for layout in LAYOUTS if not layout.quantized.channels}


def layouts_of(*formats: str) -> list[Layout]:
    return [layout for layout in LAYOUTS if layout.format in formats]


def find_layout(cache_format: str, width: int | None = None) -> Layout:
    """Return the format's first layout, or its first of that width. Padded rows come after the others."""
    for layout in layouts_of(cache_format):
        if width in (None, layout.width):
            return layout
    raise ValueError(f"there is no format {cache_format}" + ("" if width is None else f" of width {width}"))


def widths_of(*formats: str) -> list[int]:
    return sorted({layout.width for layout in layouts_of(*formats)})


def attention_formats(width: int | None = None) -> list[Format]:
    """Return the names of attention's formats, or of those that have that width."""
    fitting = (layout for layout in LAYOUTS if layout.role == "attention" and width in (None, layout.width))
    return list(dict.fromkeys(layout.format for layout in fitting))
