"""FlashInfer's samplers. Each draws an int32 token from every row of `[rows, vocabulary]`, deterministically.

A filter is a number or has an entry for each row, and keeps all tokens that tie at its cut. The other arguments are:

    indices: The row that each draw uses. The tokens then have its length and type.
    generator: Supplies the randomness unless both `seed` and `offset` are given.
    check_nan: Wait for the device, and raise `ValueError` on NaN. Otherwise NaN is never drawn.
    seed, offset: A number, or a tensor with one entry or with one for each draw.
    return_valid: Also return which rows had a token to draw.

The keyword-only arguments belong to FlashInfer's batch-invariant samplers, and are refused.
"""

from dataclasses import replace

import torch
from torch import Tensor

from sparsemla.compat.flashinfer._draw import Draw, Tokens
from sparsemla.compat.flashinfer._renorm import softmax, top_k_mask_logits, top_k_renorm_probs, top_p_renorm_probs

__all__ = [
    "min_p_sampling_from_probs",
    "sampling_from_logits",
    "sampling_from_probs",
    "softmax",
    "top_k_mask_logits",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]

# FlashInfer applies `top_k_max` only within these sizes.
_LARGEST_TOP_K_MAX = 256
_SMALLEST_BOUNDED_VOCABULARY = 65536


def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    *,
    batch_invariant: bool = False,
    temperature: Tensor | float | None = None,
    return_logprob: bool = False,
    out: Tensor | None = None,
    logprob_out: Tensor | None = None,
) -> Tokens:
    """Draw from all tokens."""
    return Draw("sampling_from_logits", indices, generator, check_nan, seed, offset).from_logits(
        logits, batch_invariant=batch_invariant, temperature=temperature, return_logprob=return_logprob, out=out,
        logprob_out=logprob_out,
    )  # fmt: skip


def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tokens:
    """Draw from all tokens."""
    draw = Draw("sampling_from_probs", indices, generator, check_nan, seed, offset, return_valid)
    return draw.from_probs(probs, batch_invariant=batch_invariant, out=out)


def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tokens:
    """Draw from the `top_k` most probable tokens."""
    draw = Draw("top_k_sampling_from_probs", indices, generator, check_nan, seed, offset, return_valid, top_k=top_k)
    return draw.from_probs(probs, batch_invariant=batch_invariant, out=out)


def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tokens:
    """Draw from the most probable tokens, until their probabilities add up to `top_p`."""
    draw = Draw("top_p_sampling_from_probs", indices, generator, check_nan, seed, offset, return_valid, top_p=top_p)
    return draw.from_probs(probs, batch_invariant=batch_invariant, out=out)


def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: Tensor | float,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tokens:
    """Draw from the tokens that have at least `min_p` times the largest probability."""
    draw = Draw("min_p_sampling_from_probs", indices, generator, check_nan, seed, offset, return_valid, min_p=min_p)
    return draw.from_probs(probs, batch_invariant=batch_invariant, out=out)


def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
    temperature: Tensor | float | None = None,
    return_logprob: bool = False,
    return_kept_logprob: bool = False,
    out: Tensor | None = None,
    logprob_out: Tensor | None = None,
    kept_logprob_out: Tensor | None = None,
) -> Tokens:
    """Draw from the tokens that pass both filters.

    Args:
        filter_apply_order: Whether `top_p` is a share of what `top_k` left ("top_k_first"), or of all ("joint").
        top_k_max: The caller's bound on a `top_k` tensor. Rows above it are cut to it where FlashInfer does so.
    """
    draw = Draw("top_k_top_p_sampling_from_logits", indices, generator, check_nan, seed, offset, top_p=top_p)
    return _with_top_k(draw, logits, top_k, top_k_max, filter_apply_order).from_logits(
        logits, batch_invariant=batch_invariant, temperature=temperature, return_logprob=return_logprob,
        return_kept_logprob=return_kept_logprob, out=out, logprob_out=logprob_out, kept_logprob_out=kept_logprob_out,
    )  # fmt: skip


def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    return_valid: bool = False,
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tokens:
    """`top_k_top_p_sampling_from_logits` for probabilities."""
    draw = Draw(
        "top_k_top_p_sampling_from_probs", indices, generator, check_nan, seed, offset, return_valid, top_p=top_p
    )
    draw = _with_top_k(draw, probs, top_k, top_k_max, filter_apply_order)
    return draw.from_probs(probs, batch_invariant=batch_invariant, out=out)


def _with_top_k(draw: Draw, rows: Tensor, top_k: Tensor | int, bound: int | None, order: str) -> Draw:
    if order not in ("top_k_first", "joint"):
        raise ValueError(f'{draw.call}: filter_apply_order is {order!r}, but must be "top_k_first" or "joint"')
    if (
        order == "top_k_first"
        and isinstance(top_k, Tensor)
        and bound is not None
        and 0 < bound <= _LARGEST_TOP_K_MAX
        and rows.shape[-1] >= _SMALLEST_BOUNDED_VOCABULARY
    ):
        top_k = torch.where(top_k > 0, top_k.clamp(max=bound), bound)
    return replace(draw, top_k=top_k, is_joint=order == "joint")
