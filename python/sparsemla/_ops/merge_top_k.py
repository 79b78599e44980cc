"""Combining selections."""

from typing import Any

from sparsemla._frameworks.dispatch import operations
from sparsemla._ops._results import extent, selection
from sparsemla._registry import Results, operation
from sparsemla._types import Backend, Selection, Tensor


def _results(scores: Tensor, k: int, **_: Any) -> Results:
    return selection((extent(scores, 1),), k, k)


@operation(results=_results)
def merge_top_k(
    scores: Tensor,
    indices: Tensor,
    k: int,
    *,
    out: tuple[Tensor, ...] | None = None,
    backend: Backend = "auto",
    workspace: Tensor | None = None,
) -> Selection:
    """Combine selections over disjoint sets of keys into what `select(expand=False)` gives over all of them.

    `scores` and `indices` are `[parts, T, n]`. The indices are global, and -1 is ignored.
    """
    return operations().merge_top_k(scores, indices, k, out, backend, workspace)
