"""vLLM's chain of kernels for seeded requests, in the order of its `Sampler` and its `RejectionSampler`.

Its counts of each request's tokens are made beforehand, and its parameters are already in the order of the rows.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..workloads.base import Output
from ..workloads.requests import BIASES, LOGPROBS, PENALTIES, PROMPT, Requests, packed_bits
from .base import Step

_GRAMMAR_BLOCK = 8192


def _load(name: str) -> Any:
    return importlib.import_module(f"vllm.v1.worker.gpu.{name}")


def _filled(count: int, value: float, device: torch.device) -> Tensor:
    return torch.full((count,), value, dtype=torch.int32 if isinstance(value, int) else torch.float32, device=device)


class _Batch:
    def __init__(self, work: Requests) -> None:
        row, device = work.row, work.seeds.device
        self.for_requests = partial(_filled, row.requests, device=device)
        self.slots = torch.arange(row.requests, dtype=torch.int32, device=device)
        self.row_slots = self.slots.repeat_interleave(1 + row.drafts)
        self.depths = torch.arange(1 + row.drafts, dtype=torch.int32, device=device).repeat(row.requests)
        self.positions = self.depths.long()
        self.temperature = self.for_requests(row.temperature)
        self._top_k, self._top_p = (_filled(len(self.row_slots), value, device) for value in (row.top_k, row.top_p))
        self._scale = _load("sample.gumbel").apply_temperature
        cut = importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler").apply_top_k_top_p
        is_told = "has_topp_only_rows" in inspect.signature(cut).parameters
        self._cut: Callable[..., Tensor] = partial(cut, has_topp_only_rows=False) if is_told else cut

    def filtered(self, logits: Tensor) -> Tensor:
        self._scale(logits, self.row_slots, self.temperature)
        return self._cut(logits, self._top_k, self._top_p)


def _adjuster(work: Requests, batch: _Batch) -> Callable[[Tensor], None]:
    """Applies the grammar, the bias and the penalties in place."""
    grammar = _load("structured_outputs")._apply_grammar_bitmask_kernel
    bias, penalise = _load("sample.logit_bias").apply_logit_bias, _load("sample.penalties").apply_penalties
    vocabulary, none = work.row.vocabulary, batch.for_requests(0)
    grid = work.row.requests, -(-vocabulary // _GRAMMAR_BLOCK)
    masks = batch.slots, work.row_offsets, work.allowed, work.allowed.stride(0)
    biases = batch.for_requests(BIASES), work.bias_tokens, work.bias_values
    penalties = [batch.for_requests(value) for value in PENALTIES.values()]
    counts = packed_bits(work.counts(slice(PROMPT)) > 0), work.counts(slice(PROMPT, None)).int()

    def adjust(logits: Tensor) -> None:
        grammar[grid](logits, logits.stride(0), *masks, vocabulary, MASK_STRIDE=1)
        bias(logits, batch.slots, batch.positions, none, none[:, None], *biases, none, none, none, none[:, None])
        penalise(logits, batch.slots, none, batch.depths, *penalties, *counts)

    return adjust


def sample(work: Requests) -> Step:
    batch = _Batch(work)
    adjust = _adjuster(work, batch)
    draw = partial(_load("sample.gumbel").gumbel_sample, apply_temperature=False, is_drafting=False)
    describe = _load("sample.logprob").compute_topk_scores

    def step(layer: int) -> Output:
        logits = work.logits[layer].to(torch.float32, copy=True)
        adjust(logits)
        tokens = draw(batch.filtered(logits), batch.slots, batch.temperature, work.seeds, batch.positions)
        return Output(tokens=tokens, scores=describe(work.logits[layer], LOGPROBS, tokens).logprobs[:, 1:])

    return step


def verify(work: Requests) -> Step:
    batch, reject = _Batch(work), _load("spec_decode.rejection_sampler_utils").rejection_sample
    layout = work.row_offsets, batch.positions, batch.slots, batch.row_slots, batch.depths
    parameters = batch.temperature, work.seeds, work.row.drafts

    def step(layer: int) -> Output:
        logits = batch.filtered(work.logits[layer].to(torch.float32, copy=True))
        tokens, _ = reject(logits, None, work.drafts[layer], *layout, *parameters, skip_masked_vocab_blocks=True)
        return Output(tokens=tokens[:, 0])

    return step
