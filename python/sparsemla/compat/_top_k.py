"""The top-k that the engines count on, in which every column of a row's window is a candidate."""

from math import inf
from typing import Literal

import torch
from torch import Tensor

from sparsemla import top_k


def top_k_into(
    indices: Tensor,
    scores: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    order: Literal["value", "index"] = "index",
) -> Tensor:
    """Write each row's best columns, counted from its start, and then -1. Returns their scores.

    A row gets as many results as `indices` or its window is wide: NaN and -inf rank last, lowest column first.
    """
    k, columns = indices.shape[1], scores.shape[1]
    values = scores.new_empty(indices.shape)
    top_k(scores, k, starts=starts, ends=ends, order=order, out=(values, indices))

    # `sparsemla.top_k` skips NaN and -inf. A row that is n short has n or more in its window's first k columns.
    places = torch.arange(min(k, columns), dtype=torch.int32, device=scores.device)
    head, lengths = scores[:, :k], ends
    if starts is not None:
        assert ends is not None
        starts = starts.clamp(min=0)
        indices.sub_(starts[:, None])
        head = scores.gather(1, (starts[:, None].long() + places).clamp_(max=columns - 1))
        lengths = ends.clamp(max=columns) - starts
    # This order puts them at the end of the row's results, which are the places left empty.
    _, spares = top_k(torch.where(head > -inf, k, places), k, ends=lengths)
    torch.where(indices < 0, spares, indices, out=indices)
    return values
