"""FlashInfer's calls that return whole rows, in plain PyTorch. A filter keeps all tokens that tie at its cut."""

from math import inf

import torch
from torch import Tensor

from sparsemla.compat._arguments import check_shape, refuse

# Probabilities are added as multiples of 1 / this, because a GPU's running sums of floats are not deterministic.
_FIXED_POINT_ONE = 2.0**50


def softmax(
    logits: Tensor,
    temperature: Tensor | float | None = None,
    enable_pdl: bool | None = None,
    *,
    batch_invariant: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return the float32 softmax of `logits / temperature`. `enable_pdl` is a hint that changes no result."""
    reason = "FlashInfer's batch-invariant softmax is not provided"
    refuse("softmax", reason, batch_invariant=batch_invariant, out_dtype=out_dtype, out=out)
    check_shape("softmax", "logits", logits, "rows", "vocabulary")
    if temperature is not None:
        divisor = _column("softmax", "temperature", temperature, logits, torch.float32)
        logits = logits / torch.where(divisor == 0, inf, divisor)  # In FlashInfer, 0 makes a row uniform.
    return logits.softmax(1, dtype=torch.float32)


def top_k_mask_logits(logits: Tensor, top_k: Tensor | int) -> Tensor:
    """Return `logits` with -inf outside each row's `top_k` largest."""
    return logits.masked_fill(logits < _kth_largest("top_k_mask_logits", "logits", logits, top_k), -inf)


def top_k_renorm_probs(probs: Tensor, top_k: Tensor | int, is_deterministic: bool = False) -> Tensor:
    """Keep each row's `top_k` largest probabilities, and make them add up to 1."""
    return _renormalised(probs, _kth_largest("top_k_renorm_probs", "probs", probs, top_k)).to(probs.dtype)


def top_p_renorm_probs(probs: Tensor, top_p: Tensor | float, is_deterministic: bool = False) -> Tensor:
    """Keep each row's largest probabilities until they add up to `top_p`, and make them add up to 1, in float32."""
    call = "top_p_renorm_probs"
    ranked = _ranked(call, "probs", probs)
    target = _column(call, "top_p", top_p, probs, torch.float64)
    sums = (ranked.float() * _FIXED_POINT_ONE).long().cumsum(1)
    is_short = (sums < (target * _FIXED_POINT_ONE).long()) | (target >= 1)
    return _renormalised(probs, ranked.gather(1, is_short[:, :-1].sum(1, keepdim=True)))


def _kth_largest(call: str, name: str, rows: Tensor, top_k: Tensor | int) -> Tensor:
    ranked = _ranked(call, name, rows)
    k, vocabulary = _column(call, "top_k", top_k, rows, torch.int64), rows.shape[1]
    return ranked.gather(1, torch.where(k > 0, k.clamp(max=vocabulary), vocabulary) - 1)


def _ranked(call: str, name: str, rows: Tensor) -> Tensor:
    check_shape(call, name, rows, "rows", "vocabulary")
    return rows.sort(dim=1, descending=True).values


def _column(call: str, name: str, value: Tensor | float, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """A parameter as `[rows, 1]`."""
    if not isinstance(value, Tensor):
        return rows.new_full((len(rows), 1), value, dtype=dtype)
    check_shape(call, name, value, len(rows))
    return value.to(dtype)[:, None]


def _renormalised(probs: Tensor, smallest_kept: Tensor) -> Tensor:
    kept = probs.float().masked_fill(probs < smallest_kept, 0)
    return kept.div_(kept.sum(1, keepdim=True))
