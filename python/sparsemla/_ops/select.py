"""The indexer, which chooses the keys that attention reads."""

from typing import Any

from sparsemla._frameworks.dispatch import operations
from sparsemla._ops._results import expanded_columns, extent, selection
from sparsemla._registry import Results, operation
from sparsemla._types import Backend, Batch, IndexQueries, PagedCache, Selection, Tensor
from sparsemla.masks import Mask


def _results(
    q: Tensor, k: int, kpool: int, expand: bool, always_select_tail: bool, return_scores: bool, **_: Any
) -> Results:
    columns = expanded_columns(k, kpool, always_select_tail) if expand else k
    return selection(extent(q, 0), columns, k)[: 3 if return_scores else 2]


@operation(results=_results)
def select(
    q: IndexQueries,
    weights: Tensor,
    cache: PagedCache,
    batch: Batch,
    k: int,
    *,
    kpool: int = 1,
    causal: bool = True,
    expand: bool = True,
    always_select_tail: bool = False,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    mask: Mask | None = None,
    slots_in: PagedCache | None = None,
    return_scores: bool = False,
    out: tuple[Tensor, ...] | None = None,
    backend: Backend = "auto",
    workspace: Tensor | None = None,
) -> Selection:
    """Choose each row's `k` best entries by `index_scores`, exactly, without keeping the score matrix.

    A row gets `min(k, candidates)` results: a score of NaN or -inf ranks last.
    The arguments not listed here are those of `index_scores`.

    Args:
        k: How many to choose. It counts pools where there are pools.
        expand: Turn pools into the positions of their tokens.
        always_select_tail: Add the visible tokens after the last complete pool. Needs `causal` and `expand`.
        slots_in: Give slots of this cache in place of logical indices.
        return_scores: Give the chosen scores too.
        out: `(indices, lengths)`, with `scores` if they are asked for. An earlier `Selection` will do.
    """
    return operations().select(
        q, weights, cache, batch, k, kpool, causal, expand, always_select_tail, starts, ends, mask, slots_in,
        return_scores, out, backend, workspace,
    )  # fmt: skip
