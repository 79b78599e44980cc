"""Logits with all that a server's requests add to them: a bias, penalties, a grammar and logprobs, or drafts."""

from __future__ import annotations

import torch
from torch import Tensor

from ..rows import RequestsRow
from .base import Bounds, Output, require
from .logits import Logits

BIASES = 16
HISTORY = 1024
PROMPT = 256
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1}
LOGPROBS = 5
_ALLOWED_SHARE = 0.9
_LOGPROB_SLACK = 1e-4


class Requests:
    """Each request has one row of logits, and one more for each draft. A draft is the best token of the row before."""

    def __init__(self, row: RequestsRow, kind: str, real: Tensor | None) -> None:
        self.row = row
        self._rows = Logits(row.as_logits(), kind, real)
        self.layers, self.logits = self._rows.layers, self._rows.logits
        requests, vocabulary, device = row.requests, row.vocabulary, row.device
        self.seeds = torch.arange(requests, device=device)
        self.row_offsets = torch.arange(requests + 1, dtype=torch.int32, device=device) * (1 + row.drafts)
        self.drafts = [logits.argmax(-1).roll(1).int() for logits in self.logits] if row.drafts else []
        self.bias_tokens = torch.rand(requests, vocabulary, device=device).topk(BIASES).indices.int()
        self.bias_values = torch.randn(requests, BIASES, device=device)
        self.history = torch.randint(vocabulary, (requests, HISTORY), dtype=torch.int32, device=device)
        self._is_allowed = torch.rand(requests, vocabulary, device=device) < _ALLOWED_SHARE
        self.allowed = packed_bits(self._is_allowed)

    def counts(self, columns: slice) -> Tensor:
        """How often each token is in those columns of the history."""
        tokens = self.history[:, columns].long()
        return torch.zeros_like(self._is_allowed, dtype=torch.int64).scatter_add_(1, tokens, torch.ones_like(tokens))

    def _adjusted(self, logits: Tensor) -> Tensor:
        logits = logits.float().scatter_add(1, self.bias_tokens.long(), self.bias_values)
        repetition, frequency, presence = PENALTIES.values()
        penalised = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(self.counts(slice(None)) > 0, penalised, logits)
        output = self.counts(slice(PROMPT, None))
        return (logits - frequency * output - presence * (output > 0)).masked_fill(~self._is_allowed, -torch.inf)

    def check(self, output: Output, bounds: Bounds) -> float:
        """Of a request's tokens, the first is checked."""
        assert output.tokens is not None
        logits = self.logits[0][:: 1 + self.row.drafts]
        self._rows.check_tokens(self._adjusted(logits) if self.row.options else logits, output.tokens)
        if self.row.options:
            assert output.scores is not None
            expected = logits.double().log_softmax(-1).topk(LOGPROBS).values
            require((output.scores - expected).abs().max() <= _LOGPROB_SLACK, "the best logprobs are wrong")
        return 0.0


def packed_bits(bits: Tensor) -> Tensor:
    """Bit `i % 32` of word `i / 32` is column `i`."""
    words = torch.nn.functional.pad(bits, (0, -bits.shape[1] % 32)).unflatten(1, (-1, 32))
    return (words.int() << torch.arange(32, dtype=torch.int32, device=bits.device)).sum(-1, dtype=torch.int32)
