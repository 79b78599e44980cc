"""Refuses the padding and positions with which a sparse model's unchanged code computes something else."""

from typing import Any

import torch
from torch import Tensor

from sparsemla.integrations.transformers._families import Family
from sparsemla.integrations.transformers._release import INDEXERS_DROP_PADDING
from sparsemla.integrations.transformers._step import Step


def check_padding(family: Family, config: Any, step: Step, kwargs: dict[str, Any]) -> None:
    mask = step.mask
    # Linear attention ignores the mask of a single new column, so what attention makes of that padding matters.
    is_padded_step = step.tokens.shape[1] == 1 and len(step.tokens) < len(mask)
    if INDEXERS_DROP_PADDING:
        if family.name == "minimax_m3_vl" and config.index_local_blocks > 1 and _has_gap(mask):
            raise ValueError(
                "with index_local_blocks above 1, sparsemla takes no padding between tokens, which could fill a "
                "local block: pad the attention_mask on the left or the right"
            )
    elif family.indexer == "pooled" and kwargs.get("attention_mask") is not None:
        if is_padded_step or (config.index_kpool > 1 and _has_gap(mask)):
            raise ValueError(_pooled_padding(family))
    elif family.name == "qwen4_exp":
        if is_padded_step:
            raise ValueError(
                _outdated(family, "attends from padding that is a call's only column", "pass it with other columns")
            )
    elif family.attention != "latent":
        _check_columns(family, step, kwargs.get("position_ids"))


def padding_conditions(family: Family, config: Any, mask: Tensor, new_mask: Tensor) -> dict[str, Tensor]:
    """Return `check_padding`'s checks of a model with latent attention, as conditions on the device."""
    if INDEXERS_DROP_PADDING or family.indexer != "pooled":
        return {}
    is_fine = new_mask.all() | (new_mask.shape[1] > 1)
    return {_pooled_padding(family): is_fine & ~_has_gap(mask) if config.index_kpool > 1 else is_fine}


def _check_columns(family: Family, step: Step, positions: Tensor | None) -> None:
    """Older releases cut pools and blocks by column, and then decide by `position_ids` which of them are visible."""
    mask = step.mask
    if (mask[:, 1:] & ~mask[:, :-1]).any():
        raise ValueError(
            _outdated(family, "selects among padding that comes before a token", "pass rows of equal length")
        )
    if positions is not None:
        columns = torch.arange(step.cached_columns, mask.shape[1], device=mask.device)
        if ((positions.to(mask.device) != columns) & mask[:, step.cached_columns :]).any():
            raise ValueError(
                _outdated(family, "masks keys by position_ids", "pass positions that count each row's tokens from 0")
            )


def _has_gap(mask: Tensor) -> Tensor:
    return (mask[:, 1:] & ~mask[:, :-1] & (mask.cumsum(1)[:, 1:] > 1)).any()


def _pooled_padding(family: Family) -> str:
    cause = "pools padding that lies between tokens or is a call's only column"
    return _outdated(family, cause, "pad the attention_mask on the left")


def _outdated(family: Family, cause: str, remedy: str) -> str:
    return (
        f"before Transformers 5.26, {family.name} {cause}, which sparsemla does not: {remedy}, or upgrade Transformers"
    )
