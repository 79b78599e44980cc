"""Describes the caches of models with several key heads, and checks that the build can serve them on a GPU."""

import torch
from torch import Tensor

from sparsemla import Batch, Keys, PagedCache, attention, backend_for, select
from sparsemla._formats import PLAIN_FORMATS
from sparsemla._types import CacheScale
from sparsemla.integrations._engines.opt_in import VARIABLE
from sparsemla.integrations._engines.routing import device_obstacle

_PLAIN_FORMATS = {getattr(torch, dtype): name for dtype, name in PLAIN_FORMATS.items()}
_WIDTHS = (64, 96, 128, 192, 256)
_INDEX_WIDTHS = (64, 128, 256)
_INDEX_TYPES = (torch.bfloat16, torch.float8_e4m3fn)


def key_value_cache(data: Tensor, page_table: Tensor, scales: tuple[CacheScale, CacheScale]) -> PagedCache:
    """`data` is `[pages, key heads, page_size, 2 * width]`, keys first. `scales` count only where it holds e4m3."""
    keys, values = data.transpose(1, 2).chunk(2, dim=-1)
    if data.element_size() > 1:
        return PagedCache(keys, _PLAIN_FORMATS[data.dtype], page_table, values=values)
    return PagedCache(keys, "fp8", page_table, values=values, scale=scales[0], value_scale=scales[1])


def index_cache(data: Tensor, page_table: Tensor) -> PagedCache:
    """Of index keys without a scale."""
    return PagedCache(data, "fp8" if data.element_size() == 1 else "bf16", page_table)


def width_obstacle(width: int) -> str | None:
    return None if width in _WIDTHS else f"heads of width {width}"


def index_obstacle(q: Tensor, data: Tensor) -> str | None:
    if data.dtype not in _INDEX_TYPES or q.dtype != data.dtype:
        return "index keys other than bf16 and e4m3"
    return None if data.shape[-1] in _INDEX_WIDTHS else f"index keys of width {data.shape[-1]}"


def require_kernels(stages: list[str], device: torch.device) -> None:
    """Raises unless the library has the kernels of these stages on a device where they are routed. Launches none."""
    if device_obstacle(device):
        return
    q = torch.empty((1, 1, 128), dtype=torch.bfloat16, device=device)
    table = torch.empty((1, 2), dtype=torch.int32, device=device)
    batch, cache = Batch(table[0], table[0, :1]), key_value_cache(q.new_empty((1, 1, 128, 256)), table, (None, None))
    try:
        backend_for(attention, q, Keys(cache, table), batch, scale=1.0)
        backend_for(select, q, None, index_cache(q.new_empty((1, 128, 128)), table), batch, 1)
    except ValueError as refusal:
        raise RuntimeError(
            f"sparsemla: {VARIABLE} names {' and '.join(stages)}, whose GPU kernels are only in a build with "
            f"-DSPARSEMLA_EXPERIMENTAL=ON. Install such a build, or change {VARIABLE}. This one says: {refusal}"
        ) from refusal
