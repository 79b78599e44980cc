"""What each operation computes, in NumPy and float64. Shares no code with the library.

Names and signatures mirror `sparsemla`, less the arguments that cannot change a result.
"""

from . import masks
from .attention import Keys, attention, merge_attention, seen_slots
from .batch import Batch
from .caches import PagedCache, append, copy_entries, gather
from .indexer import index_scores, merge_top_k, quantize_index_queries, select
from .norm_rope import Norm, Rotation, norm_rope
from .numbers import BF16, E4M3
from .pools import append_pooled, expand_pools
from .sampling import acceptable_tokens, sample, token_probabilities, verify
from .topk import top_k

__all__ = [
    "BF16",
    "E4M3",
    "Batch",
    "Keys",
    "Norm",
    "PagedCache",
    "Rotation",
    "acceptable_tokens",
    "append",
    "append_pooled",
    "attention",
    "copy_entries",
    "expand_pools",
    "gather",
    "index_scores",
    "masks",
    "merge_attention",
    "merge_top_k",
    "norm_rope",
    "quantize_index_queries",
    "sample",
    "seen_slots",
    "select",
    "token_probabilities",
    "top_k",
    "verify",
]
