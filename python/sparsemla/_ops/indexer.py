"""The indexer, which chooses the keys that attention reads."""

from sparsemla._frameworks.dispatch import operations
from sparsemla._types import Batch, PagedCache, Selection, Tensor
from sparsemla.masks import Mask


def quantize_index_queries(
    q: Tensor,
    weights: Tensor,
    *,
    scale_rule: str = "pow2",
    hadamard: bool = False,
    out: tuple[Tensor, Tensor] | None = None,
    backend: str = "auto",
    workspace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `q` (`[T, heads, width]`) as e4m3, and `weights` (`[T, heads]`) times each head's scale as float32.

    `scale_rule` and `hadamard` are as for `append`, and `hadamard` must match whatever wrote the cache.
    """
    return operations().quantize_index_queries(q, weights, scale_rule, hadamard, out, backend, workspace)


def index_scores(
    q: Tensor,
    weights: Tensor,
    cache: PagedCache,
    batch: Batch,
    *,
    kpool: int = 1,
    causal: bool = True,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    mask: Mask | None = None,
    out: Tensor | None = None,
    backend: str = "auto",
    workspace: Tensor | None = None,
) -> Tensor:
    """Return float32 `[T, capacity]`: `sum over h of weights[t, h] * max(0, q[t, h] . key[j])`, or -inf.

    `capacity` is the page table's width times the page size, and -inf marks what is no candidate.

    Args:
        q: e4m3 `[T, heads, width]`, from `quantize_index_queries`.
        weights: float32 `[T, heads]`, likewise.
        cache: An "index_fp8" cache with a page table.
        kpool: The tokens that one entry of the cache stands for.
        causal: Whether a row's candidates end at its own position, or at its request's last.
        starts: `[T]`, each row's first candidate.
        ends: `[T]`, where each row's candidates end.
        mask: A `Tree`, which leaves a draft the cached entries, its ancestors and itself. Not with pools.
    """
    return operations().index_scores(
        q, weights, cache, batch, kpool, causal, starts, ends, mask, out, backend, workspace
    )


def select(
    q: Tensor,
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
    backend: str = "auto",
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


def expand_pools(
    pool_ids: Tensor,
    batch: Batch,
    kpool: int,
    *,
    always_select_tail: bool = False,
    packed: bool = False,
    out: Tensor | None = None,
    backend: str = "auto",
    workspace: Tensor | None = None,
) -> Tensor:
    """Turn `[T, n]` pool ids into the int32 `[T, n * kpool]` positions of their tokens. A negative id gives -1.

    Args:
        always_select_tail: Add `kpool - 1` columns for the visible tokens after the last complete pool.
        packed: Move the valid entries of each row to its front.
    """
    return operations().expand_pools(pool_ids, batch, kpool, always_select_tail, packed, out, backend, workspace)


def merge_top_k(
    scores: Tensor,
    indices: Tensor,
    k: int,
    *,
    out: tuple[Tensor, ...] | None = None,
    backend: str = "auto",
    workspace: Tensor | None = None,
) -> Selection:
    """Combine selections over disjoint sets of keys into what `select(expand=False)` gives over all of them.

    `scores` and `indices` are `[parts, T, n]`. The indices are global, and -1 is ignored.
    """
    return operations().merge_top_k(scores, indices, k, out, backend, workspace)
