"""A Triton kernel that only reads memory, in pieces of 16 bytes."""

import triton
import triton.language as tl
from torch import Tensor

_PIECES_PER_BLOCK = 1024


@triton.jit(do_not_specialize=["count"])
def _read(
    words: tl.tensor,
    starts: tl.tensor,
    sink: tl.tensor,
    count: tl.tensor,
    row_pieces: tl.constexpr,
    block: tl.constexpr,
) -> None:
    piece = tl.program_id(0) * block + tl.arange(0, block)
    live = piece < count
    if row_pieces > 0:
        piece = tl.load(starts + piece // row_pieces, mask=live, other=0) + piece % row_pieces
    addresses = words + piece.to(tl.int64)[:, None] * 4 + tl.arange(0, 4)[None, :]
    total = tl.sum(tl.load(addresses, mask=live[:, None], other=0))
    # A store that almost never happens keeps the loads alive.
    tl.store(sink, total, mask=total == 0x5EED5EED)


def read_pieces(words: Tensor, starts: Tensor | None, pieces: int, sink: Tensor) -> None:
    """Reads `pieces` pieces from each of `starts`, or else from the start of `words`."""
    count = pieces if starts is None else pieces * len(starts)
    grid = (triton.cdiv(count, _PIECES_PER_BLOCK),)
    row_pieces = 0 if starts is None else pieces
    _read[grid](words, starts, sink, count, row_pieces, _PIECES_PER_BLOCK, num_warps=8)
