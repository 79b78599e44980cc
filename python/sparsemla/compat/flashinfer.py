"""The top-k and the top-k-top-p sampling of FlashInfer 0.6."""

import sys
from enum import IntEnum
from math import inf

import torch
from torch import Tensor

import sparsemla
from sparsemla.compat._arguments import check_shape

__all__ = ["TopKTieBreak", "sampling", "top_k", "top_k_top_p_sampling_from_logits", "top_k_top_p_sampling_from_probs"]

sampling = sys.modules[__name__]  # FlashInfer's samplers are also called as `flashinfer.sampling.name`.

_RULES = {"top_k_first": "top_p_first", "joint": "joint"}


class TopKTieBreak(IntEnum):
    """Which of equal values `top_k` keeps: any (here the lowest columns), the lowest columns or the highest."""

    NONE = 0
    SMALL = 1
    LARGE = 2


def top_k(
    input: Tensor,
    k: int,
    sorted: bool = False,
    deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE,
    dsa_graph_safe: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the `k` largest values of each row of `[rows, columns]`, and their int64 columns.

    Unlike `sparsemla.top_k` it always gives `k` distinct columns, so -inf can be chosen. NaN counts as -inf.
    Every call is deterministic and can be captured in a graph, whatever the flags say.
    """
    check_shape("top_k", "input", input, "rows", "columns")
    rows, columns = input.shape
    if not 0 <= k <= columns:
        raise ValueError(f"top_k: k is {k}, but must be from 0 to the {columns} columns of input")
    if tie_break not in tuple(TopKTieBreak):
        raise ValueError(f"top_k: tie_break is {tie_break!r}, but must be 0, 1 or 2")
    if tie_break == TopKTieBreak.LARGE:
        values, indices = top_k(input.flip(1), k, sorted)
        return values, columns - 1 - indices

    values, indices = input.new_empty((rows, k)), input.new_empty((rows, k), dtype=torch.int64)
    sparsemla.top_k(input, k, order="value" if sorted else "index", out=(values, indices))
    # A row that is n short has at least n unchosen entries in its first k columns, and they are the smallest there.
    head = input[:, :k].nan_to_num(nan=-inf, posinf=0, neginf=-inf)
    _, spares = sparsemla.top_k(head, k, largest=False)
    return values, torch.where(indices < 0, spares.flip(1), indices)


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
) -> Tensor:
    """Draw an int32 token from each row of `[rows, vocabulary]`.

    Args:
        top_k: A number, or one for each row of `logits`. So is `top_p`.
        indices: The row of `logits` that each draw uses. The tokens then have its length and type.
        filter_apply_order: Whether `top_p` is a share of what `top_k` left ("top_k_first"), or of all ("joint").
        generator: Supplies the randomness unless both `seed` and `offset` are given.
        check_nan: Wait for the device, and raise `ValueError` on NaN. Otherwise NaN is never drawn.
        seed: A number, or a tensor whose first entry is read. So is `offset`.
    """
    call = "top_k_top_p_sampling_from_logits"
    _check_rows(call, "logits", logits, check_nan)
    return _draw(call, logits, top_k, top_p, indices, filter_apply_order, generator, seed, offset)[0]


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
) -> Tensor | tuple[Tensor, Tensor]:
    """`top_k_top_p_sampling_from_logits` for probabilities. `return_valid` adds which rows had a positive one."""
    call = "top_k_top_p_sampling_from_probs"
    _check_rows(call, "probs", probs, check_nan)
    tokens, valid = _draw(call, probs.float().log(), top_k, top_p, indices, filter_apply_order, generator, seed, offset)
    return (tokens, valid) if return_valid else tokens


def _check_rows(call: str, name: str, rows: Tensor, check_nan: bool) -> None:
    check_shape(call, name, rows, "rows", "vocabulary")
    if check_nan and rows.isnan().any():
        raise ValueError(f"{call}: {name} contains NaN")


def _draw(
    call: str,
    logits: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None,
    order: str,
    generator: torch.Generator | None,
    seed: Tensor | int | None,
    offset: Tensor | int | None,
) -> tuple[Tensor, Tensor]:
    if order not in _RULES:
        raise ValueError(f'{call}: filter_apply_order is {order!r}, but must be "top_k_first" or "joint"')
    if indices is not None:
        check_shape(call, "indices", indices, "draws")
        logits = logits.index_select(0, indices)
        top_k = top_k.index_select(0, indices) if isinstance(top_k, Tensor) else top_k
        top_p = top_p.index_select(0, indices) if isinstance(top_p, Tensor) else top_p
    if seed is None or offset is None:
        seed, offset = _seed_from(generator, logits.device), 0
    tokens, valid = sparsemla.sample(
        logits, top_k=top_k, top_p=top_p, rule=_RULES[order], seed=_first(seed), offset=_first(offset)
    )
    return (tokens if indices is None else tokens.to(indices.dtype)), valid


def _seed_from(generator: torch.Generator | None, device: torch.device) -> Tensor:
    seed = torch.empty((), dtype=torch.int64, device=device if generator is None else generator.device)
    return seed.random_(generator=generator).to(device)


def _first(words: Tensor | int) -> Tensor | int:
    """One seed for all rows, under which they draw independently."""
    return words.flatten()[0] if isinstance(words, Tensor) else words
