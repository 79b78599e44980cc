"""FlashInfer's top-k and samplers for logits, and its sparse decode."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial

import torch

from ..rows import LayerRow
from ..workloads.base import SOFTMAX_SCALE, VALUE_WIDTH, Output
from ..workloads.layer import Layer
from ..workloads.logits import Logits
from .base import Step

_MOST_DECODE_ROWS = 64


def decodes(row: LayerRow) -> bool:
    """Its kernel is built for one number of heads, one k and one format."""
    fits = (row.heads, row.k, row.format) == (8, 2048, "deepseek_v32")
    return fits and not row.prefill and len(row.contexts) * row.tokens <= _MOST_DECODE_ROWS


def sparse_decode(work: Layer) -> Step:
    mla, tokens = importlib.import_module("flashinfer.mla"), work.tokens
    size = mla.get_sparse_mla_sm90_workspace_size_bytes(tokens.requests, work.row.tokens)
    q, slots = tokens.by_request(work.q), [tokens.by_request(chosen) for chosen in work.slots]
    call = partial(
        mla.sparse_mla_decode_sm90,
        seq_lens=tokens.contexts.clamp(max=work.row.k),
        workspace_buffer=q.new_empty(size, dtype=torch.uint8),
        sm_scale=SOFTMAX_SCALE,
        out=q.new_empty(*q.shape[:-1], VALUE_WIDTH),
        backend="specialized",  # "auto" may fall back to plain PyTorch.
    )
    return lambda layer: Output(attention=call(q, work.latent.cache(layer)[:, :, 0], slots[layer]).flatten(0, 1))


def _logits(work: Logits, *, deterministic: bool) -> Step:
    flashinfer, row = importlib.import_module("flashinfer"), work.row
    sampling = flashinfer.sampling
    draw = {"top_p": row.top_p, "deterministic": deterministic, "seed": 0}

    def step(layer: int) -> Output:
        x = work.logits[layer]
        if row.top_p is None:
            return Output(indices=flashinfer.top_k(x, row.top_k, deterministic=deterministic)[1])
        if row.top_k:
            tokens = sampling.top_k_top_p_sampling_from_logits(x, row.top_k, offset=layer, **draw)
        else:
            probabilities = sampling.softmax(x, row.temperature)
            tokens = sampling.top_p_sampling_from_probs(probabilities, offset=layer, **draw)
        return Output(tokens=tokens)

    return step


def _unsorted_sample(work: Logits) -> Step:
    """FlashInfer's own top-k-then-top-p sorts the k candidates, which its draw does not need."""
    flashinfer, row = importlib.import_module("flashinfer"), work.row
    draw = partial(flashinfer.sampling.top_p_sampling_from_probs, top_p=row.top_p, deterministic=False, seed=0)

    def step(layer: int) -> Output:
        values, columns = flashinfer.top_k(work.logits[layer], row.top_k)
        return Output(tokens=columns.gather(1, draw(values.softmax(-1), offset=layer)[:, None]))

    return step


def _fused_sample(work: Logits) -> Step:
    """One kernel for top-k, top-p and the draw. It takes probabilities, so its softmax counts too."""
    flashinfer, row = importlib.import_module("flashinfer"), work.row
    draw = partial(flashinfer.cake_top_k_top_p_sampling_from_probs, top_k=row.top_k, top_p=row.top_p, philox_seed=0)
    softmax = partial(flashinfer.sampling.softmax, temperature=row.temperature)
    return lambda layer: Output(tokens=draw(softmax(work.logits[layer]), philox_offset=layer))


def logits_variants(work: Logits) -> dict[str, Callable[[], Step]]:
    variants: dict[str, Callable[[], Step]] = {
        "deterministic": partial(_logits, work, deterministic=True),
        "not deterministic": partial(_logits, work, deterministic=False),
    }
    if work.row.top_k and work.row.top_p:
        variants["unsorted"] = partial(_unsorted_sample, work)
        variants["cake"] = partial(_fused_sample, work)
    return variants
