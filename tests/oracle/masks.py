"""Masks, element by element.

`bias(token, keys)` gives what a mask adds to the token's logits for the logical indices `keys`,
as [heads or 1, len(keys)]. A hidden key gets -inf.
"""

from dataclasses import dataclass

import numpy as np

MAX_TREE_TOKENS = 64


class Mask:
    def bias(self, token, keys):
        visible = self.visible(token, token.start + token.position, token.start + keys)
        return np.where(visible, 0.0, -np.inf)[None]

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

    def visible(self, token, q, k):
        if token.new > MAX_TREE_TOKENS:
            return k <= q
        lineage = [token.step]
        while 0 <= (parent := self.parents[token.row - token.step + lineage[-1]]) < lineage[-1]:
            lineage.append(int(parent))
        steps = k - token.start - token.cached
        return (steps < 0) | np.isin(steps, lineage)


def _look_up(table, columns, outside):
    inside = (columns >= 0) & (columns < table.shape[-1])
    result = np.full((len(table), len(columns)), outside)
    result[:, inside] = table[:, columns[inside]]
    return result


@dataclass
class Bias(Mask):
    t: np.ndarray

    def bias(self, token, keys):
        return _look_up(self.t[token.row], keys, outside=-np.inf)


@dataclass
class RelativeBias(Mask):
    t: np.ndarray

    def bias(self, token, keys):
        return _look_up(self.t[token.row], token.position - keys, outside=0.0)


@dataclass
class Both(Mask):
    a: Mask
    b: Mask

    def bias(self, token, keys):
        return self.a.bias(token, keys) + self.b.bias(token, keys)


@dataclass
class Either(Mask):
    a: Mask
    b: Mask

    def bias(self, token, keys):
        return np.maximum(self.a.bias(token, keys), self.b.bias(token, keys))
