"""Finds the sequences that are packed into the rows of a batch.

Which argument the unchanged model reads depends on its family, its attention implementation and the release. Where
it would ignore the caller's boundaries, and let one sequence attend to another, the call is refused.
"""

from typing import Any

import torch
from torch import Tensor

from sparsemla.integrations.transformers._cache import cache_in
from sparsemla.integrations.transformers._families import Family
from sparsemla.integrations.transformers._release import INDEXERS_READ_OFFSETS

PACKED = "cu_seq_lens_q or position_ids mark packed sequences, which are not supported {}"
WITH_CACHE = "with an attention_mask or a cache: pass neither, and use_cache=False"


def sequence_starts(family: Family, config: Any, kwargs: dict[str, Any], tokens: Tensor) -> Tensor | None:
    """Return bool `[requests, new]`, true at each sequence's first token, or None if each row is one sequence."""
    is_flash = _is_flash(config)
    mask, positions = kwargs.get("attention_mask"), _text_positions(kwargs.get("position_ids"))
    has_offsets = kwargs.get("cu_seq_lens_q") is not None
    # With a mask, a jump in the positions starts no sequence. FlashAttention drops a mask of ones.
    is_masked = mask is not None and not (is_flash and mask.all())
    jumps = None if is_masked else _jumps(positions, tokens)
    if jumps is None and not has_offsets:
        return None

    if family.is_hybrid:
        raise _refusal(f"in {family.name}, whose linear attention runs on from one into the next: pad them instead")
    if family.attention != "latent":
        raise _refusal(f"in {family.name}: pad them instead")
    use_cache = config.use_cache if kwargs.get("use_cache") is None else kwargs["use_cache"]
    if is_masked or use_cache or cache_in(kwargs) is not None:
        raise _refusal(WITH_CACHE)
    starts = _from_offsets(kwargs, tokens) if has_offsets else jumps
    assert starts is not None
    if jumps is not None and not torch.equal(jumps, starts):
        raise ValueError("cu_seq_lens_q and position_ids mark different sequences")

    if family.indexer and INDEXERS_READ_OFFSETS:
        if not has_offsets:
            raise _refusal(f"without cu_seq_lens_q, since {family.name} would take a row for one sequence")
    elif family.name == "hy_v4_vl":
        raise _refusal("in hy_v4_vl before Transformers 5.26")
    elif jumps is None and starts[:, 1:].any():
        raise _refusal("without position_ids that start again with each, since the model may take a row for one")
    elif is_flash and positions is not None and (len(tokens) > 1 or (starts != (positions == positions.min())).any()):
        raise _refusal("by FlashAttention unless they are in one row, and all start at the same position")
    return starts


def packing_conditions(config: Any, kwargs: dict[str, Any], is_full: Tensor) -> dict[str, Tensor]:
    """Return `sequence_starts`' checks of a call with a cache, as conditions on the device."""
    if kwargs.get("cu_seq_lens_q") is not None:
        raise _refusal(WITH_CACHE)
    positions, has_mask = _text_positions(kwargs.get("position_ids")), kwargs.get("attention_mask") is not None
    if positions is None or positions.shape[-1] == 1 or (has_mask and not _is_flash(config)):
        return {}
    return {PACKED.format(WITH_CACHE): (positions.diff() == 1).all().to(is_full.device) | ~is_full}


def _is_flash(config: Any) -> bool:
    return "flash" in (config._attn_implementation or "")


def _text_positions(positions: Tensor | None) -> Tensor | None:
    """Models for images take three coordinates, which jump within a sequence, after an optional plain position."""
    if positions is None or positions.ndim < 3:
        return positions
    return positions[0] if len(positions) == 4 else None


def _jumps(positions: Tensor | None, tokens: Tensor) -> Tensor | None:
    if positions is None or positions.shape[-1] == 1:
        return None
    jumps = positions.diff() != 1
    if not jumps.any():
        return None
    return torch.nn.functional.pad(jumps, (1, 0), value=True).to(tokens.device).expand(tokens.shape[:2])


def _from_offsets(kwargs: dict[str, Any], tokens: Tensor) -> Tensor:
    offsets, (requests, new) = torch.as_tensor(kwargs["cu_seq_lens_q"]).tolist(), tokens.shape[:2]
    if requests != 1:
        raise ValueError(f"cu_seq_lens_q describes a batch of one row, but the input has {requests}")
    if not isinstance(offsets, list) or offsets[:1] != [0] or offsets[-1] != new or offsets != sorted(offsets):
        raise ValueError(f"cu_seq_lens_q must rise from 0 to the number of tokens, {new}, but is {offsets}")
    if kwargs.get("cu_seq_lens_k") is not None and torch.as_tensor(kwargs["cu_seq_lens_k"]).tolist() != offsets:
        raise ValueError("cu_seq_lens_k must equal cu_seq_lens_q")
    starts = torch.zeros(1, new + 1, dtype=torch.bool, device=tokens.device)
    starts[0, offsets] = True
    return starts[:, :new]


def _refusal(reason: str) -> ValueError:
    return ValueError(PACKED.format(reason))
