"""Reads the metadata of vLLM's MiniMax-M3, which has the same form for the indexer and for attention."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from sparsemla import Batch
from sparsemla.integrations.vllm._rows import uniform_offsets

# vLLM's kernels have this many tokens in a block, whatever the model's configuration says.
BLOCK = 128


def parts_of(metadata: Any) -> Iterator[tuple[slice, Batch, Tensor]]:
    """The decode rows and the prefill rows, each with their batch and page table."""
    first_prefill = metadata.num_decode_tokens
    if (decode := metadata.decode) is not None:
        offsets = decode.query_start_loc
        if offsets is None:
            offsets = uniform_offsets(len(decode.seq_lens), decode.decode_query_len, decode.seq_lens.device)
        yield slice(0, first_prefill), Batch(offsets, decode.seq_lens, lengths_include_new=True), decode.block_table
    if (prefill := metadata.prefill) is not None:
        batch = Batch(prefill.cu_seqlens_q, prefill.seq_lens, lengths_include_new=True)
        page_table = prefill.block_table[:, : -(-prefill.max_seq_len // BLOCK)]
        yield slice(first_prefill, metadata.num_actual_tokens), batch, page_table
