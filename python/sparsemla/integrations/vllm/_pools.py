"""The selection of vLLM's GLM-5.3-Flash, whose index cache holds pools of tokens. vLLM still writes that cache."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from sparsemla import select
from sparsemla.integrations._engines.patching import on_import, wrap
from sparsemla.integrations._engines.routing import accepts, device_obstacle
from sparsemla.integrations._engines.tensors import IndexRows
from sparsemla.integrations.vllm._rows import decode_rows, prefill_rows

MODULE = "vllm.models.glm5next.nvidia.sparse_indexer"
# As a step's longest request, this makes vLLM's indexer return once it has written the caches.
_WRITE_ONLY = 0


class Call(NamedTuple):
    """What matters here of a call of `sparse_attn_indexer_kpool`."""

    layer_name: str
    data: Tensor
    q: Tensor
    weights: Tensor
    tokens: int
    buffer: Tensor
    kpool: int
    positions: Tensor
    obstacle: str | None

    @classmethod
    def of(cls, args: tuple[Any, ...]) -> "Call":
        _, layer_name, data, q, _, _, weights, _, _, tokens, _, _, _, buffer, _, is_fp4, *rest = args
        _, _, kpool, positions, _, _, _, _, dcp_world_size, _, _ = rest
        obstacle = None
        if dcp_world_size > 1:
            obstacle = "context parallelism"
        elif is_fp4:
            obstacle = "index keys that are not FP8"
        elif kpool == 1 or positions is None:
            obstacle = "an indexer of pools without their size or positions"
        return cls(layer_name, data, q, weights, tokens, buffer, kpool, positions, obstacle)

    def chunks(self, metadata: Any) -> Iterator[tuple[slice, IndexRows]]:
        # Where a step's prompts are so short that every token is chosen, vLLM writes their positions itself.
        if metadata.prefill is not None and not 0 <= metadata.prefill.max_prefill_seq_len <= self.tokens:
            yield from prefill_rows(self.q, self.weights, self.data, metadata, has_pools=True)


def route(with_top_k: bool) -> None:
    on_import(MODULE, partial(_patch, with_top_k))


def keep_indices_in_buffer() -> None:
    """vLLM's specialised decode hands the chosen pools straight to its own attention, and leaves the buffer stale."""

    def defers(original: Callable[..., bool], self: Any, *args: Any) -> bool:
        return device_obstacle(self.pool_buffer.device) is not None and original(self, *args)

    on_import(
        "vllm.models.glm5next.nvidia.specialized_decode.kpool", lambda module: wrap(module.KpoolStage, "defers", defers)
    )


def select_step(call: Call, metadata: Any, expand: Callable[..., Tensor]) -> None:
    """`expand` is vLLM's kernel that turns pools into tokens, given each row's position."""
    k, kpool = call.tokens // call.kpool, call.kpool
    if count := metadata.num_decode_tokens:
        q, weights, cache, batch, *_ = decode_rows(call.q, call.weights, call.data, metadata)
        out = call.buffer[:count, : k * kpool + kpool - 1], call.buffer.new_empty(count)
        select(q, weights, cache, batch, k, kpool=kpool, always_select_tail=True, out=out)
    own_rows = None if metadata.prefill is None else metadata.prefill.shardq_gather_indices
    for span, rows in call.chunks(metadata):
        pools = call.buffer.new_empty((span.stop - span.start, k))
        rows.select_into(pools)
        positions = call.positions[span if own_rows is None else own_rows[span]]
        expand(pools, positions, kpool, seq_offset=1, out=call.buffer[span])


def _patch(with_top_k: bool, module: ModuleType) -> None:
    work = "scores and top_k as one call" if with_top_k else "scores"

    # The original is a break in piecewise CUDA graphs, as it reads each step's metadata on the host.
    @module.eager_break_during_capture
    def sparse_attn_indexer_kpool(original: Callable[..., Tensor], *args: Any) -> Tensor:
        call, layers = Call.of(args), module.get_forward_context().attn_metadata
        obstacle = call.obstacle if with_top_k else "pools, whose scores are routed only together with top_k"
        if not isinstance(layers, dict) or not accepts("vllm", work, call.q.device, obstacle):
            return original(*args)

        metadata = layers[call.layer_name]
        no_chunks = metadata.prefill and replace(metadata.prefill, chunks=[], shardq_gather_indices=None)
        layers[call.layer_name] = replace(metadata, max_seq_len=_WRITE_ONLY, prefill=no_chunks)
        try:
            original(*args)  # It also fills the buffer with -1.
        finally:
            layers[call.layer_name] = metadata
        select_step(call, metadata, module.kpool_ops.expand_pools_and_append_tail)
        return call.buffer

    wrap(module, "sparse_attn_indexer_kpool", sparse_attn_indexer_kpool)
    wrap(module, "_fill_short_decode_causal_indices", _fill_short_decode)


def _fill_short_decode(
    original: Callable[..., bool], buffer: Tensor, positions: Tensor, rows: int, max_seq_len: int, tokens: int
) -> bool:
    return max_seq_len == _WRITE_ONLY or original(buffer, positions, rows, max_seq_len, tokens)
