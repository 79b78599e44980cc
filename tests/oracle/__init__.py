"""What each operation computes, in NumPy and float64. Shares no code with the library.

Names and signatures mirror `sparsemla`, less the arguments that cannot change a result.
"""

from . import masks
from .attention import Keys, attention, merge_attention, seen_slots
from .batch import Batch
from .caches import PagedCache, append, gather
from .indexer import index_scores, merge_top_k, quantize_index_queries, select
from .numbers import BF16, E4M3
from .pools import append_pooled, expand_pools
from .sampling import acceptable_tokens, sample, token_probabilities
from .topk import top_k

__all__ = [
    "BF16",
    "E4M3",
    "Batch",
    "Keys",
    "PagedCache",
    "acceptable_tokens",
    "append",
    "append_pooled",
    "attention",
    "expand_pools",
    "gather",
    "index_scores",
    "masks",
    "merge_attention",
    "merge_top_k",
    "quantize_index_queries",
    "sample",
    "seen_slots",
    "select",
    "token_probabilities",
    "top_k",
]
