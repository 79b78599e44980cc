"""`sample` with a bias, penalties, `allowed` and logprobs."""

import numpy as np
import pytest

import oracle

from .harness import Call, assert_same_bits
from .harness.caches import normal
from .harness.call import map_arrays
from .harness.cases import FLOAT_TYPES, INT32_MAX, INT32_MIN, with_gaps
from .harness.sampling import adjusted_call, bitmask, random_bias, random_filters, random_mask, random_penalties

either_kind = pytest.mark.parametrize("filtered", [False, True], ids=["raw", "filtered"])


def test_example(lib):
    """The logits become 1, 3 / 2 - 1, 2 + 0.5 and nothing."""
    call = Call("sample", logits=np.float32([[1, 3, 2, 9]]), temperature=0.0, seed=0, allowed=np.int32([[0b0111]]))
    call = call.but(bias_tokens=np.int32([[2, -1]]), bias_values=np.float32([[0.5, 99]]), history=np.int32([[1, 1]]))
    call = call.but(repetition_penalty=2.0, frequency_penalty=0.5, logprobs=2)
    tokens, valid, chosen, rank, top_values, top_tokens = lib.check(call)
    assert [result.tolist() for result in (tokens, valid, rank, top_tokens)] == [[2], [True], [3], [[3, 1]]]
    np.testing.assert_allclose(
        [*chosen, *top_values[0]], np.array([2, 9, 3]) - np.log(np.exp([1, 3, 2, 9]).sum()), 1e-3
    )


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("option", [random_bias, random_penalties, random_mask])
def test_each_option_alone(lib, rng, option, dtype):
    logits = normal(rng, (24, 3001), FLOAT_TYPES[dtype], 3)
    call = Call("sample", logits=logits, **random_filters(rng, 24))
    assert (lib.check(call.but(**option(rng, logits)))[0] != lib.run(call)[0]).any()


@either_kind
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("rule", ["min_p_first", "top_p_first", "joint"])
def test_all_options_together(lib, rng, rule, dtype, filtered):
    lib.check(adjusted_call(rng, 20, 5003, FLOAT_TYPES[dtype]).but(rule=rule, filtered_logprobs=filtered))


@either_kind
@pytest.mark.parametrize("vocabulary", [1, 2, 33, 256, 1024, 129_280, 262_208, 400_000])
def test_vocabularies(lib, rng, vocabulary, filtered):
    lib.check(adjusted_call(rng, 6 if vocabulary < 10**5 else 2, vocabulary).but(filtered_logprobs=filtered))


@either_kind
@pytest.mark.parametrize("top", [0, 1, 20, 128])
def test_any_number_of_logprobs(lib, rng, top, filtered):
    for vocabulary in (100, 900, 40_000):
        lib.check(adjusted_call(rng, 4, vocabulary).but(logprobs=top, filtered_logprobs=filtered))


def test_options_that_change_nothing_give_the_plain_token(lib, rng):
    call = Call("sample", logits=normal(rng, (40, 9000), deviation=3), **random_filters(rng, 40))
    neutral = call.but(history=rng.integers(0, 9000, (40, 99), np.int32), allowed=np.full((40, 282), -1, np.int32))
    neutral = neutral.but(bias_tokens=neutral["history"], bias_values=np.zeros((40, 99), np.float32), logprobs=2)
    for filtered in (False, True):
        assert_same_bits(lib.run(neutral.but(filtered_logprobs=filtered))[:2], lib.run(call))


@either_kind
@pytest.mark.parametrize(("dtype", "history"), [("f32", 60), ("bf16", 3000), ("f32", 50_000)])
def test_the_same_bits_in_any_batch(lib, rng, dtype, history, filtered):
    """The batch decides how many thread blocks share a row, and so whether its edits fit in shared memory."""
    call = adjusted_call(rng, 4, 65_208, FLOAT_TYPES[dtype], history).but(filtered_logprobs=filtered)
    expected = lib.check(call)
    for copies in (2,) if lib.backend in ("cpu", "reference") else (5, 10, 16, 30, 70):
        results = lib.run(Call("sample", **map_arrays(call.arguments, lambda a, n=copies: np.concatenate([a] * n))))
        assert_same_bits(results, [np.concatenate([result] * copies) for result in expected])


@pytest.mark.parametrize("filters", [{"top_k": 30}, {"top_p": 0.9}], ids=str)
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_raw_logprobs_of_any_range_have_the_same_bits_at_any_alignment(lib, rng, dtype, filters):
    """A GPU sums relative to a sample of the row, which has the first 8 of each 64th."""
    rows = normal(rng, (7, 64_000), deviation=3)
    rows[1, 500], rows[2, np.arange(64_000) % 1000 < 8] = 90, -np.inf
    rows[3, np.arange(64_000) % 1000 < 8] -= 40
    rows[4] -= 1e5
    rows[5] /= 300
    rows[6, 0] = 25
    call = Call("sample", logits=rows.astype(FLOAT_TYPES[dtype]), seed=2, logprobs=5, **filters)
    assert_same_bits(lib.run(call.but(logits=with_gaps(call["logits"]))), lib.check(call))


@pytest.mark.gpu
def test_more_edits_than_the_workspace_holds_at_once(lib, rng):
    call = adjusted_call(rng, 1, 100_000, FLOAT_TYPES["bf16"], 100_000).but(repetition_penalty=1.5)
    many = Call("sample", **map_arrays(call.arguments, lambda array: np.concatenate([array] * 250)))
    lib.check(many.but(seed=np.arange(250), temperature=1.0, top_k=50), rows=[0, 222, 223, 224, 249])


@either_kind
def test_every_token_is_in_the_history(lib, rng, filtered):
    call = adjusted_call(rng, 5, 20_001).but(history=np.tile(rng.permutation(20_001).astype(np.int32), (5, 2)))
    lib.check(call.but(history_lengths=None, repetition_penalty=1.2, filtered_logprobs=filtered))


@pytest.mark.parametrize("dtype", ["f32", "fp16"])
def test_one_allowed_token_at_any_alignment(lib, rng, dtype):
    tokens = np.int32([0, 1, 7, 24, 31, 32, 127, 128, 249, 255, 256, 8191, 8192, 19_990, 19_999] * 3)
    logits = with_gaps(normal(rng, (len(tokens), 20_000), FLOAT_TYPES[dtype]))
    allowed = with_gaps(bitmask(np.arange(20_000) == tokens[:, None]))
    assert lib.check(Call("sample", logits=logits, allowed=allowed, seed=1, logprobs=1))[0].tolist() == tokens.tolist()


def test_leading_axes_and_gaps(lib, rng):
    call = adjusted_call(rng, 6, 777)
    arguments = map_arrays(call.arguments, lambda array: array.reshape(2, 3, *array.shape[1:]))
    lib.check(Call("sample", **map_arrays(arguments, lambda array: with_gaps(array) if array.ndim == 3 else array)))


@either_kind
def test_ties_and_infinities(lib, rng, filtered):
    logits = np.round(normal(rng, (8, 12_000)))
    logits[0], logits[1, ::2], logits[2, 3:], logits[3, 100:] = 1, np.nan, -np.inf, np.nan
    logits[4, [7, 9000]], logits[5, 5] = np.inf, np.inf
    logits[6] += 30_000
    tokens = np.tile(np.int32([0, 3, 8, 11_999]), (8, 1))
    values = np.tile(np.float32([-np.inf, 0, np.nan, 0]), (8, 1))
    values[7, 1] = values[2, 3] = np.inf
    allowed = bitmask(np.arange(12_000) != np.full((8, 1), 5))
    call = Call("sample", logits=logits, seed=3, bias_tokens=tokens, bias_values=values, allowed=allowed, logprobs=7)
    for filters in ({}, {"top_k": 4}, {"top_k": 2000}, {"top_p": 0.3001}):
        lib.check(call.but(filtered_logprobs=filtered, **filters))


def test_rows_with_nothing_to_draw_are_invalid(lib, rng):
    call = adjusted_call(rng, 6, 500).but(allowed=np.full((6, 16), -1, np.int32))
    call["allowed"][0] = 0
    call["repetition_penalty"][1:3] = 0, np.nan
    call["frequency_penalty"][3] = call["presence_penalty"][4] = np.nan
    assert lib.check(call)[1].tolist() == [False] * 5 + [True]
    lib.check(
        Call("sample", logits=np.zeros((2, 0), np.float32), allowed=np.zeros((2, 0), np.int32), seed=0, logprobs=2)
    )


def test_wrong_ids_are_skipped_and_wrong_lengths_are_clamped(lib, rng):
    call, wrong = adjusted_call(rng, 12, 1000), np.int32([-1, -7, 1000, 1001, 2**20, INT32_MAX, INT32_MIN])
    for name in ("bias_tokens", "history", "history_lengths", "prompt_lengths"):
        call[name][...] = np.where(rng.random(call[name].shape) < 0.5, rng.choice(wrong, call[name].shape), call[name])
    lib.check(call)


def test_the_penalties_follow_the_formula_of_vllm(lib, rng):
    logits, history = normal(rng, (5, 100)), rng.integers(0, 100, (5, 90), np.int32)
    prompt, output = ((part[..., None] == np.arange(100)).sum(axis=1) for part in np.split(history, [30], axis=1))
    expected = np.where(prompt + output > 0, np.where(logits > 0, logits / 1.3, logits * 1.3), logits)
    expected = (expected - 0.25 * output - 0.4 * (output > 0)).astype(np.float32)
    call = Call("sample", logits=logits, history=history, prompt_lengths=np.full(5, 30, np.int32))
    call = call.but(repetition_penalty=1.3, frequency_penalty=0.25, presence_penalty=0.4)
    ranking = lib.check(call.but(seed=0, logprobs=100, filtered_logprobs=True))[-1]
    assert ranking.tolist() == oracle.top_k(expected, 100)[1].tolist()
