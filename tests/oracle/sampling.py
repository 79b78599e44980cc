"""Sampling by a full sort of each row."""

import numpy as np

from .philox import uniform
from .topk import ranked_columns


class _Row:
    """A row's candidates in order, with their weights."""

    def __init__(self, logits, top_k=None, temperature=1.0, top_p=1.0, min_p=0.0, rule="min_p_first"):
        self.top_p, self.min_p, self.rule = top_p, min_p, rule
        self.tokens = ranked_columns(logits)
        if temperature <= 0:
            self.tokens = self.tokens[:1]
        if np.isnan([temperature, top_p, min_p]).any():
            self.tokens = self.tokens[:0]
        x = logits[self.tokens].astype(np.float64)
        if len(x) <= 1 or x[0] == np.inf:
            self.all_weights = (x == x[:1]).astype(np.float64)
        else:
            self.all_weights = np.exp((x - x[0]) / temperature)
        self.weights = self.all_weights[: top_k if top_k and top_k > 0 else None]

    def prefix_sums(self, slack=0.0):
        """Those of the kept weights. `slack` moves every cut outwards by that fraction."""
        kept = self.weights[: max(1, np.count_nonzero(self.weights >= self.min_p * (1 - slack)))]
        sums = np.cumsum(kept)
        if self.top_p >= 1:
            return sums
        basis = {"min_p_first": kept, "top_p_first": self.weights, "joint": self.all_weights}
        return sums[: np.searchsorted(sums, self.top_p * (1 + slack) * basis[self.rule].sum()) + 1]

    def rank_of_draw(self, u, slack=0.0):
        sums = self.prefix_sums(slack)
        return np.searchsorted(sums, min(u + slack, 1) * sums[-1])


def _rows(logits, seed, offset, filters, rows=None):
    """(index, row, u) for the rows of `logits` with these numbers, by default all."""

    def entry(parameter, at):
        return parameter[at].item() if isinstance(parameter, np.ndarray) else parameter

    for number, at in enumerate(np.ndindex(logits.shape[:-1])):
        if rows is not None and number not in rows:
            continue
        row = _Row(logits[at], **{name: entry(value, at) for name, value in filters.items()})
        stream = 0 if isinstance(seed, np.ndarray) else number
        yield at, row, uniform(entry(seed, at), entry(offset, at), stream)


def sample(logits, *, seed, offset=0, **filters):
    tokens, valid = np.zeros(logits.shape[:-1], np.int32), np.zeros(logits.shape[:-1], bool)
    for at, row, u in _rows(logits, seed, offset, filters):
        if len(row.tokens):
            tokens[at], valid[at] = row.tokens[row.rank_of_draw(u)], True
    return tokens, valid


def acceptable_tokens(logits, *, slack, seed, offset=0, rows=None, **filters):
    """For each row's index, the tokens that moving any boundary by up to `slack` can give."""
    result = {}
    for at, row, u in _rows(logits, seed, offset, filters, rows):
        result[at] = row.tokens
        if len(row.tokens):
            result[at] = row.tokens[row.rank_of_draw(u, -slack) : row.rank_of_draw(u, slack) + 1]
    return result


def token_probabilities(logits, **filters):
    """The distribution that `sample` draws from, for one row."""
    row = _Row(logits, **filters)
    sums = row.prefix_sums()
    probabilities = np.zeros(len(logits))
    probabilities[row.tokens[: len(sums)]] = row.weights[: len(sums)] / sums[-1]
    return probabilities
