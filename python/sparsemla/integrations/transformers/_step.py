"""One forward pass's tokens, as packed rows. Padding takes no place in a cache."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from sparsemla import Batch

PAGE_SIZE = 64
# Absorbed queries and their results take 272 KiB a token with 128 heads, so long prompts go in pieces.
CHUNK_ROWS = 2048


@dataclass(frozen=True)
class Rows:
    """Some of a call's `[requests, new]` positions.

    Attributes:
        shape: `(requests, new)`.
        places: `[rows]`, where each row is in the flattened `[requests, new]`. None for all of them, in order.
        batch: Each request's rows, after its cached tokens. With fixed shapes, the other positions are padding rows.
    """

    shape: tuple[int, int]
    places: Tensor | None
    batch: Batch

    @classmethod
    def where(cls, chosen: Tensor, cache_lengths: Tensor, *, is_all: bool) -> Rows:
        ends = chosen.sum(1).cumsum(0, dtype=torch.int32)
        batch = Batch(torch.nn.functional.pad(ends, (1, 0)), cache_lengths)
        return cls((len(chosen), chosen.shape[1]), None if is_all else chosen.flatten().nonzero()[:, 0], batch)

    @classmethod
    def fixed(cls, chosen: Tensor, cache_lengths: Tensor) -> Rows:
        """Like `where`, but with a row for every position, so that no shape depends on a value."""
        shape = len(chosen), chosen.shape[1]
        if shape[1] == 1:
            offsets = torch.arange(shape[0] + 1, dtype=torch.int32, device=chosen.device)
            return cls(shape, None, Batch(offsets, torch.where(chosen[:, 0], cache_lengths, -1)))
        chosen_first = (~chosen).flatten().int().argsort(stable=True)
        return cls(shape, chosen_first, cls.where(chosen, cache_lengths, is_all=True).batch)

    def __len__(self) -> int:
        return self.shape[0] * self.shape[1] if self.places is None else len(self.places)

    def pack(self, padded: Tensor) -> Tensor:
        """Turn `[requests or 1, new, ...]` into `[rows, ...]`."""
        flat = padded.detach().expand(*self.shape, *padded.shape[2:]).flatten(0, 1)
        return flat if self.places is None else flat[self.places]

    def unpack(self, rows: Tensor) -> Tensor:
        """Turn `[rows, width]` into `[requests, new, width]`, with zeros at the other positions."""
        if self.places is not None:
            rows = rows.new_zeros(self.shape[0] * self.shape[1], rows.shape[1]).index_copy_(0, self.places, rows)
        return rows.unflatten(0, self.shape)


@dataclass(frozen=True)
class Chunk:
    """At most `CHUNK_ROWS` queries.

    Attributes:
        rows: Their range among the step's queries.
        batch: These rows alone.
        requests: `[rows]`, each row's request.
        visible: int32 `[rows]`, how many tokens each sees. None if no row is padding, so that its position tells.
    """

    rows: slice
    batch: Batch
    requests: Tensor
    visible: Tensor | None


@dataclass(frozen=True)
class Step:
    """What all layers share in one forward pass.

    Attributes:
        mask: bool `[requests, cached + new]`, false at padding. With fixed shapes it has all of the cache's columns.
        cache_format: As given to `enable`.
        tokens: The rows that are stored, which are all but padding.
        queries: The rows that attend. In some models, padding does so to the tokens before it.
        chunks: The queries, in pieces.
        packed_pages: If rows hold packed sequences, the page table of those. Each is then a request of the batches.
        is_fixed: Whether its shapes follow from those of the call alone, so that attention can be compiled.
    """

    mask: Tensor
    cache_format: str
    tokens: Rows
    queries: Rows
    chunks: list[Chunk]
    packed_pages: Tensor | None = None
    is_fixed: bool = False

    @classmethod
    def from_mask(cls, mask: Tensor, new: int, cache_format: str, *, has_padding: bool, padding_attends: bool) -> Step:
        cached_mask, new_mask = mask.tensor_split([mask.shape[1] - new], dim=1)
        cache_lengths = cached_mask.sum(1, dtype=torch.int32)
        tokens = queries = Rows.where(new_mask, cache_lengths, is_all=not has_padding)
        visible = None
        if has_padding and padding_attends:
            counts = cache_lengths[:, None] + new_mask.cumsum(1, dtype=torch.int32)
            with_padding = Rows.where(counts > 0, cache_lengths, is_all=False)
            if len(with_padding) > len(tokens):
                queries, visible = with_padding, with_padding.pack(counts)
        return cls(mask, cache_format, tokens, queries, _chunks(queries, visible))

    @classmethod
    def fixed(cls, mask: Tensor, new_mask: Tensor, cache_format: str, *, padding_attends: bool) -> Step:
        """Like `from_mask`, without waiting for the device. `mask` is false after its new columns, `new_mask`."""
        cache_lengths = mask.sum(1, dtype=torch.int32) - new_mask.sum(1, dtype=torch.int32)
        tokens = queries = Rows.fixed(new_mask, cache_lengths)
        visible = None
        if padding_attends:
            counts = cache_lengths[:, None] + new_mask.cumsum(1, dtype=torch.int32)
            queries = Rows.fixed(counts > 0, cache_lengths)
            visible = queries.pack(counts)
        return cls(mask, cache_format, tokens, queries, _chunks(queries, visible), is_fixed=True)

    @classmethod
    def from_starts(cls, starts: Tensor, cache_format: str) -> Step:
        """Describe packed sequences, without a cache or padding. `starts` is true at the first token of each."""
        offsets = torch.nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel()).int()
        rows = Rows((len(starts), starts.shape[1]), None, Batch(offsets, torch.zeros_like(offsets[1:])))
        return cls(torch.ones_like(starts), cache_format, rows, rows, _chunks(rows, None), _pages_of(offsets.diff()))

    def by_column(self) -> Step:
        """Return the step in which padding keeps its place: it counts as a token, and attends."""
        lengths = torch.full_like(self.tokens.batch.cache_lengths, self.cached_columns)
        rows = Rows.where(torch.ones_like(self.mask[:, self.cached_columns :]), lengths, is_all=True)
        return Step(self.mask, self.cache_format, rows, rows, _chunks(rows, None))

    @property
    def cached_columns(self) -> int:
        return self.mask.shape[1] - self.tokens.shape[1]

    def token_counts(self) -> Tensor:
        """Return int32 `[requests, new]`: a request's tokens up to and including each new column."""
        new_mask = self.mask[:, self.cached_columns :]
        return self.tokens.batch.cache_lengths[:, None] + new_mask.cumsum(1, dtype=torch.int32)

    def on(self, device: torch.device) -> Step:
        """Return the step for a layer on `device`."""
        return self if device == self.mask.device else _moved(self, device)


def join(pieces: list[Tensor]) -> Tensor:
    """Concatenate the results of the chunks."""
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _pages_of(lengths: Tensor) -> Tensor:
    """Give each sequence the pages that it fills, so that short ones beside a long one take little memory."""
    counts = (lengths[:, None] + PAGE_SIZE - 1) // PAGE_SIZE
    columns = torch.arange(int(counts.max()), device=lengths.device)
    return torch.where(columns < counts, counts.cumsum(0) - counts + columns, -1).int()


def _chunks(queries: Rows, visible: Tensor | None) -> list[Chunk]:
    requests = queries.pack(torch.arange(queries.shape[0], device=queries.batch.row_offsets.device)[:, None])
    # Compiled code then depends on the number of chunks, and not on that of the rows.
    total = requests.shape[0]
    count = (total + CHUNK_ROWS - 1) // CHUNK_ROWS
    pieces = [slice(n * CHUNK_ROWS, total if n == count - 1 else (n + 1) * CHUNK_ROWS) for n in range(count)]
    chunks = []
    for rows in pieces:
        batch = _part_of(queries.batch, rows) if len(pieces) > 1 else queries.batch
        chunks.append(Chunk(rows, batch, requests[rows], None if visible is None else visible[rows]))
    return chunks


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    if isinstance(value, Step | Rows | Chunk | Batch):
        return replace(value, **{field.name: _moved(getattr(value, field.name), device) for field in fields(value)})
    return value.to(device) if isinstance(value, Tensor) else value


def _part_of(batch: Batch, rows: slice) -> Batch:
    """Return the batch of `rows` alone, in which a request's earlier rows count as cached."""
    earlier = batch.row_offsets.clamp(max=rows.start).diff()
    return Batch(batch.row_offsets.clamp(rows.start, rows.stop) - rows.start, batch.cache_lengths + earlier)
