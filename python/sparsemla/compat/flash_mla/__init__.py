"""The decode and sparse prefill calls of FlashMLA, as vLLM 0.36 and SGLang 1.0 make them."""

from sparsemla.compat.flash_mla._schedule import (
    FlashMLASchedMeta,
    get_mla_decoding_metadata,
    get_mla_metadata,
    get_mla_metadata_dense_fp8,
)
from sparsemla.compat.flash_mla.flash_mla_interface import (
    flash_mla_sparse_fwd,
    flash_mla_sparse_fwd_small_heads,
    flash_mla_with_kvcache,
    flash_mla_with_kvcache_fp8,
)

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_sparse_fwd_small_heads",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
]
