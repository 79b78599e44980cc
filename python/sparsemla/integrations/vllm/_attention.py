"""Sparse attention for vLLM's Hopper back ends: one call for a step's rows, on logical indices."""

from typing import Any

from torch import Tensor

from sparsemla import Batch, Format, Keys, PagedCache, attention, masks
from sparsemla.integrations._engines.tensors import (
    Query,
    batch_of_rows,
    first_part,
    once_a_step,
    rows_of,
    without_empty_rope,
)

_NO_MASK = masks.Full()  # The indices are causal already.


def attend(
    q: Query,
    data: Tensor,
    cache_format: Format,
    indices: Tensor,
    counts: Tensor | None,
    metadata: Any,
    scale: float,
    batch_invariant: bool,
) -> Tensor:
    """Attend for the first rows that `metadata` describes.

    `indices` is the buffer that the indexer wrote. Without its `counts`, a short request's -1 entries cost time.
    """
    requests, rows = metadata.num_reqs, slice(metadata.topk_start, metadata.topk_start + first_part(q).shape[0])
    # Under tensor parallelism a rank may attend for only its share of a long prefill's tokens.
    if metadata.req_id_per_token.shape[0] < metadata.num_actual_tokens:
        batch = _batch_of_share(metadata, data)
    else:
        offsets, lengths = rows_of(metadata.query_start_loc, 0, requests + 1), rows_of(metadata.seq_lens, 0, requests)
        batch = Batch(offsets, lengths, lengths_include_new=True)
    cache = PagedCache(data, cache_format, rows_of(metadata.block_table, 0, requests))
    keys = Keys(cache, indices[rows], None if counts is None else counts[rows])
    return attention(without_empty_rope(q), keys, batch, scale=scale, mask=_NO_MASK, batch_invariant=batch_invariant)[0]


@once_a_step
def _batch_of_share(metadata: Any, data: Tensor) -> Batch:
    return batch_of_rows(metadata.req_id_per_token, metadata.seq_lens[: metadata.num_reqs])
