"""sparsemla, through its public API with default arguments."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

import sparsemla
from sparsemla._types import Backend

from ..records import OURS, OURS_BF16, Options
from ..workloads.append import Append
from ..workloads.attention import Dense, Window
from ..workloads.base import SOFTMAX_SCALE, VALUE_WIDTH, Output, Workload
from ..workloads.key_heads import DenseHeads, SparseHeads
from ..workloads.layer import Layer
from ..workloads.logits import Logits
from ..workloads.paged import PagedRows, Tokens
from ..workloads.preparation import EPS, CopiedEntries, IndexQueries, NormedAppend, RotaryQueries
from ..workloads.requests import LOGPROBS, PENALTIES, PROMPT, Requests
from ..workloads.selection import Selection
from .base import Contender, Step


def _batch(tokens: Tokens) -> sparsemla.Batch:
    return sparsemla.Batch(tokens.row_offsets, tokens.cache_lengths)


def _caches(rows: PagedRows) -> list[sparsemla.PagedCache]:
    return [sparsemla.PagedCache(rows.cache(layer), rows.format, table) for layer, table in enumerate(rows.tables)]


def _padded(tensor: torch.Tensor, rows: int, value: int = 0) -> torch.Tensor:
    return torch.cat([tensor, tensor.new_full((rows, *tensor.shape[1:]), value)])


def _bf16_caches(rows: PagedRows) -> list[sparsemla.PagedCache]:
    """The same values in the same slots, unpacked."""
    pages = torch.arange(rows.data.shape[1], device=rows.data.device)
    return [
        sparsemla.PagedCache(
            rows.read_pages(layer, pages, torch.bfloat16).unflatten(0, (-1, rows.page_size)),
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
        assert scores is not None
        # `top_k` takes no lengths, so it is not given the columns that no request reaches.
        scores = scores[:, : max(self.work.row.contexts) // self.work.row.kpool].contiguous()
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

    def _attention_call(self, q: torch.Tensor, batch: sparsemla.Batch) -> partial[Any]:
        return partial(
            sparsemla.attention,
            q,
            batch=batch,
            scale=SOFTMAX_SCALE,
            batch_invariant=self.work.row.batch_invariant,
            backend=self.backend,
        )

    def select(self) -> Step:
        calls = self._select_calls()
        return lambda layer: Output(indices=calls[layer]().indices, physical=self.physical)

    def attention(self) -> Step:
        work, padding = self.work, self.work.row.padding
        offsets = torch.arange(work.tokens.count + padding + 1, dtype=torch.int32, device=work.row.device)
        batch = sparsemla.Batch(
            torch.cat([work.tokens.row_offsets, offsets[work.tokens.count + 1 :]]),
            _padded(work.tokens.cache_lengths, padding, -1),
        )
        attend = self._attention_call(_padded(work.q, padding), batch)
        chosen = work.slots if self.physical else [work.positions] * work.layers
        lengths = _padded((work.positions >= 0).sum(1, dtype=torch.int32), padding)
        keys = [
            sparsemla.Keys(
                replace(cache, page_table=_padded(table, padding)),
                _padded(indices, padding, -1),
                lengths,
                physical=self.physical,
            )
            for cache, table, indices in zip(self.latent, work.latent.tables, chosen, strict=True)
        ]
        return lambda layer: Output(attention=attend(keys[layer])[0])

    def total(self) -> Step:
        calls, attend = self._select_calls(), self._attention_call(self.work.q, _batch(self.work.tokens))

        def step(layer: int) -> Output:
            indices, lengths, _ = calls[layer]()
            keys = sparsemla.Keys(self.latent[layer], indices, lengths, physical=self.physical)
            return Output(indices=indices, physical=self.physical, attention=attend(keys)[0])

        return step


def scores(work: Layer) -> torch.Tensor:
    """Those of layer 0, as wide as the page table."""
    found = _LayerSteps(work, Options()).scores()(0).scores
    assert found is not None
    return found


def _part_caches(rows: PagedRows, requests: slice) -> list[sparsemla.PagedCache]:
    """With page tables no wider than these requests need."""
    width = int(rows.used[requests].sum(1).max())
    return [
        sparsemla.PagedCache(rows.cache(layer), rows.format, table[requests, :width])
        for layer, table in enumerate(rows.tables)
    ]


def _part(work: Layer, options: Options, part: range, whole: Output) -> Callable[[int], None]:
    """The calls for some requests of a ragged batch, which write their rows of `whole`."""
    tokens, requests = work.tokens, slice(part.start, part.stop)
    rows = slice(tokens.offsets[part.start], tokens.offsets[part.stop])
    batch = sparsemla.Batch(tokens.row_offsets[part.start : part.stop + 1] - rows.start, tokens.cache_lengths[requests])
    index, latent = _part_caches(work.index, requests), _part_caches(work.latent, requests)
    assert whole.indices is not None
    chosen = whole.indices[rows], torch.empty_like(tokens.visible[rows])
    select = partial(sparsemla.select, work.index_q[rows], work.weights[rows], out=chosen, backend=options.backend)
    attend = partial(sparsemla.attention, work.q[rows], batch=batch, scale=SOFTMAX_SCALE, backend=options.backend)
    lse = torch.empty(work.q[rows].shape[:2], device=work.row.device)

    def run(layer: int) -> None:
        select(index[layer], batch, work.row.k, slots_in=latent[layer] if whole.physical else None)
        if whole.attention is not None:
            attend(sparsemla.Keys(latent[layer], *chosen, physical=whole.physical), out=(whole.attention[rows], lse))

    return run


def _ragged(work: Layer, options: Options, stage: str) -> Step:
    row, count = work.row, work.tokens.count
    whole = Output(indices=work.tokens.visible.new_empty(count, row.k), physical=options.slots)
    if stage == "total":
        whole.attention = work.q.new_empty(count, row.heads, VALUE_WIDTH)
    parts = [_part(work, options, part, whole) for part in (row.parts() if row.apart else [range(len(row.ragged))])]

    def step(layer: int) -> Output:
        for run in parts:
            run(layer)
        return whole

    return step


def _layer(work: Layer, options: Options) -> list[Contender]:
    if work.row.ragged:
        return [Contender(OURS, stage, partial(_ragged, work, options, stage)) for stage in work.row.stages]
    packed = _LayerSteps(work, options)
    found = [Contender(OURS, stage, getattr(packed, stage)) for stage in work.row.stages]
    if work.row.also_bf16:
        bf16 = partial(_LayerSteps, work, options, bf16=True)  # Made anew, so that its large caches are freed.
        found.append(Contender(OURS_BF16, "attention", lambda: bf16().attention()))
        found.append(Contender(OURS_BF16, "total", lambda: bf16().total()))
    return found


def _window(work: Window, backend: Backend) -> Step:
    window, extra = (
        [
            sparsemla.Keys(cache, slots[part], physical=True)
            for cache, slots in zip(_caches(rows), work.slots, strict=True)
        ]
        for part, rows in enumerate(work.caches)
    )
    call = partial(sparsemla.attention, scale=SOFTMAX_SCALE, sinks=work.sinks, backend=backend)
    return lambda layer: Output(attention=call(work.q, window[layer], extra=extra[layer])[0])


def _mask(work: Dense) -> sparsemla.masks.Mask | None:
    row, masks = work.row, sparsemla.masks
    if row.bias:
        return masks.Causal() & masks.Bias(torch.zeros(work.tokens.count, 1, row.context, device=row.device))
    if row.first:
        return masks.SlidingWindow(row.window) | masks.Padding(torch.full_like(work.tokens.contexts, row.first))
    return masks.SlidingWindow(row.window) if row.window else None


def _dense(work: Dense, backend: Backend) -> Step:
    batch, caches = _batch(work.tokens), _caches(work.latent)
    call = partial(sparsemla.attention, scale=SOFTMAX_SCALE, mask=_mask(work), backend=backend)
    return lambda layer: Output(attention=call(work.q, caches[layer], batch)[0])


def _key_head_caches(work: DenseHeads | SparseHeads) -> list[sparsemla.PagedCache]:
    return [
        sparsemla.PagedCache(keys, "bf16", table, values=values)
        for keys, values, table in zip(work.keys, work.values, work.cache.tables, strict=True)
    ]


def _dense_heads(work: DenseHeads, backend: Backend) -> Step:
    batch, caches = _batch(work.tokens), _key_head_caches(work)
    call = partial(sparsemla.attention, scale=work.scale, batch_invariant=work.row.batch_invariant, backend=backend)
    return lambda layer: Output(attention=call(work.q, caches[layer], batch)[0])


def _sparse_heads(work: SparseHeads, backend: Backend, stage: str) -> Step:
    model, batch, caches = work.row.model, _batch(work.tokens), _key_head_caches(work)
    index = [sparsemla.PagedCache(work.index.data[i], "bf16", table) for i, table in enumerate(work.index.tables)]
    settings: dict[str, Any] = {"relu": False, "groups": model.key_heads, "block": model.block, "last": 1}
    given = work.given_ids
    if model.pooled:
        settings = {"kpool": model.kpool, "always_select_tail": True}
        given = work.given_positions[:, 0]
    select = partial(sparsemla.select, work.index_q, None, batch=batch, k=model.top_k, backend=backend, **settings)
    attend = partial(sparsemla.attention, work.q, batch=batch, scale=work.scale, gate=work.gate, backend=backend)
    given_lengths = (given >= 0).sum(-1, dtype=torch.int32)

    def step(layer: int) -> Output:
        output, chosen = Output(), (given, given_lengths)
        if stage != "attention":
            chosen = select(index[layer])[:2]
            output.indices = chosen[0]
        if stage != "select":
            output.attention = attend(sparsemla.Keys(caches[layer], *chosen, block=model.block))[0]
        return output

    return step


def _selection(work: Selection, backend: Backend) -> Step:
    model, batch, caches = work.row.model, _batch(work.tokens), _caches(work.index)
    call = partial(sparsemla.select, work.index_q, work.weights, batch=batch, k=model.top_k, backend=backend)

    def step(layer: int) -> Output:
        within = (work.blocks[layer], model.candidate_block) if work.row.within else None
        return Output(indices=call(caches[layer % len(caches)], within=within).indices)

    return step


def _append(work: Append, backend: Backend) -> Step:
    row, batch, caches = work.row, _batch(work.tokens), _caches(work.rows)
    settings: dict[str, Any] = {"scale_rule": row.scale_rule, "hadamard": row.hadamard, "backend": backend}
    tail = work.inputs.new_zeros(1, 2, row.kpool, work.rows.layout.width)

    def step(layer: int) -> Output:
        inputs = work.inputs[layer]
        if row.kpool > 1:
            sparsemla.append_pooled(
                caches[layer], inputs[0], inputs[1], work.ape, tail, batch, max_drafts=0, **settings
            )
        else:
            sparsemla.append(caches[layer], inputs[0], batch, **settings)
        return Output(cache=work.rows.data[layer].view(torch.int8))

    return step


def _rotation(work: NormedAppend | IndexQueries | RotaryQueries) -> sparsemla.Rotation:
    return sparsemla.Rotation(
        work.table, work.positions, interleaved=not work.is_index, channels="first" if work.is_index else "last"
    )


def _normed_append(work: NormedAppend, backend: Backend) -> Step:
    if work.is_index:
        norm = sparsemla.Norm("layer", work.gain, work.bias, eps=EPS)
    else:
        norm = sparsemla.Norm("rms", work.gain, eps=EPS, end=VALUE_WIDTH)
    caches = _caches(work.rows)
    call = partial(sparsemla.append, batch=_batch(work.tokens), norm=norm, rotation=_rotation(work), backend=backend)

    def step(layer: int) -> Output:
        call(caches[layer], work.inputs[layer, :, 0])
        return Output(cache=work.rows.data[layer].view(torch.int8))

    return step


def _index_queries(work: IndexQueries, backend: Backend) -> Step:
    call = partial(sparsemla.quantize_index_queries, rotation=_rotation(work), backend=backend)

    def step(layer: int) -> Output:
        codes, scales = call(work.inputs[layer], work.weights[layer])
        return Output(cache=codes.view(torch.int8), scores=scales)

    return step


def _rotary_queries(work: RotaryQueries, backend: Backend) -> Step:
    call = partial(sparsemla.norm_rope, rotation=_rotation(work), backend=backend)
    return lambda layer: Output(attention=call(work.inputs[layer]))


def _copied_entries(work: CopiedEntries, backend: Backend) -> Step:
    caches = _caches(work.rows)

    def step(layer: int) -> Output:
        sparsemla.copy_entries(caches[layer], *work.slots[layer], disjoint=True, backend=backend)
        return Output(cache=work.rows.data[layer, work.first_pages[1]].view(torch.int8))

    return step


def _logits(work: Logits, backend: Backend) -> Step:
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
    if row.mixed:
        kinds = torch.arange(row.rows, device=row.device) % 4
        top_ks = torch.tensor([0, 1, 50, 0], dtype=torch.int32, device=row.device)
        sample = partial(sample, top_k=top_ks[kinds], min_p=0.05 * (kinds == 3))
    return lambda layer: Output(tokens=sample(work.logits[layer], offset=layer)[0])


def _requests(work: Requests, backend: Backend) -> Step:
    row = work.row
    options: dict[str, Any] = {"top_k": row.top_k, "top_p": row.top_p, "temperature": row.temperature}
    options |= {"seed": work.seeds, "backend": backend}
    if row.options:
        options |= {name: getattr(work, name) for name in ("bias_tokens", "bias_values", "history", "allowed")}
        options |= PENALTIES | {"prompt_lengths": torch.full_like(work.history[:, 0], PROMPT), "logprobs": LOGPROBS}

    def sample(layer: int) -> Output:
        tokens, _, *logprobs = sparsemla.sample(work.logits[layer], offset=layer, **options)
        return Output(tokens=tokens, scores=logprobs[0].top_values if logprobs else None)

    def verify(layer: int) -> Output:
        verified = sparsemla.verify(work.logits[layer], work.drafts[layer], work.row_offsets, offset=layer, **options)
        return Output(tokens=verified.tokens[:: 1 + row.drafts])

    return verify if row.drafts else sample


def contenders(work: Workload, options: Options) -> list[Contender]:
    if isinstance(work, Layer):
        return _layer(work, options)
    if isinstance(work, SparseHeads):
        return [
            Contender(OURS, stage, partial(_sparse_heads, work, options.backend, stage)) for stage in work.row.stages
        ]
    if isinstance(work, Selection):
        return [Contender(OURS, "select", partial(_selection, work, options.backend))]
    steps: dict[type, Any] = {
        Window: _window, Dense: _dense, Logits: _logits, Requests: _requests, Append: _append,
        NormedAppend: _normed_append, IndexQueries: _index_queries, RotaryQueries: _rotary_queries,
        CopiedEntries: _copied_entries, DenseHeads: _dense_heads,
    }  # fmt: skip
    return [Contender(OURS, "total", partial(steps[type(work)], work, options.backend))]
