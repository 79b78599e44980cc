"""Sampling, and the verification of drafts, by a full sort of each row."""

from itertools import pairwise

import numpy as np

from .philox import uniform
from .topk import ranked_columns


class _Row:
    """A row's candidates in order, with their weights."""

    def __init__(self, logits, top_k=None, temperature=1.0, top_p=1.0, min_p=0.0, rule="min_p_first"):
        self.logits, self.temperature = logits, temperature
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

    def probabilities(self, slack=0.0):
        sums = self.prefix_sums(slack)
        probabilities = np.zeros(len(self.logits))
        probabilities[self.tokens[: len(sums)]] = self.weights[: len(sums)] / sums[-1]
        return probabilities

    def logprobs(self, slack=0.0):
        """Those of the kept tokens, in order."""
        sums = self.prefix_sums(slack)
        x = self.logits[self.tokens[: len(sums)]].astype(np.float64)
        with np.errstate(all="ignore"):
            log_weights = np.where(x == x[0], 0, -np.inf if x[0] == np.inf else (x - x[0]) / self.temperature)
            return (log_weights - np.log(sums[-1])).astype(np.float32)


FILTERS = ("top_k", "temperature", "top_p", "min_p", "rule")
# Those with a vector for each request.
_LISTS = ("bias_tokens", "bias_values", "history")


def adjusted_logits(
    logits,
    *,
    bias_tokens=(),
    bias_values=(),
    history=(),
    history_lengths=None,
    prompt_lengths=0,
    repetition_penalty=1.0,
    frequency_penalty=0.0,
    presence_penalty=0.0,
    allowed=None,
    path=(),
):
    """One row's logits as the filters see them. Each step rounds to float32, since that decides ties."""
    size = len(logits)
    repetition, frequency, presence = np.float32([repetition_penalty, frequency_penalty, presence_penalty])
    if not repetition > 0 or np.isnan([frequency, presence]).any():
        return np.full(size, -np.inf, np.float32)

    def counts(tokens):
        tokens = np.asarray(tokens, np.int64)
        return np.bincount(tokens[(tokens >= 0) & (tokens < size)], minlength=size)

    history = history[: None if history_lengths is None else max(history_lengths, 0)]
    generated = counts(history[max(prompt_lengths, 0) :]) + counts(path)
    x = logits.astype(np.float32)
    is_out = ~(x > -np.inf)
    with np.errstate(all="ignore"):
        for token, value in dict(zip(bias_tokens, bias_values, strict=True)).items():
            if 0 <= token < size:
                x[token] += value
        x = np.where(counts(history) + generated > 0, np.where(x > 0, x / repetition, x * repetition), x)
        x = np.where(generated > 0, (x - np.float64(frequency) * generated).astype(np.float32) - presence, x)
    if allowed is not None:
        is_out |= np.unpackbits(np.ascontiguousarray(allowed).view(np.uint8), bitorder="little")[:size] == 0
    return np.where(is_out, np.float32(-np.inf), x)


class Draw:
    """All that decides one row's results. `at` indexes the parameters, and `number` counts the requests."""

    def __init__(self, logits, at, number, *, seed, offset=0, logprobs=None, filtered_logprobs=False, **options):
        def entry(parameter):
            return parameter[at].item() if isinstance(parameter, np.ndarray) else parameter

        own = {name: options.pop(name) for name in ("allowed", "path") if name in options}
        own |= {name: options.pop(name)[at] for name in _LISTS if name in options}
        filters = {name: entry(options.pop(name)) for name in FILTERS if name in options}
        own |= {name: entry(value) for name, value in options.items()}
        self.raw, self.top, self.filtered = logits, logprobs, filtered_logprobs
        self.row = _Row(adjusted_logits(logits, **own) if own else logits, **filters)
        self.key = entry(seed), entry(offset) + len(own.get("path", ())), 0 if isinstance(seed, np.ndarray) else number
        self.children, self.draft_probs = [], None

    def tokens(self, slack=0.0):
        """The tokens that moving any boundary by up to `slack` can give. An invalid row has none."""
        row, u = self.row, uniform(*self.key)
        if not len(row.tokens):
            return row.tokens
        if self.draft_probs is not None and self.children:
            return np.unique([t for cut in {-slack, slack} for t in self._by_rejection(row.probabilities(cut), slack)])
        return row.tokens[row.rank_of_draw(u, -slack) : row.rank_of_draw(u, slack) + 1]

    def _by_rejection(self, p, slack):
        q = np.clip(np.nan_to_num(self.draft_probs.astype(np.float64)), 0, 1)
        for number, draft in enumerate(self.children):
            if not 0 <= draft < len(p):
                continue
            bar = uniform(*self.key, stream=2 + number) * q[draft]
            if bar < p[draft] * (1 + slack):
                yield draft
            if bar < p[draft] * (1 - slack):
                return
            p = np.maximum(p - q, 0)
            if not p.any():
                yield self.row.tokens[self.row.rank_of_draw(uniform(*self.key))]
                return
            slack /= p.sum()
            p /= p.sum()
        left, u = np.flatnonzero(p), uniform(*self.key, stream=1)
        first, last = np.searchsorted(np.cumsum(p[left])[:-1], [u - slack, u + slack])
        yield from left[first : last + 1]

    def logprobs(self, token, slack=0.0):
        """(chosen, rank, top_values, top_tokens), given the row's token."""
        values, tokens = np.full(self.top, -np.inf, np.float32), np.full(self.top, -1, np.int32)
        if not len(self.row.tokens):
            return np.float32(-np.inf), np.int32(0), values, tokens
        row = self.row if self.filtered else _Row(self.raw)
        kept = row.logprobs(slack)
        count = np.count_nonzero(kept[: self.top] > -np.inf)
        values[:count], tokens[:count] = kept[:count], row.tokens[:count]
        (place,) = np.flatnonzero(row.tokens == token)
        return kept[place] if place < len(kept) else np.float32(-np.inf), np.int32(place + 1), values, tokens


def sample_draws(logits, *, rows=None, allowed=None, **options):
    """The `Draw` of each index of `logits`, for the rows with these numbers, by default all."""
    return {
        at: Draw(logits[at], at, number, **options, **({} if allowed is None else {"allowed": allowed[at]}))
        for number, at in enumerate(np.ndindex(logits.shape[:-1]))
        if rows is None or number in rows
    }


def sample(logits, **options):
    tokens, valid = np.zeros(logits.shape[:-1], np.int32), np.zeros(logits.shape[:-1], bool)
    for at, possible in acceptable_tokens(logits, slack=0.0, **options).items():
        if len(possible):
            tokens[at], valid[at] = possible[0], True
    return tokens, valid


def acceptable_tokens(logits, *, slack, **options):
    """For each row's index, the tokens that moving any boundary by up to `slack` can give."""
    return {at: draw.tokens(slack) for at, draw in sample_draws(logits, **options).items()}


def token_probabilities(logits, **filters):
    """The distribution that `sample` draws from, for one row."""
    return _Row(logits, **filters).probabilities()


def verify_draws(logits, drafts, row_offsets, *, parents=None, draft_probs=None, allowed=None, **options):
    """For each request, the `Draw` of every row that a path can reach. Its `next_row` maps a token to a child."""
    requests = []
    for request, (first, end) in enumerate(pairwise(row_offsets.tolist())):
        draws, paths = {}, {first: []}
        for row in range(first, end):
            parent = row - 1 if parents is None else first + int(parents[row])
            if row > first and parent in draws:
                paths[row] = [*paths[parent], drafts[row]]
                draws[parent].children.append(drafts[row])
                draws[parent].next_row.setdefault(drafts[row], row)
            if row in paths:
                mask = None if allowed is None else allowed[row]
                draws[row] = Draw(logits[row], request, request, path=paths[row], allowed=mask, **options)
                draws[row].draft_probs = None if draft_probs is None else draft_probs[row]
                draws[row].next_row = {}
        requests.append(draws)
    return requests


def follow_paths(requests, row_count, token_of):
    """(tokens, lengths, rows, valid), where token_of(draw, place) picks the token at a place of `tokens`, or None."""
    tokens, rows = np.full((2, row_count), -1, np.int32)
    lengths, valid = np.zeros(len(requests), np.int32), np.zeros(len(requests), bool)
    for request, draws in enumerate(requests):
        row = place = min(draws, default=None)
        while row is not None and (token := token_of(draws[row], place)) is not None:
            tokens[place], rows[place] = token, row
            row, place = draws[row].next_row.get(token), place + 1
            lengths[request], valid[request] = lengths[request] + 1, row is None
    return tokens, lengths, rows, valid


def verify(logits, drafts, row_offsets, **options):
    requests = verify_draws(logits, drafts, row_offsets, **options)
    return follow_paths(requests, len(logits), lambda draw, _: next(iter(draw.tokens()), None))
