"""The selection of pools for vLLM's Qwen3.8 and Qwen4. vLLM still makes the queries and writes the pools."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from sparsemla import Batch
from sparsemla.integrations._engines import shadow
from sparsemla.integrations._engines.key_heads import index_cache, index_obstacle
from sparsemla.integrations._engines.patching import on_import, wrap
from sparsemla.integrations._engines.routing import accepts
from sparsemla.integrations._engines.tensors import IndexRows
from sparsemla.integrations.vllm._rows import uniform_offsets
from sparsemla.integrations.vllm._shadow import compare_selections


def route() -> None:
    on_import("vllm.models.qwen4_exp.nvidia.ops.qsa_indexer", _patch)


def _decode_rows(
    q: Tensor, data: Tensor, page_table: Tensor, visible: Tensor, _tokens: int, _kpool: int, length: int, out: Tensor,
    *_: Any,
) -> tuple[IndexRows, Tensor]:  # fmt: skip
    # The batch counts pools, and leaves out the new rows: a request may have more of those than pools.
    counts = visible if length == 1 else visible.view(-1, length).amax(1)
    batch = Batch(uniform_offsets(len(page_table), length, q.device), counts)
    return IndexRows(q, None, index_cache(data, page_table), batch, visible), out


def _prefill_rows(
    q: Tensor, data: Tensor, page_table: Tensor, offsets: Tensor, visible: Tensor, _tokens: int, kpool: int,
    _max_rows: int, out: Tensor, max_length: int, *_: Any,
) -> tuple[IndexRows, Tensor]:  # fmt: skip
    offsets = offsets - offsets[:1]
    batch = Batch(offsets, visible.index_select(0, (offsets[1:] - 1).clamp_(0, len(q) - 1)))
    cache = index_cache(data, page_table[:, : max_length // (kpool * data.shape[1]) + 1])
    return IndexRows(q, None, cache, batch, visible), out


def _select(
    rows_of: Callable[..., tuple[IndexRows, Tensor]], original: Callable[..., None], q: Tensor, data: Tensor, *rest: Any
) -> None:
    if not accepts("vllm", "Qwen4's selection", q.device, index_obstacle(q, data)):
        return original(q, data, *rest)
    rows, out = rows_of(q, data, *rest)
    rows.select_into(out)
    if findings := shadow.findings_for(q):
        compare_selections(findings, partial(original, q, data, *rest), out, [(slice(None), rows)])
    return None


def _patch(module: ModuleType) -> None:
    wrap(module, "qsa_select_paged_decode", partial(_select, _decode_rows))
    wrap(module, "qsa_select_paged_prefill", partial(_select, _prefill_rows))
