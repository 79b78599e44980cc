"""Plain PyTorch: bf16 from the paged caches on a GPU, f32 from unpacked caches on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..records import PYTORCH, Options
from ..workloads.attention import Dense, Window
from ..workloads.base import BF16_STEPS, SOFTMAX_SCALE, VALUE_WIDTH, Output, Workload
from ..workloads.layer import Layer
from ..workloads.logits import Logits
from ..workloads.paged import PagedRows
from .base import Contender, Step

# A prefill chunk is cut so that the products of all heads take at most this many elements.
_MAX_PRODUCTS = 1 << 29


def _dtype(work: Workload) -> torch.dtype:
    return torch.bfloat16 if work.row.device == "cuda" else torch.float32


def _context_reader(work: Workload, rows: PagedRows) -> Callable[[int], Tensor]:
    """Gives a layer's `[requests, context, width]`. On the CPU that is not timed."""

    def read(layer: int) -> Tensor:
        return rows.read_pages(layer, rows.live_tables[layer], _dtype(work))

    if work.row.device == "cuda":
        return read
    return [read(layer) for layer in range(work.layers)].__getitem__


def _row_reader(work: Layer) -> Callable[[int, Tensor, Tensor], Tensor]:
    rows = work.latent
    if work.row.device == "cuda" and not work.row.prefill:
        return lambda layer, requests, positions: rows.read(layer, rows.slots(layer, requests, positions), _dtype(work))
    # Like the peers in prefill, it is given contiguous rows.
    contexts = [_context_reader(work, rows)(layer) for layer in range(work.layers)]
    length = contexts[0].shape[1]
    return lambda layer, requests, positions: torch.nn.functional.embedding(
        requests * length + positions, contexts[layer].flatten(0, 1)
    )


def _layer(work: Layer) -> Step:
    row, tokens, dtype = work.row, work.tokens, _dtype(work)
    read_keys, read_rows = _context_reader(work, work.index), _row_reader(work)
    inputs = [work.index_q.to(dtype), work.weights.to(dtype), work.q.to(dtype)]
    inputs += [tokens.visible[:, None], tokens.request[:, None]]
    chunk = max(_MAX_PRODUCTS // (sum(row.contexts) * row.index_heads), 8)
    chunks = list(zip(*(tokens.by_request(x).split(chunk, 1) for x in inputs), strict=True))

    def step(layer: int) -> Output:
        keys = read_keys(layer)
        columns = torch.arange(keys.shape[1], device=keys.device)
        indices, outs = [], []
        for index_q, weights, q, visible, requests in chunks:
            products = (index_q.flatten(1, 2) @ keys.mT).relu_().unflatten(1, weights.shape[1:])
            scores = (weights[..., None, :] @ products)[..., 0, :]
            scores.masked_fill_(columns >= visible, -torch.inf)
            indices.append(scores.topk(row.k, sorted=False).indices)
            rows = read_rows(layer, requests, indices[-1])
            outs.append((q @ rows.mT * SOFTMAX_SCALE).softmax(-1) @ rows[..., :VALUE_WIDTH])
        return Output(indices=torch.cat(indices, 1).flatten(0, 1), attention=torch.cat(outs, 1).flatten(0, 1))

    return step


def _window(work: Window) -> Step:
    dtype = _dtype(work)
    q, sinks = work.q.to(dtype), work.sinks.to(dtype)[:, None].expand(work.tokens.count, -1, 1)

    def step(layer: int) -> Output:
        keys = work.keys(layer, slice(None), dtype)
        weights = torch.cat([q @ keys.mT * SOFTMAX_SCALE, sinks], -1).softmax(-1)
        return Output(attention=weights[..., :-1] @ keys)

    return step


def _dense(work: Dense) -> Step:
    read = _context_reader(work, work.latent)
    q = work.tokens.by_request(work.q.to(_dtype(work))).flatten(1, 2)
    visible = work.tokens.by_request(work.tokens.visible).repeat_interleave(work.row.heads, 1)
    hidden = torch.arange(work.row.context, device=q.device) >= visible[..., None]

    def step(layer: int) -> Output:
        keys = read(layer)
        weights = (q @ keys.mT * SOFTMAX_SCALE).masked_fill_(hidden, -torch.inf).softmax(-1)
        out = weights @ keys[..., :VALUE_WIDTH]
        return Output(attention=out.view(work.tokens.count, -1, VALUE_WIDTH))

    return step


def _logits(work: Logits) -> Step:
    row = work.row

    def step(layer: int) -> Output:
        logits = work.logits[layer]
        values, columns = logits.topk(row.top_k) if row.top_k else logits.sort(descending=True)
        if row.top_p is None:
            return Output(indices=columns)
        mass = (values.float() / row.temperature).softmax(-1).cumsum(-1)
        kept = mass.gather(1, (mass < row.top_p).sum(-1, keepdim=True))
        return Output(tokens=columns.gather(1, torch.searchsorted(mass, kept * torch.rand_like(kept))))

    return step


def _is_plain(work: Layer) -> bool:
    """Whether the requests make one rectangle of single tokens."""
    row = work.row
    return len(set(row.contexts)) == row.kpool == 1 and not (row.batch_invariant or row.ragged)


def contenders(work: Workload, _: Options) -> list[Contender]:
    if work.row.host_time:
        return []
    offer = partial(Contender, PYTORCH, "total", bounds=BF16_STEPS)
    if isinstance(work, Layer) and _is_plain(work):
        return [offer(partial(_layer, work), slow=work.row.prefill)]
    if isinstance(work, Window):
        return [offer(partial(_window, work))]
    if isinstance(work, Dense) and not work.row.window:
        return [offer(partial(_dense, work), slow=work.row.prefill)]
    if isinstance(work, Logits) and not work.row.mixed:
        return [offer(partial(_logits, work))]
    return []
