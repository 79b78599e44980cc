"""The floor: kernels that read the same cache bytes or logits and do nothing else, or a plain copy."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..records import COPY, FLOOR, Options
from ..rows import PAGE_SIZE
from ..workloads.append import Append
from ..workloads.attention import Dense, Window
from ..workloads.base import Output, Workload
from ..workloads.key_heads import DenseHeads, SparseHeads
from ..workloads.layer import Layer
from ..workloads.logits import Logits
from ..workloads.paged import PagedRows
from ..workloads.preparation import Preparation
from ..workloads.requests import Requests
from ..workloads.selection import Selection
from .base import Contender, Step

_PIECE = 16

Read = Callable[[], object]


def _whole(data: Tensor | Sequence[Tensor], layer: int) -> Read:
    words = data[layer].flatten().view(torch.int32)
    if not words.is_cuda:
        return words.max
    from .read_kernel import read_pieces

    return partial(read_pieces, words, None, words.numel() * 4 // _PIECE, words.new_empty(1))


def _runs(data: Tensor, starts: Tensor, length: int) -> Read:
    """`length` bytes from each of these byte offsets."""
    words = data.flatten().view(torch.int32)
    if not words.is_cuda:
        windows = words.unfold(0, length // 4, 1)
        return partial(windows.index_select, 0, starts // 4)
    from .read_kernel import read_pieces

    return partial(read_pieces, words, (starts // _PIECE).int(), length // _PIECE, words.new_empty(1))


def _rows(rows: PagedRows, slots_by_layer: Sequence[Tensor], layer: int) -> Read:
    """The chosen rows, less the scales that a page keeps apart from them."""
    layout, slots = rows.layout, slots_by_layer[layer].flatten().long()
    starts = slots // PAGE_SIZE * layout.page_stride + slots % PAGE_SIZE * layout.row_stride
    return _runs(rows.data[layer % len(rows.data)], starts, layout.row_stride)


def _chosen_heads(work: SparseHeads, layer: int) -> Read:
    """The key and the value at each position that a key head attends to."""
    data, key_heads = work.cache.data[layer], work.row.model.key_heads
    positions = work.given_positions.expand(-1, key_heads, -1)
    slots = work.cache.slots(layer, work.tokens.request[:, None, None], positions).long()
    entries = slots * key_heads + torch.arange(key_heads, device=data.device)[:, None]
    length = data.shape[-1] * data.itemsize
    return _runs(data, entries[positions >= 0] * length, length)


def _index_keys(work: Selection, layer: int) -> Read:
    if work.row.within:
        return _rows(work.index, work.candidate_slots, layer)
    return _whole(work.index.data, layer)


def _step(work: Workload, parts: list[Callable[[int], Read]]) -> Step:
    reads = [[part(layer) for part in parts] for layer in range(work.layers)]

    def step(layer: int) -> Output:
        for read in reads[layer]:
            read()
        return Output()

    return step


def _stages(work: Workload) -> dict[str, list[Callable[[int], Read]]]:
    # Prefill reads each byte thousands of times, so reading it once bounds nothing.
    if isinstance(work, Layer) and not (work.row.prefill or work.row.ragged):
        keys = partial(_whole, work.index.data)
        rows = partial(_rows, work.latent, work.slots)
        return {"scores": [keys], "attention": [rows], "total": [keys, rows]}
    if isinstance(work, Window):
        # A second launch would cost more than the window's bytes do, so it is left out.
        extra_slots = [slots[1] for slots in work.slots]
        return {"total": [partial(_rows, work.caches[1], extra_slots)]}
    if isinstance(work, Dense) and not (work.row.prefill or work.row.window):
        return {"total": [partial(_whole, work.latent.data)]}
    if isinstance(work, SparseHeads) and not work.row.prefill:
        keys, rows = partial(_whole, work.index.data), partial(_chosen_heads, work)
        return {"select": [keys], "attention": [rows], "total": [keys, rows]}
    if isinstance(work, DenseHeads) and not work.row.prefill:
        return {"total": [partial(_whole, work.cache.data)]}
    if isinstance(work, Selection):
        return {"select": [partial(_index_keys, work)]}
    if isinstance(work, Logits | Requests):
        return {"total": [partial(_whole, work.logits)]}
    return {}


# The driver's copy is not always the faster one, least of all inside a graph.
_COPIES: dict[str, Callable[[Tensor, Tensor], object]] = {
    "memcpy": lambda source, target: target.copy_(source),
    "kernel": lambda source, target: torch.bitwise_not(source, out=target),
}


def _copy(work: Append | Preparation, copy: Callable[[Tensor, Tensor], object]) -> Step:
    """It reads half of the bytes that the call moves, and writes as many."""
    pairs = [
        torch.randint(1 << 30, (2, work.moved // 8), dtype=torch.int32, device=work.row.device)
        for _ in range(work.layers)
    ]
    return _step(work, [lambda layer: partial(copy, *pairs[layer])])


def contenders(work: Workload, _: Options) -> list[Contender]:
    if isinstance(work, Append | Preparation):
        return [Contender(COPY, "total", partial(_copy, work, copy), name, None) for name, copy in _COPIES.items()]
    needs_triton = work.row.device == "cuda"
    if work.row.host_time or (needs_triton and not importlib.util.find_spec("triton")):
        return []
    return [Contender(FLOOR, stage, partial(_step, work, parts), bounds=None) for stage, parts in _stages(work).items()]
