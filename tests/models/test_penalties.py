"""The repetition penalty against Transformers' processor."""

import numpy as np
import pytest

import oracle
from conformance.harness import Call, assert_same_bits
from conformance.harness.caches import normal
from oracle.sampling import adjusted_logits


def test_the_repetition_penalty_is_that_of_transformers(lib, rng):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    logits, history = normal(rng, (5, 100)), rng.integers(0, 100, (5, 70), np.int32)
    processor = transformers.RepetitionPenaltyLogitsProcessor(1.7)
    expected = processor(torch.tensor(history).long(), torch.tensor(logits)).numpy()
    assert_same_bits([adjusted_logits(logits[0], history=history[0], repetition_penalty=1.7)], [expected[0]])
    call = Call("sample", logits=logits, history=history, repetition_penalty=1.7, seed=0)
    ranking = lib.check(call.but(logprobs=100, filtered_logprobs=True))[-1]
    assert ranking.tolist() == oracle.top_k(expected, 100)[1].tolist()
