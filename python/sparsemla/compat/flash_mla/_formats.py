"""Which of the library's formats a FlashMLA cache has."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsemla._formats import PLAIN_FORMATS, find_layout
from sparsemla._types import Format, PagedCache


class _Format(NamedTuple):
    width: int  # of a query
    row_bytes: int
    name: Format | None  # in the library


def _supported(name: Format) -> _Format:
    layout = find_layout(name)
    return _Format(layout.width, layout.row_bytes, name)


VALUE_WIDTH = find_layout("bf16").value_width
_PLAIN = {getattr(torch, dtype): name for dtype, name in PLAIN_FORMATS.items()}
# By `kv_format`. Without one, FlashMLA takes the first that fits, so 528 bytes are DeepSeek-V4.1's e8m0-scaled rows.
# The sizes of FlashMLA's other format are here so that it can be refused by name.
_PACKED = {
    "V32": _supported("deepseek_v32"),
    "V4": _supported("deepseek_v4"),
    "V41": _supported("deepseek_v41"),
    "V41_FP4": _supported("deepseek_v41_fp4"),
    "V32_NO_ROPE": _supported("glm5_nope"),
    "V32_NVFP4_FP8ROPE": _Format(576, 352, None),
}


def plain_format(call: str, name: str, data: Tensor, hint: str = "") -> Format:
    if data.dtype not in _PLAIN:
        raise TypeError(f"{call}: {name} is {data.dtype}, but must be bfloat16 or float16{hint}")
    return _PLAIN[data.dtype]


def packed_format(call: str, name: str, data: Tensor, width: int, kv_format: str | None) -> Format:
    """The format of rows that hold their own scales, for queries of `width` channels."""
    if kv_format is not None and kv_format not in _PACKED:
        raise ValueError(f"{call}: kv_format is {kv_format!r}, but must be one of {', '.join(_PACKED)}")
    found = f"{call}: {name} has rows of {data.shape[-1]} and q is {width} wide"
    fitting = [key for key, known in _PACKED.items() if (known.width, known.row_bytes) == (width, data.shape[-1])]
    if (name, kv_format, fitting) == ("extra_k_cache", "V41", ["V41_FP4"]):
        kv_format = None  # It names the window's rows, which go with chosen entries in FP4.
    if not fitting or kv_format not in (None, *fitting):
        needed = [kv_format] if kv_format else [key for key, known in _PACKED.items() if known.name]
        sizes = (f"{key} needs {_PACKED[key].row_bytes} bytes and a width of {_PACKED[key].width}" for key in needed)
        raise ValueError(f"{found}, but kv_format {'; '.join(sizes)}")
    chosen = kv_format or fitting[0]
    if (cache_format := _PACKED[chosen].name) is None:
        raise ValueError(f"{found}, which is kv_format {chosen}, but that format is not supported")
    return cache_format


def paged_cache(
    call: str, name: str, data: Tensor, cache_format: Format, use_legacy: bool, page_table: Tensor | None = None
) -> PagedCache:
    """A cache over `data` itself. SGLang's legacy kernels find the scales of a V4.1 page behind its rows."""
    if not use_legacy or cache_format not in ("deepseek_v41", "deepseek_v41_fp4"):
        return PagedCache(data, cache_format, page_table, scale=1.0)
    if not data[:1].is_contiguous():
        raise ValueError(f"{call}: {name} has the strides {list(data.stride())}, but use_legacy needs contiguous pages")
    layout, page_size = find_layout(cache_format), data.shape[1]
    sizes = (layout.quantized.bytes, layout.scales.bytes)
    parts = data.flatten(1).split([page_size * size for size in sizes], dim=1)
    rows, scales = (part.unflatten(1, (page_size, size)) for part, size in zip(parts, sizes, strict=True))
    return PagedCache(rows, cache_format, page_table, scales=scales)
