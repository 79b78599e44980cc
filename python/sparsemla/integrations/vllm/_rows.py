"""Reads the metadata of vLLM's indexer, for scoring the paged cache, which vLLM would gather for a prefill."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemla import Batch, PagedCache
from sparsemla.integrations._engines.tensors import IndexRows, once_a_step, rows_of

_OFFSETS = "sparsemla_offsets"


class _Chunk(NamedTuple):
    start: int
    stop: int
    batch: Batch
    page_table: Tensor
    ends: Tensor


def uniform_offsets(requests: int, length: int, device: torch.device) -> Tensor:
    """Of requests with `length` rows each. The layers of a forward pass share them, so a CUDA graph makes them once."""
    from vllm.forward_context import get_forward_context

    known: dict[Any, Tensor] = get_forward_context().additional_kwargs.setdefault(_OFFSETS, {})
    key = requests, length, device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if key not in known:
        known[key] = torch.arange(0, (requests + 1) * length, length, dtype=torch.int32, device=device)
    return known[key]


def decode_rows(q: Tensor, weights: Tensor, data: Tensor, metadata: Any) -> IndexRows:
    # Not the padded or flattened rows of `metadata.decode`: the drafts of a request share one pass over its keys.
    requests, count = metadata.num_decodes, metadata.num_decode_tokens
    batch = Batch(metadata.decode.query_start_loc, rows_of(metadata.seq_lens, 0, requests), lengths_include_new=True)
    cache = PagedCache(data, "index_fp8", rows_of(metadata.block_table, 0, requests))
    return IndexRows(rows_of(q, 0, count), rows_of(weights, 0, count), cache, batch)


def prefill_rows(
    q: Tensor, weights: Tensor, data: Tensor, metadata: Any, *, has_pools: bool = False
) -> Iterator[tuple[slice, IndexRows]]:
    """Each chunk's place in the buffer of indices, and its rows."""
    if metadata.prefill is None:
        return
    own_rows = metadata.prefill.shardq_gather_indices
    if own_rows is not None and len(own_rows) != len(q):
        q, weights = q[own_rows], weights[own_rows]
    for start, stop, batch, page_table, ends in (_pool_chunks if has_pools else _token_chunks)(metadata.prefill, data):
        cache = PagedCache(data, "index_fp8", page_table)
        yield slice(start, stop), IndexRows(rows_of(q, start, stop), rows_of(weights, start, stop), cache, batch, ends)


def _chunks(prefill: Any, data: Tensor, *, has_pools: bool) -> list[_Chunk]:
    chunks = []
    for chunk in prefill.chunks:
        if chunk.token_start == chunk.token_end:
            continue
        # A row's start among the chunk's concatenated keys tells its request.
        offsets = torch.searchsorted(chunk.cu_seqlen_ks, chunk.cu_seq_lens, out_int32=True)
        # A request may have more rows than pools, and rows beyond an inclusive length would be padding.
        batch = Batch(offsets, chunk.cu_seq_lens.diff(), lengths_include_new=not has_pools)
        page_table = chunk.block_table[:, : -(-chunk.max_seqlen_k // data.shape[1])]
        ends = chunk.cu_seqlen_ke - chunk.cu_seqlen_ks
        chunks.append(_Chunk(chunk.token_start, chunk.token_end, batch, page_table, ends))
    return chunks


_token_chunks = once_a_step(partial(_chunks, has_pools=False))
_pool_chunks = once_a_step(partial(_chunks, has_pools=True))
