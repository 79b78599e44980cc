"""Which request each row belongs to, and where in it the row stands."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Token:
    row: int
    request: int
    step: int  # t: its index among the request's new tokens
    new: int  # S
    cached: int  # L
    start: int  # the request's entry of cache_starts

    @property
    def position(self):
        return self.cached + self.step

    @property
    def visible(self):
        return self.position + 1

    @property
    def total(self):
        return self.cached + self.new


@dataclass
class Batch:
    row_offsets: np.ndarray
    cache_lengths: np.ndarray
    lengths_include_new: bool = False
    cache_starts: np.ndarray | None = None

    def tokens(self):
        """Every row that is not padding, in order."""
        for request, length in enumerate(self.cache_lengths.tolist()):
            first, end = self.row_offsets[request : request + 2].tolist()
            new = end - first
            cached = length - new if self.lengths_include_new else length
            start = 0 if self.cache_starts is None else int(self.cache_starts[request])
            for step in range(new):
                token = Token(first + step, request, step, new, cached, start)
                if length >= 0 and token.visible > 0:
                    yield token

    def totals(self):
        """L + S of each request, or 0 where its length marks padding."""
        lengths = self.cache_lengths.astype(np.int64)
        totals = lengths if self.lengths_include_new else lengths + np.diff(self.row_offsets)
        return np.where((lengths >= 0) & (totals < 2**31), totals, 0)

    def tokens_by_row(self):
        return {token.row: token for token in self.tokens()}
