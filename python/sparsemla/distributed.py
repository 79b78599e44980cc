"""Selection and attention across the ranks of a `torch.distributed` group, on PyTorch tensors.

Every rank of `group` (by default, of all) makes the same call with the same queries and batch, and each call is one
collective. The arguments that are not described here are those of `sparsemla.select` and `sparsemla.attention`.
"""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

import sparsemla
from sparsemla import Backend, Batch, Keys, PagedCache, Selection
from sparsemla._frameworks import torch_gradients
from sparsemla.masks import Mask

__all__ = ["attention", "select", "select_by_rows"]

_MESSAGE_ALIGNMENT = 16
# Newer releases of PyTorch have renamed the collective, and warn at the old name.
_all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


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
    return_scores: bool = False,
    group: dist.ProcessGroup | None = None,
    backend: Backend = "auto",
) -> Selection:
    """Select from an index cache that is sharded by page. Every rank gets what one process would have selected.

    `batch` has the whole context's lengths, and this rank's page table has -1 for the pages of the others.
    """
    _check_call("select", q, group)
    if always_select_tail and not (causal and expand):
        raise ValueError("distributed.select: always_select_tail needs causal and expand")
    own = sparsemla.select(
        q, weights, cache, batch, k, kpool=kpool, causal=causal, expand=False, starts=starts, ends=ends,
        mask=mask, return_scores=True, backend=backend,
    )  # fmt: skip
    assert own.scores is not None
    scores, indices = _all_gather(torch.stack([own.scores.view(torch.int32), own.indices]), group).unbind(1)
    merged = sparsemla.merge_top_k(scores.view(torch.float32), indices, k, backend=backend)
    assert merged.scores is not None
    _keep_refusing("select", own.scores, merged.scores)
    if expand and kpool > 1:
        positions = _positions(merged.indices, batch, kpool, always_select_tail, backend)
        merged = Selection(positions, _count_valid(positions), merged.scores)
    return merged if return_scores else merged._replace(scores=None)


def select_by_rows(
    q: Tensor,
    weights: Tensor,
    cache: PagedCache,
    batch: Batch,
    k: int,
    *,
    kpool: int = 1,
    expand: bool = True,
    always_select_tail: bool = False,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
    backend: Backend = "auto",
) -> Selection:
    """Share out the rows of a causal prefill among ranks that each hold the whole index cache. All get all rows."""
    _check_call("select_by_rows", q, group)
    if always_select_tail and not expand:
        raise ValueError("distributed.select_by_rows: always_select_tail needs expand")
    # Checks the whole call on every rank, so that none goes on to wait for one that has raised.
    sparsemla.workspace_size(
        sparsemla.select, q, weights, cache, batch, k, kpool=kpool, expand=False, starts=starts, ends=ends,
        backend=backend,
    )  # fmt: skip

    # Later rows have more candidates, so a rank takes one slice from the front and its mirror from the back.
    rank, slices = dist.get_rank(group), 2 * dist.get_world_size(group)
    size = -(-len(q) // slices)
    own = q.new_empty((2, size, k), dtype=torch.int32)
    for half, number in zip(own, (rank, slices - 1 - rank), strict=True):
        rows = slice(min(number * size, len(q)), min((number + 1) * size, len(q)))
        count = rows.stop - rows.start
        sparsemla.select(
            q[rows], weights[rows], cache, _rows_of(batch, rows), k, kpool=kpool, expand=False,
            starts=None if starts is None else starts[rows], ends=None if ends is None else ends[rows],
            out=(half[:count], own.new_empty(count)), backend=backend,
        )  # fmt: skip
    front, back = _all_gather(own, group).unbind(1)
    indices = torch.cat([front, back.flip(0)]).flatten(0, 1)[: len(q)]
    if expand and kpool > 1:
        indices = _positions(indices, batch, kpool, always_select_tail, backend)
    return Selection(indices, _count_valid(indices))


def attention(
    q: Tensor | tuple[Tensor, Tensor],
    keys: Keys | PagedCache,
    batch: Batch | None = None,
    *,
    scale: float,
    extra: Keys | PagedCache | None = None,
    mask: Mask | None = None,
    sinks: Tensor | None = None,
    scatter_heads: bool = False,
    group: dist.ProcessGroup | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Attend to keys of which each, in `keys` and in `extra`, is held by exactly one rank. Returns `(out, lse)`.

    Args:
        scatter_heads: Give rank `r` only the `r`-th equal share of the heads, which divides the traffic by the number
            of ranks. `q` and `sinks` still hold all heads.
    """
    _check_call("attention", q[0] if isinstance(q, tuple | list) and q else q, group)
    out, lse = sparsemla.attention(q, keys, batch, scale=scale, extra=extra, mask=mask, backend=backend)
    rows, heads, width = out.shape
    shares = dist.get_world_size(group) if scatter_heads else 1
    if heads % shares:
        raise ValueError(f"distributed.attention: q has {heads} heads, which scatter_heads cannot cut into {shares}")
    if sinks is not None and sinks.shape != (heads,):
        raise ValueError(f"distributed.attention: sinks has shape {list(sinks.shape)}, but must be [{heads}]")
    heads //= shares

    # A message is the bytes of a share's out and then of its lse, so that one collective carries both.
    out_end = out.nbytes // shares
    lse_end = out_end + lse.nbytes // shares

    def contents(messages: Tensor) -> tuple[Tensor, Tensor]:
        outs, lses = messages[:, :out_end].view(out.dtype), messages[:, out_end:lse_end].view(lse.dtype)
        return outs.unflatten(1, (rows, heads, width)), lses.unflatten(1, (rows, heads))

    if rows == 0:
        return out[:, :heads], lse[:, :heads]
    sent = out.new_empty((shares, lse_end + -lse_end % _MESSAGE_ALIGNMENT), dtype=torch.uint8)
    for place, result in zip(contents(sent), (out, lse), strict=True):
        place.copy_(result.detach().unflatten(1, (shares, heads)).transpose(0, 1))
    if scatter_heads:
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        sinks = None if sinks is None else sinks.chunk(shares)[dist.get_rank(group)]
    else:
        received = _all_gather(sent[0], group)
    merged_out, merged_lse = sparsemla.merge_attention(*contents(received), sinks=sinks, backend=backend)
    _keep_refusing("attention", out, merged_out, merged_lse)
    return merged_out, merged_lse


def _keep_refusing(call: str, own: Tensor, *merged: Tensor) -> None:
    """A message has no autograd history, so backward would end at it without an error."""
    if own.requires_grad:
        for result in merged:
            torch_gradients.link(result, f"distributed.{call}", [own])


def _check_call(call: str, q: object, group: dist.ProcessGroup | None) -> None:
    if not isinstance(q, Tensor):
        raise TypeError(f"distributed.{call}: q is of type {type(q).__name__}, but must be a PyTorch tensor")
    if dist.get_rank(group) < 0:
        raise ValueError(f"distributed.{call}: this process is no member of group")


def _all_gather(own: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    gathered = own.new_empty((dist.get_world_size(group), *own.shape))
    if own.numel():
        _all_gather_single(gathered.view(-1), own.view(-1), group=group)
    return gathered


def _rows_of(batch: Batch, rows: slice) -> Batch:
    """The batch in which a range of rows, numbered from 0, keeps its positions."""
    offsets, lengths = batch.row_offsets.long(), batch.cache_lengths.long()
    totals = lengths if batch.lengths_include_new else lengths + offsets.diff()
    later_rows = (offsets[1:] - rows.stop).clamp(min=0)
    return Batch(
        offsets.clamp(rows.start, rows.stop) - rows.start,
        torch.where(lengths < 0, -1, totals - later_rows),
        lengths_include_new=True,
    )


def _positions(pools: Tensor, batch: Batch, kpool: int, always_select_tail: bool, backend: Backend) -> Tensor:
    return sparsemla.expand_pools(
        pools, batch, kpool, always_select_tail=always_select_tail, packed=True, backend=backend
    )


def _count_valid(indices: Tensor) -> Tensor:
    return (indices >= 0).sum(dim=1, dtype=torch.int32)
