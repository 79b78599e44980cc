"""Masks, element by element.

`bias(token, keys)` gives what a mask adds to the token's logits for the logical indices `keys`,
as [heads or 1, len(keys)]. A hidden key gets -inf.
"""

from dataclasses import dataclass

import numpy as np


class Mask:
    def bias(self, token, keys):
        trees = self.trees()
        if not trees:
            return self.added(token, keys, token.start + token.position, token.start + keys)
        positions = trees[0].positions(token)
        steps = keys - token.cached
        k = np.where((steps >= 0) & (steps < token.new), positions[np.clip(steps, 0, token.new - 1)], keys)
        return self.added(token, keys, token.start + positions[token.step], token.start + k)

    def added(self, token, keys, q, k):
        """`q` and `k` are the positions of the token and of the keys."""
        return np.where(self.visible(token, q, k), 0.0, -np.inf)[None]

    def trees(self):
        return []

    def __and__(self, other):
        return Both(self, other)

    def __or__(self, other):
        return Either(self, other)


@dataclass
class Full(Mask):
    def visible(self, token, q, k):
        return np.ones(len(k), bool)


@dataclass
class Causal(Mask):
    def visible(self, token, q, k):
        return k <= q


@dataclass
class SlidingWindow(Mask):
    w: int
    causal: bool = True

    def visible(self, token, q, k):
        return (q - k < self.w) & ((k <= q) | (not self.causal))


@dataclass
class Chunked(Mask):
    w: int

    def visible(self, token, q, k):
        return q // self.w == k // self.w


@dataclass
class Padding(Mask):
    lengths: np.ndarray

    def visible(self, token, q, k):
        return k < self.lengths[token.request]


@dataclass
class Tree(Mask):
    parents: np.ndarray

    def trees(self):
        return [self]

    def parent(self, token, step):
        """Another new token of `token`'s request, or None. A padding row is no parent."""
        parent = int(self.parents[token.row - token.step + step])
        return parent if max(0, -token.cached) <= parent < step else None

    def positions(self, token):
        positions = []
        for step in range(token.new):
            parent = self.parent(token, step)
            positions.append(max(token.cached, 0) if parent is None else positions[parent] + 1)
        return np.int64(positions)

    def added(self, token, keys, q, k):
        lineage = [token.step]
        while (parent := self.parent(token, lineage[-1])) is not None:
            lineage.append(parent)
        steps = keys - token.cached
        return np.where((steps < 0) | np.isin(steps, lineage), 0.0, -np.inf)[None]


def _look_up(table, columns, outside):
    inside = (columns >= 0) & (columns < table.shape[-1])
    result = np.full((len(table), len(columns)), outside)
    result[:, inside] = table[:, columns[inside]]
    return result


@dataclass
class Bias(Mask):
    t: np.ndarray

    def added(self, token, keys, q, k):
        return _look_up(self.t[token.row], keys, outside=-np.inf)


@dataclass
class RelativeBias(Mask):
    t: np.ndarray

    def added(self, token, keys, q, k):
        return _look_up(self.t[token.row], q - k, outside=0.0)


@dataclass
class Pair(Mask):
    a: Mask
    b: Mask

    def trees(self):
        return self.a.trees() + self.b.trees()


class Both(Pair):
    def added(self, *place):
        return self.a.added(*place) + self.b.added(*place)


class Either(Pair):
    def added(self, *place):
        return np.maximum(self.a.added(*place), self.b.added(*place))
