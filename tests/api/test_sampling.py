"""The results and the errors of `sample`'s options and of `verify`."""

import numpy as np
import pytest

import sparsemla
from conformance.harness.call import tensors_of

LOGITS = np.zeros((2, 40), np.float32)
IDS, VALUES, ONE_EACH = np.zeros((2, 3), np.int32), np.zeros((2, 3), np.float32), np.zeros(2, np.int32)
OFFSETS = np.int32([0, 2])


def test_earlier_results_serve_as_out():
    assert len(sparsemla.sample(LOGITS)) == 2 and isinstance(
        sparsemla.sample(LOGITS, logprobs=0)[2], sparsemla.Logprobs
    )
    for operation, arguments in [(sparsemla.sample, [LOGITS]), (sparsemla.verify, [LOGITS, ONE_EACH, OFFSETS])]:
        for logprobs in (None, 3):
            out = operation(*arguments, logprobs=logprobs)
            results = operation(*arguments, logprobs=logprobs, out=out)
            assert list(map(id, tensors_of(results))) == list(map(id, tensors_of(out)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias_tokens": IDS}, "bias_tokens and bias_values need each other"),
        ({"bias_tokens": IDS, "bias_values": VALUES[:, :2]}, "bias_values has 2 columns, but bias_tokens has 3"),
        ({"history": IDS[:1]}, "history has 1 row, but logits has 2"),
        ({"history_lengths": ONE_EACH}, "history_lengths needs history"),
        ({"presence_penalty": 0.5}, "presence_penalty needs history"),
        ({"history": IDS, "repetition_penalty": 0.0}, "repetition_penalty must be above 0"),
        ({"history": IDS, "frequency_penalty": float("nan")}, "frequency_penalty is NaN"),
        ({"allowed": IDS}, "allowed has 3 words a row, but a vocabulary of 40 needs 2"),
        ({"logprobs": 129}, "logprobs is 129"),
        ({"filtered_logprobs": True}, "filtered_logprobs needs logprobs"),
    ],
)
def test_errors_of_sample(options, message):
    with pytest.raises(ValueError, match=message):
        sparsemla.sample(LOGITS, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drafts": ONE_EACH[:1]}, "drafts has 1 row, but logits has 2"),
        ({"row_offsets": OFFSETS[:0]}, "row_offsets has 0 entries, but needs at least 1"),
        ({"draft_probs": VALUES}, "draft_probs has vocabulary 3"),
        ({"top_k": ONE_EACH}, "row_offsets has 1 request"),
        ({"history": IDS}, "history has 2 requests, but row_offsets has 1"),
    ],
)
def test_errors_of_verify(options, message):
    with pytest.raises(ValueError, match=message):
        sparsemla.verify(**{"logits": LOGITS, "drafts": ONE_EACH, "row_offsets": OFFSETS} | options)
