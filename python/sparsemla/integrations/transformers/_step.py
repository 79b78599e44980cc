"""One forward pass's tokens, as packed rows. Padding is dropped, so it takes no arithmetic and no place in a cache."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sparsemla import Batch

# Absorbed queries and their results take 272 KiB a token with 128 heads, so long prompts go in pieces.
CHUNK_ROWS = 2048


@dataclass(frozen=True)
class Step:
    """What all layers share in one forward pass.

    Attributes:
        mask: bool `[requests, cached + new]`, false at padding.
        new: The number of new columns.
        cache_format: As given to `enable`.
        places: `[rows]`, where each row is in the flattened `[requests, new]`. None without padding.
        batch: All rows.
        chunks: The same, in pieces of at most `CHUNK_ROWS`.
    """

    mask: Tensor
    new: int
    cache_format: str
    places: Tensor | None
    batch: Batch
    chunks: list[tuple[slice, Batch]]

    @classmethod
    def from_mask(cls, mask: Tensor, new: int, cache_format: str, *, has_padding: bool) -> Step:
        cached_mask, new_mask = mask.tensor_split([mask.shape[1] - new], dim=1)
        places = new_mask.flatten().nonzero()[:, 0] if has_padding else None
        rows = new_mask.numel() if places is None else len(places)
        ends = new_mask.sum(1).cumsum(0, dtype=torch.int32)
        batch = Batch(torch.nn.functional.pad(ends, (1, 0)), cached_mask.sum(1, dtype=torch.int32))
        pieces = [slice(start, min(start + CHUNK_ROWS, rows)) for start in range(0, rows, CHUNK_ROWS)]
        chunks = [(piece, _part_of(batch, piece) if len(pieces) > 1 else batch) for piece in pieces]
        return cls(mask, new, cache_format, places, batch, chunks)

    def on(self, device: torch.device) -> Step:
        """Return the step for a layer on `device`."""
        if device == self.mask.device:
            return self

        def move(batch: Batch) -> Batch:
            return Batch(batch.row_offsets.to(device), batch.cache_lengths.to(device))

        places = None if self.places is None else self.places.to(device)
        chunks = [(rows, move(batch)) for rows, batch in self.chunks]
        return replace(self, mask=self.mask.to(device), places=places, batch=move(self.batch), chunks=chunks)

    def pack(self, padded: Tensor) -> Tensor:
        """Turn `[requests or 1, new, width]` into `[rows, width]`."""
        flat = padded.expand(len(self.mask), -1, -1).flatten(0, 1)
        return flat if self.places is None else flat[self.places]

    def unpack(self, rows: Tensor) -> Tensor:
        """Turn `[rows, width]` into `[requests, new, width]`, with zeros at padding."""
        if self.places is not None:
            rows = rows.new_zeros(len(self.mask) * self.new, rows.shape[1]).index_copy_(0, self.places, rows)
        return rows.unflatten(0, (len(self.mask), self.new))


def join(pieces: list[Tensor]) -> Tensor:
    """Concatenate the results of the chunks."""
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _part_of(batch: Batch, rows: slice) -> Batch:
    """Return the batch of `rows` alone, in which a request's earlier rows count as cached."""
    earlier = batch.row_offsets.clamp(max=rows.start).diff()
    return Batch(batch.row_offsets.clamp(rows.start, rows.stop) - rows.start, batch.cache_lengths + earlier)
