"""sparsemla, through its public API with default arguments."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import torch

import sparsemla

from ..records import OURS, OURS_BF16, Options
from ..rows import PAGE_SIZE
from ..workloads.attention import Dense, Window
from ..workloads.base import SOFTMAX_SCALE, Output, Workload
from ..workloads.layer import Layer
from ..workloads.logits import Logits
from ..workloads.paged import PagedRows, Tokens
from .base import Contender, Step


def _batch(tokens: Tokens) -> sparsemla.Batch:
    return sparsemla.Batch(tokens.row_offsets, tokens.cache_lengths)


def _caches(rows: PagedRows) -> list[sparsemla.PagedCache]:
    return [sparsemla.PagedCache(rows.cache(layer), rows.format, table) for layer, table in enumerate(rows.tables)]


def _bf16_caches(rows: PagedRows) -> list[sparsemla.PagedCache]:
    """The same values in the same slots, unpacked."""
    pages = torch.arange(rows.data.shape[1], device=rows.data.device)
    return [
        sparsemla.PagedCache(
            rows.read_pages(layer, pages, torch.bfloat16).unflatten(0, (-1, PAGE_SIZE)),
            "bf16",
            table,
        )
        for layer, table in enumerate(rows.tables)
    ]


class _LayerSteps:
    def __init__(self, work: Layer, options: Options, *, bf16: bool = False) -> None:
        self.work, self.bf16 = work, bf16
        self.backend, self.physical = options.backend, options.slots

    @cached_property
    def latent(self) -> list[sparsemla.PagedCache]:
        return (_bf16_caches if self.bf16 else _caches)(self.work.latent)

    def scores(self) -> Step:
        work, batch, index = self.work, _batch(self.work.tokens), _caches(self.work.index)
        call = partial(sparsemla.index_scores, kpool=work.row.kpool, backend=self.backend)
        return lambda layer: Output(scores=call(work.index_q, work.weights, index[layer], batch))

    def top_k(self) -> Step:
        scores, k = self.scores()(0).scores, self.work.row.k
        call = partial(sparsemla.top_k, scores, k, order="index", backend=self.backend)
        return lambda _: Output(indices=call()[1])

    def _select_calls(self) -> list[partial[Any]]:
        work, row = self.work, self.work.row
        return [
            partial(
                sparsemla.select,
                *(work.index_q, work.weights, index, _batch(work.tokens), row.k),
                kpool=row.kpool,
                always_select_tail=row.kpool > 1,
                slots_in=latent if self.physical else None,
                backend=self.backend,
            )
            for index, latent in zip(_caches(work.index), self.latent, strict=True)
        ]

    def _attention_call(self) -> partial[Any]:
        return partial(
            sparsemla.attention,
            self.work.q,
            batch=_batch(self.work.tokens),
            scale=SOFTMAX_SCALE,
            batch_invariant=self.work.row.batch_invariant,
            backend=self.backend,
        )

    def select(self) -> Step:
        calls = self._select_calls()
        return lambda layer: Output(indices=calls[layer]().indices, physical=self.physical)

    def attention(self) -> Step:
        work, attend = self.work, self._attention_call()
        chosen = work.slots if self.physical else [work.positions] * work.layers
        keys = [
            sparsemla.Keys(cache, indices, physical=self.physical)
            for cache, indices in zip(self.latent, chosen, strict=True)
        ]
        return lambda layer: Output(attention=attend(keys[layer])[0])

    def total(self) -> Step:
        calls, attend = self._select_calls(), self._attention_call()

        def step(layer: int) -> Output:
            indices, lengths, _ = calls[layer]()
            keys = sparsemla.Keys(self.latent[layer], indices, lengths, physical=self.physical)
            return Output(indices=indices, physical=self.physical, attention=attend(keys)[0])

        return step


def _layer(work: Layer, options: Options) -> list[Contender]:
    packed = _LayerSteps(work, options)
    found = [Contender(OURS, stage, getattr(packed, stage)) for stage in work.row.stages]
    if work.row.prefill:
        bf16 = _LayerSteps(work, options, bf16=True)
        found.append(Contender(OURS_BF16, "attention", bf16.attention))
        found.append(Contender(OURS_BF16, "total", bf16.total))
    return found


def _window(work: Window, backend: str) -> Step:
    window, extra = (
        [
            sparsemla.Keys(cache, slots[part], physical=True)
            for cache, slots in zip(_caches(rows), work.slots, strict=True)
        ]
        for part, rows in enumerate(work.caches)
    )
    call = partial(sparsemla.attention, scale=SOFTMAX_SCALE, sinks=work.sinks, backend=backend)
    return lambda layer: Output(attention=call(work.q, window[layer], extra=extra[layer])[0])


def _dense(work: Dense, backend: str) -> Step:
    batch, caches = _batch(work.tokens), _caches(work.latent)
    call = partial(sparsemla.attention, scale=SOFTMAX_SCALE, backend=backend)
    return lambda layer: Output(attention=call(work.q, caches[layer], batch)[0])


def _logits(work: Logits, backend: str) -> Step:
    row = work.row
    if row.top_p is None:
        assert row.top_k is not None
        top_k = partial(sparsemla.top_k, k=row.top_k, backend=backend)
        return lambda layer: Output(indices=top_k(work.logits[layer])[1])
    sample = partial(
        sparsemla.sample,
        top_k=row.top_k,
        top_p=row.top_p,
        temperature=row.temperature,
        seed=0,
        backend=backend,
    )
    return lambda layer: Output(tokens=sample(work.logits[layer], offset=layer)[0])


def contenders(work: Workload, options: Options) -> list[Contender]:
    if isinstance(work, Layer):
        return _layer(work, options)
    steps: dict[type, Any] = {Window: _window, Dense: _dense, Logits: _logits}
    return [Contender(OURS, "total", partial(steps[type(work)], work, options.backend))]
