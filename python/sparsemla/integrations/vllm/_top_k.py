"""Top-k for every model of vLLM that uses `SparseIndexerTopk`."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from sparsemla.compat._top_k import top_k_into
from sparsemla.integrations._engines.patching import on_import, wrap
from sparsemla.integrations._engines.routing import accepts


def route() -> None:
    on_import("vllm.model_executor.layers.indexer_topk", _patch)


def _patch(module: ModuleType) -> None:
    wrap(module.SparseIndexerTopk, "forward", _decode_top_k)
    wrap(module.SparseIndexerTopk, "forward_prefill", _prefill_top_k)


def _decode_top_k(
    original: Callable[..., None],
    self: Any,
    logits: Tensor,
    seq_lens: Tensor,
    next_n: int,
    topk_indices: Tensor,
    topk_tokens: int,
    max_seq_len: int,
) -> None:
    if accepts("vllm", "top_k", logits.device):
        ends = self._row_ends(seq_lens, next_n, len(logits))
        top_k_into(topk_indices[: len(logits), :topk_tokens], logits, None, ends)
    else:
        original(self, logits, seq_lens, next_n, topk_indices, topk_tokens, max_seq_len)


def _prefill_top_k(
    original: Callable[..., None],
    self: Any,
    logits: Tensor,
    row_starts: Tensor | None,
    row_ends: Tensor,
    topk_indices: Tensor,
    topk_tokens: int,
) -> None:
    if accepts("vllm", "top_k", logits.device):
        top_k_into(topk_indices[: len(logits), :topk_tokens], logits, row_starts, row_ends)
    else:
        original(self, logits, row_starts, row_ends, topk_indices, topk_tokens)
