"""`verify` follows the oracle's path, and gives the tokens or the distribution of sampling without drafts."""

import copy

import numpy as np
import pytest

import oracle

from .harness import Call, assert_same_bits
from .harness.caches import normal
from .harness.call import map_arrays
from .harness.cases import FLOAT_TYPES, INT32_MAX, INT32_MIN, with_gaps
from .harness.sampling import verify_call

chain_or_tree = pytest.mark.parametrize("tree", [False, True], ids=["chain", "tree"])
with_and_without_probs = pytest.mark.parametrize("probs", [False, True], ids=["seeded", "rejection"])


def test_example(lib):
    """The first request takes row 0's second child and that one's child. The second refuses its draft."""
    logits = np.eye(9, dtype=np.float32)[[5, 1, 6, 7, 8, 3, 2]]
    call = Call("verify", logits=logits, drafts=np.int32([0, 4, 5, 6, 6, 0, 1]), row_offsets=np.int32([0, 5, 7]))
    results = lib.check(call.but(parents=np.int32([-1, 0, 0, 1, 2, -1, 0]), temperature=0.0, seed=0))
    expected = [[5, 6, 8, -1, -1, 3, -1], [3, 1], [0, 2, 4, -1, -1, 5, -1], [True, True]]
    assert [result.tolist() for result in results] == expected


@chain_or_tree
@with_and_without_probs
@pytest.mark.parametrize("adjusted", [False, True], ids=["plain", "adjusted"])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_paths(lib, rng, dtype, adjusted, probs, tree):
    sizes = [4, 0, 1, 7, *rng.integers(2, 6, 16)]
    call = verify_call(rng, sizes, 1501, FLOAT_TYPES[dtype], tree=tree, probs=probs, adjusted=adjusted, spare_rows=2)
    lengths = lib.check(call.but(logits=with_gaps(call["logits"]), filtered_logprobs=adjusted and tree))[1]
    assert {0, 1, 2} <= set(lengths.tolist())


@with_and_without_probs
def test_the_same_bits_in_any_batch(lib, rng, probs):
    call = verify_call(rng, [4, 4], 65_208, tree=True, probs=probs, adjusted=True).but(temperature=1.5)
    tokens, _, _, _, *logprobs = lib.check(call)
    for copies in (2,) if lib.backend in ("cpu", "reference") else (3, 5, 8, 20):
        many = Call("verify", **map_arrays(call.arguments, lambda a, n=copies: np.concatenate([a] * n)))
        got, _, _, _, *got_logprobs = lib.run(many.but(row_offsets=np.arange(2 * copies + 1, dtype=np.int32) * 4))
        assert_same_bits([got, *got_logprobs], [np.concatenate([result] * copies) for result in (tokens, *logprobs)])


@pytest.mark.parametrize("filters", [{}, {"top_k": 3000}, {"top_p": 0.9}], ids=["none", "top_k", "top_p"])
def test_the_residual_of_a_long_flat_row(lib, rng, filters):
    q = rng.random((4, 70_001), np.float32) ** 4
    call = Call("verify", logits=normal(rng, q.shape), drafts=np.int32([0, 70_000, 0, 9]), seed=5, **filters)
    call["logits"][0, 70_000] = call["logits"][2, 9] = -30
    q[0, 70_000] = q[2, 9] = 1
    results = lib.check(call.but(row_offsets=np.int32([0, 2, 4]), draft_probs=q / q.sum(axis=1, keepdims=True)))
    assert results[1].tolist() == [1, 1]


@chain_or_tree
def test_speculation_changes_no_token(lib, rng, tree):
    """The model's logits depend on the last token. Drafts are its best or second best guesses."""
    requests, steps, size = 6, 30, 5
    model = normal(rng, (40, 40), deviation=2.5)
    guesses = np.argsort(-model, axis=1).astype(np.int32)
    parents, choices = ([-1, 0, 0, 1, 2], [0, 0, 1, 0, 0]) if tree else ([-1, 0, 1, 2, 3], [0] * size)
    options = {"seed": rng.integers(0, 2**63, requests), "top_k": 12, "top_p": 0.95, "repetition_penalty": 1.1}
    options |= {"temperature": np.float32([0, 0.5, 0.5, 0.8, 1, 1]), "frequency_penalty": 0.1, "presence_penalty": 0.2}

    def generate(step):
        history, lengths = np.zeros((requests, steps + size), np.int32), np.ones(requests, np.int32)
        calls = 0
        while lengths.min() < steps:
            state = {"history": history, "history_lengths": lengths, "offset": lengths.astype(np.int64)}
            new = step(history[np.arange(requests), lengths - 1], prompt_lengths=np.ones_like(lengths), **state)
            for request in np.flatnonzero(lengths < steps):
                history[request, lengths[request] : lengths[request] + len(new[request])] = new[request]
                lengths[request] += len(new[request])
            calls += 1
        return history[:, :steps].tolist(), calls

    def plain(last, **state):
        return lib.run(Call("sample", logits=model[last], **state, **options))[0][:, None]

    def speculative(last, **state):
        fed = [last]
        for parent, choice in zip(parents[1:], choices[1:], strict=True):
            fed.append(guesses[fed[parent], choice])
        drafts, offsets = np.stack(fed, axis=1).ravel(), np.arange(requests + 1, dtype=np.int32) * size
        call = Call("verify", logits=model[drafts], drafts=drafts, row_offsets=offsets, **state, **options)
        tokens, lengths, _, _ = lib.run(call.but(parents=np.int32(parents * requests) if tree else None))
        return [tokens[first : first + length] for first, length in zip(offsets, lengths, strict=False)]

    (expected, plain_calls), (got, calls) = generate(plain), generate(speculative)
    assert got == expected and calls < plain_calls


@pytest.mark.parametrize("parents", [[-1, 0, 1], [-1, 0, 0, 0, 1]], ids=["chain", "tree"])
def test_rejection_sampling_gives_the_distribution_of_the_target(lib, rng, parents):
    """Chi-square tests of the first token, and of the second where there is one."""
    requests, size, filters = 8000, len(parents), {"top_k": 9, "top_p": 0.97, "temperature": 1.3}
    logits = normal(rng, 12)
    p, q = oracle.token_probabilities(logits, **filters), rng.dirichlet(np.full(12, 2.0))
    call = Call("verify", logits=np.tile(logits, (requests * size, 1)), seed=7, **filters)
    call = call.but(drafts=rng.choice(12, requests * size, p=q).astype(np.int32), parents=np.int32(parents * requests))
    call = call.but(row_offsets=np.arange(requests + 1, dtype=np.int32) * size)
    tokens = lib.run(call.but(draft_probs=np.tile(np.float32(q), (requests * size, 1))))[0].reshape(requests, size)
    for place in (0, 1):
        counts = np.bincount(tokens[tokens[:, place] >= 0, place], minlength=12)
        expected = counts.sum() * p[p > 0]
        assert not counts[p == 0].any()
        # With 8 degrees of freedom, 43 is passed once in a million times.
        assert (np.square(counts[p > 0] - expected) / expected).sum() < 43
    assert (tokens[:, 1] >= 0).mean() > np.minimum(p, q).sum() - 0.03


def test_a_path_ends_at_an_invalid_row(lib):
    logits = np.eye(4, dtype=np.float32)[[1, 2, 3, 1, 2]]
    logits[[1, 3]] = np.nan
    call = Call("verify", logits=logits, drafts=np.int32([0, 1, -1, 0, -1]), row_offsets=np.int32([0, 3, 5]))
    results = lib.check(call.but(temperature=0.0, seed=0))
    assert [results[i].tolist() for i in (0, 1, 3)] == [[1, -1, -1, -1, -1], [1, 0], [False, False]]


@pytest.mark.parametrize(("sizes", "spare_rows"), [([], 0), ([], 2), ([0, 0], 0)])
def test_no_rows_or_no_requests(lib, rng, sizes, spare_rows):
    lib.check(verify_call(rng, sizes, 50, probs=True, adjusted=True, spare_rows=spare_rows))


@with_and_without_probs
def test_wrong_drafts_parents_and_probabilities(lib, rng, probs):
    call = verify_call(rng, [6] * 10, 300, tree=True, probs=probs, adjusted=True)
    wrong = {name: np.int32([-1, -2, 300, 6, INT32_MAX, INT32_MIN]) for name in ("drafts", "parents")}
    for name, values in (wrong | ({"draft_probs": [np.nan, -1, np.inf, 0]} if probs else {})).items():
        call[name][...] = np.where(rng.random(call[name].shape) < 0.2, rng.choice(values, call[name].shape), call[name])
    lib.check(call)


@pytest.mark.parametrize(
    "offsets", [[9, 6, 3, 0], [0, 9, 0, 9], [-5, 3, 3, 100], [INT32_MIN, INT32_MAX, INT32_MIN, INT32_MAX]]
)
def test_row_offsets_out_of_order(lib, rng, offsets):
    call = verify_call(rng, [3, 3, 3], 300, tree=True, probs=True, adjusted=True)
    hostile = copy.deepcopy(call)
    hostile["row_offsets"][:] = offsets
    lib.survive(hostile, then=call)
