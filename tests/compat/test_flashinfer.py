"""The FlashInfer stand-ins against a stable sort and the oracle."""

import numpy as np
import pytest

import oracle
from conformance.harness.caches import normal
from conformance.harness.compare import SAMPLING_SLACK

torch = pytest.importorskip("torch")
flashinfer = pytest.importorskip("sparsemla.compat.flashinfer")

from_logits = flashinfer.sampling.top_k_top_p_sampling_from_logits
from_probs = flashinfer.top_k_top_p_sampling_from_probs


@pytest.mark.parametrize("k", [0, 1, 40, 300])
@pytest.mark.parametrize("tie_break", flashinfer.TopKTieBreak)
@pytest.mark.parametrize("dtype", [np.float32, oracle.BF16])
def test_top_k_gives_k_distinct_columns(kind, rng, k, tie_break, dtype):
    x = rng.integers(-9, 9, (4, 300)).astype(np.float32)
    x[rng.random(x.shape) < [[0], [0.5], [0.95], [1]]] = -np.inf
    x[0, 3], x[1:, ::7] = np.inf, np.nan
    ranked = np.where(np.isnan(x), -np.inf, x)
    ties = np.broadcast_to(np.arange(300) * (-1 if tie_break == 2 else 1), x.shape)
    want = np.lexsort((ties, -ranked))[:, :k]
    for is_sorted in (False, True):
        values, indices = map(kind.get, flashinfer.top_k(kind.put(x.astype(dtype)), k, is_sorted, tie_break=tie_break))
        assert (values.dtype, indices.dtype) == (dtype, np.int64)
        np.testing.assert_array_equal(np.sort(indices), np.sort(want))
        np.testing.assert_array_equal(values.astype(np.float32), np.take_along_axis(ranked, indices, axis=1))
    np.testing.assert_array_equal(values.astype(np.float32), np.take_along_axis(ranked, want, axis=1))


@pytest.mark.parametrize(("order", "rule"), [("top_k_first", "top_p_first"), ("joint", "joint")])
@pytest.mark.parametrize("has_indices", [False, True])
def test_samples_are_the_oracle_s(kind, rng, order, rule, has_indices):
    logits = normal(rng, (32, 500))
    top_k, top_p = rng.integers(1, 60, 32), rng.uniform(0.1, 1, 32).astype(np.float32)
    rows = rng.integers(0, 32, 50) if has_indices else np.arange(32)
    want = oracle.acceptable_tokens(
        logits[rows], slack=SAMPLING_SLACK, seed=7, offset=3, top_k=top_k[rows], top_p=top_p[rows], rule=rule
    )
    rest = (kind.put(top_k), kind.put(top_p), kind.put(rows) if has_indices else None, order)
    for tokens in (
        from_logits(kind.put(logits), *rest, seed=7, offset=3),
        from_probs(kind.put(logits).softmax(1), *rest, seed=kind.put(np.int64([7])), offset=kind.put(np.int64([3]))),
    ):
        assert (tokens.shape, tokens.dtype) == (rows.shape, torch.int64 if has_indices else torch.int32)
        assert all(token in want[(row,)] for row, token in enumerate(tokens.tolist()))


def test_a_generator_governs_the_draws(kind):
    logits, generator = torch.zeros(64, 100, device=kind.device), torch.Generator(kind.device)
    first, second = (from_logits(logits, 100, 1.0, generator=generator.manual_seed(1)) for _ in range(2))
    assert torch.equal(first, second)
    assert len(first.unique()) > 20
    assert not torch.equal(from_logits(logits, 100, 1.0, generator=generator), first)
    assert not torch.equal(from_logits(logits, 100, 1.0, seed=1), from_logits(logits, 100, 1.0, seed=1))


def test_rows_without_probability_are_not_valid(kind):
    tokens, valid = from_probs(kind.put(np.float32([[0, 0, 1], [0, 0, 0]])), 3, 1.0, return_valid=True)
    assert (tokens.tolist(), valid.tolist()) == ([2, 0], [True, False])


def test_what_cannot_be_honoured_is_named():
    x = torch.tensor([[0.5, float("nan")]])
    with pytest.raises(ValueError, match="k is 3"):
        flashinfer.top_k(x, 3)
    with pytest.raises(ValueError, match="tie_break is 3"):
        flashinfer.top_k(x, 1, tie_break=3)
    with pytest.raises(ValueError, match="probs contains NaN"):
        from_probs(x, 1, 1.0, check_nan=True)
    with pytest.raises(ValueError, match="filter_apply_order is 'top_p_first'"):
        from_logits(x, 1, 1.0, filter_apply_order="top_p_first")
