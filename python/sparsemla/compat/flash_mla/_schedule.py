"""FlashMLA's split-KV schedules. Every call here divides its own work, so one schedule serves any shapes."""

from dataclasses import dataclass

import torch
from torch import Tensor

_INTS_PER_PARTITION = 8


@dataclass
class FlashMLASchedMeta:
    """Carries a schedule that the caller has made, if any."""

    have_initialized: bool = False
    config: object = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """Return the `tile_scheduler_metadata` and `num_splits` of `flash_mla_with_kvcache`, whatever is passed."""
    return FlashMLASchedMeta(), None


def get_mla_decoding_metadata(
    seqlens_k: Tensor,
    num_q_tokens_per_head_k: int,
    h_k: int,
    h_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
    use_legacy: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return them as int32 tensors, which engines copy: a schedule without partitions, and `requests + 1` zeros."""
    schedule = seqlens_k.new_zeros((0, _INTS_PER_PARTITION), dtype=torch.int32)
    return schedule, schedule.new_zeros(len(seqlens_k) + 1)


def get_mla_metadata_dense_fp8(
    cache_seqlens: Tensor, num_q_tokens_per_head_k: int, num_heads_k: int
) -> tuple[Tensor, Tensor]:
    """vLLM's name for `get_mla_decoding_metadata`."""
    return get_mla_decoding_metadata(cache_seqlens, num_q_tokens_per_head_k, num_heads_k)


def has_one_partition(metadata: FlashMLASchedMeta | Tensor) -> bool:
    """Such a schedule splits no request, and is how vLLM asks dense decode for batch invariance."""
    schedule = metadata.tile_scheduler_metadata if isinstance(metadata, FlashMLASchedMeta) else metadata
    return isinstance(schedule, Tensor) and len(schedule) == 1
