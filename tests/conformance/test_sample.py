"""`sample` gives the oracle's token, or a neighbour where a boundary is within rounding."""

import numpy as np
import pytest

import oracle

from .harness import Call, assert_same_bits
from .harness.caches import normal
from .harness.cases import FLOAT_TYPES, INT32_MAX, with_gaps
from .harness.compare import SAMPLING_SLACK

RULES = ("min_p_first", "top_p_first", "joint")
FILTERS = {
    "none": {},
    "temperature": {"temperature": 0.6},
    "top_k": {"top_k": 20},
    "top_p": {"top_p": 0.8},
    "min_p": {"min_p": 0.05},
    "top_k+top_p": {"top_k": 50, "top_p": 0.9},
    "top_p+temperature": {"top_p": 0.95, "temperature": 0.8},
    "top_k+min_p": {"top_k": 9, "min_p": 0.02, "temperature": 1.7},
    **{r: {"top_k": 30, "min_p": 0.1, "top_p": 0.6, "temperature": 1.5, "rule": r} for r in RULES},
}

every_filter = pytest.mark.parametrize("name", FILTERS)


def random_seeds(rng, shape):
    return rng.integers(-(2**63), 2**63, shape, np.int64)


def sample_call(rng, rows, vocabulary, dtype="f32", deviation=3, **options):
    logits = normal(rng, (rows, vocabulary), FLOAT_TYPES[dtype], deviation)
    return Call("sample", logits=logits, seed=int(rng.integers(2**62))).but(**options)


@pytest.mark.parametrize(("top_p", "seed", "token"), [(0.8, 0, 3), (0.8, 42, 1), (0.9, 2, 2)])
def test_example(lib, top_p, seed, token):
    filters = {"top_k": 4, "min_p": 0.2, "top_p": top_p}
    call = Call("sample", logits=np.float32([[1, 3, 2, 3, 0]]), seed=np.int64([seed]), **filters)
    assert [result.tolist() for result in lib.run(call)] == [[token], [True]]


@every_filter
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_filters(lib, rng, dtype, name):
    lib.check(sample_call(rng, 40, 3001, dtype, **FILTERS[name]))


@pytest.mark.parametrize("name", ["none", "top_k+top_p", "top_p+temperature", "joint"])
@pytest.mark.parametrize("vocabulary", [1, 2, 33, 1024, 50_257, 129_280, 163_840, 600_001])
def test_vocabularies(lib, rng, vocabulary, name):
    lib.check(sample_call(rng, 1 if vocabulary > 200_000 else 3, vocabulary, **FILTERS[name]))


@pytest.mark.parametrize("top_k", [-1, 0, 1, 2, 64, 65, 1025, 5000, 20_000, INT32_MAX])
def test_any_top_k(lib, rng, top_k):
    lib.check(sample_call(rng, 8, 20_000, deviation=1, top_k=top_k, top_p=0.97))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_a_large_top_k_gives_the_same_token_in_any_batch(lib, rng, dtype, rule):
    """The batch decides how many thread blocks share a row, and how many candidates each has room for."""
    top_k = np.int32([100, 101, 128, 200, 500, 850, 1024, 1025, 1600, 5000, 5500, 8128, 8129, 20_000])
    call = sample_call(rng, len(top_k), 65_201, dtype, 1, top_p=0.97, min_p=0.01, rule=rule)
    call = call.but(top_k=top_k, seed=random_seeds(rng, len(top_k)))
    expected = lib.check(call)
    for copies in (3, 6, 11):
        batch = call.but(**{name: np.concatenate([call[name]] * copies) for name in ("logits", "top_k", "seed")})
        assert_same_bits(lib.run(batch), [np.tile(result, copies) for result in expected])


def rows_that_mislead_an_estimate(rng, vocabulary, k):
    """Neither the maxima of a row's parts nor an even sample tell where its k-th best logit is."""
    rows = normal(rng, (9, vocabulary))
    rows[0], rows[1] = np.sort(rows[0]), -np.sort(rows[1])
    rows[2, : 3 * k] += 4
    rows[3, 5 :: vocabulary // (k - 9)] += 6
    sampled = 256 + 8 * (np.arange(1024) * ((vocabulary - 1) // 256 - 1) // 32)
    rows[4, sampled] += 6
    rows[5, sampled[:, None] + np.arange(8)] -= 6
    rows[6, rng.permutation(vocabulary)[k - 1 :]] = -np.inf
    rows[7, rng.permutation(vocabulary)[k // 2 :]] = -1e9
    rows[8] = np.round(rows[8] / 2)
    return rows


@pytest.mark.parametrize("top_p", [0.9, 1.0])
@pytest.mark.parametrize("k", [101, 300, 1100, 4000])
def test_a_large_top_k_on_rows_that_are_not_shuffled(lib, rng, k, top_p):
    logits = rows_that_mislead_an_estimate(rng, 70_000, k)
    seed = random_seeds(rng, len(logits))
    call = Call("sample", logits=logits, top_k=k, top_p=top_p, temperature=20.0, seed=seed)
    batch = call.but(logits=np.tile(logits, (16, 1)), seed=np.tile(seed, 16))
    assert_same_bits(lib.run(batch), [np.tile(result, 16) for result in lib.check(call)])


@pytest.mark.parametrize("vocabulary", [1024, 1025, 1281, 8200, 300_001])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_large_top_k_in_misaligned_rows_of_any_length(lib, rng, dtype, vocabulary):
    top_k = np.int32([101, 128, 129, vocabulary // 60, vocabulary // 9])
    call = sample_call(rng, len(top_k), vocabulary, dtype, 1, top_k=top_k, top_p=0.9)
    assert_same_bits(lib.run(call.but(logits=with_gaps(call["logits"], 6, 1))), lib.check(call))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_parameters_for_each_row(lib, rng, dtype, rule):
    rows = 150
    call = sample_call(rng, rows, 2500, dtype, rule=rule).but(
        top_k=rng.choice(np.int32([-3, 0, 1, 5, 50, 700, 2500, INT32_MAX]), rows),
        temperature=rng.choice(np.float32([-1, 0, 1e-30, 0.01, 0.7, 1, 1, 5, 1e30]), rows),
        top_p=rng.choice(np.float32([-1, 0, 1e-6, 0.3, 0.9, 0.999, 1, 2]), rows),
        min_p=rng.choice(np.float32([-1, 0, 0, 1e-4, 0.03, 0.5, 2]), rows),
        seed=random_seeds(rng, rows),
        offset=random_seeds(rng, rows),
    )
    lib.check(call)


@pytest.mark.parametrize("seed", [0, 7, 2**32, 2**64 - 1, "rows"])
@pytest.mark.parametrize("offset", [0, 1, 2**32 + 5, "rows"])
def test_seeds_and_offsets_use_all_64_bits(lib, rng, offset, seed):
    given = {"seed": seed, "offset": offset}
    options = {k: random_seeds(rng, (2, 5)) if v == "rows" else v for k, v in given.items()}
    lib.check(Call("sample", logits=normal(rng, (2, 5, 500)), **options))


def test_one_seed_on_the_device_is_still_one_seed(lib, rng):
    call = sample_call(rng, 20, 500, offset=3, top_p=0.5)
    on_device = {"seed": np.array(call["seed"]), "offset": np.array(3), "top_p": np.array(0.5, np.float32)}
    assert_same_bits(lib.run(call.but(**on_device)), lib.check(call))


def test_logits_of_rank_1(lib, rng):
    lib.check(Call("sample", logits=normal(rng, 500), seed=3))


@pytest.mark.parametrize("name", ["none", "top_k+top_p"])
def test_with_its_own_seed_a_row_ignores_its_place(lib, rng, name):
    call = sample_call(rng, 40, 20_000, seed=random_seeds(rng, 40), **FILTERS[name])
    rows = [31, 2]
    few = call.but(logits=call["logits"][rows], seed=call["seed"][rows])
    assert_same_bits(lib.check(few), [result[rows] for result in lib.run(call)])


@every_filter
def test_ties_go_to_the_lowest_column(lib, rng, name):
    logits = rng.choice(np.float32([2, 1, 0.0, -0.0, -1]), (12, 20_001), p=[1e-3, 9e-3, 0.3, 0.3, 0.39])
    logits[:3] = 1.5
    logits[3:6] = np.minimum(logits[3:6], 0)
    lib.check(Call("sample", logits=logits, seed=1, **FILTERS[name]))


def test_min_p_of_1_keeps_the_ties_for_first(lib, rng):
    logits = np.tile(np.float32([1, 3, 2, 3, 0]), (200, 1))
    tokens, _ = lib.run(Call("sample", logits=logits, seed=1, min_p=1.0))
    assert set(tokens.tolist()) == {1, 3}


@pytest.mark.parametrize("name", ["none", "top_k", "top_p", "joint"])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_rows_with_infinities_and_nan(lib, rng, dtype, name):
    call = sample_call(rng, 30, 9000, dtype, **FILTERS[name])
    logits = call["logits"]
    logits[0], logits[1] = np.nan, -np.inf
    logits[2, :-1], logits[3, 1:] = np.nan, -np.inf
    logits[4:10, ::2], logits[4:10, 1::4] = -np.inf, np.nan
    logits[10:16, 5::2000], logits[16:20, 7::100] = np.inf, np.inf
    logits[20:23, 100], logits[20:23, 200] = 3e38, -3e38
    logits[23:26] -= logits.dtype.type(1000)
    logits[26:28] += logits.dtype.type(1000)
    tokens, valid = lib.check(call)
    assert tokens[:4].tolist() == [0, 0, 8999, 0]
    assert valid.tolist() == [False] * 2 + [True] * 28
    lib.check(call.but(temperature=0.0))


@pytest.mark.parametrize("others", [{}, {"top_k": 1}, {"temperature": 0.0}, {"top_k": 20, "top_p": 0.9}], ids=str)
@pytest.mark.parametrize("name", ["temperature", "top_p", "min_p"])
@pytest.mark.parametrize("vocabulary", [300, 70_000])
def test_a_row_with_nan_for_a_parameter_is_not_valid(lib, rng, vocabulary, name, others):
    call = sample_call(rng, 3, vocabulary, **others).but(**{name: np.float32([0.5, np.nan, 0.5])})
    tokens, valid = lib.check(call)
    assert (tokens[1], valid.tolist()) == (0, [True, False, True])
    assert not np.any(lib.run(call.but(**{name: np.array(np.nan, np.float32)})))
    with pytest.raises(ValueError, match=f"{name} is NaN"):
        lib.run(call.but(**{name: float("nan")}))


@pytest.mark.parametrize("rule", RULES)
def test_infinite_and_subnormal_parameters(lib, rng, rule):
    rows, odd = 200, [np.inf, -np.inf, 1e-45, 1e-39, -0.0, 3e38]
    call = sample_call(rng, rows, 700, rule=rule).but(
        top_k=rng.choice(np.int32([0, 0, 9]), rows),
        temperature=rng.choice(np.float32([*odd, np.inf, 1]), rows),
        top_p=rng.choice(np.float32([*odd, 0.5, 1]), rows),
        min_p=rng.choice(np.float32([*odd, 0, 0, 0.1]), rows),
    )
    call["logits"][::3, ::5] = -np.inf
    call["logits"][::7, 3::100] = np.inf
    lib.check(call)


@pytest.mark.parametrize("min_p", [0.0, 1.0])
def test_an_infinite_temperature_weighs_all_candidates_alike(lib, min_p):
    logits = np.tile(np.float32([5, -3e38, -np.inf, 0, np.nan]), (300, 1))
    call = Call("sample", logits=logits, seed=1)
    alike = call.but(logits=np.where(np.isfinite(logits), logits * np.float32(1e-45), logits))
    assert_same_bits(lib.run(call.but(temperature=np.inf, min_p=min_p)), alike.expected())


def test_a_subnormal_temperature_keeps_the_best_tokens(lib):
    logits = np.tile(np.float32([0, 1e-40, -1, 1e-40]), (100, 1))
    tokens, _ = lib.run(Call("sample", logits=logits, seed=1, temperature=1e-45))
    assert set(tokens.tolist()) == {1, 3}


def test_a_dead_row_leaves_the_others_alone(lib, rng):
    call = sample_call(rng, 5, 9000, top_p=0.9)
    expected = lib.run(call)
    call["logits"][2] = np.nan
    expected[0][2], expected[1][2] = 0, False
    assert_same_bits(lib.run(call), expected)


@pytest.mark.parametrize("name", ["none", "top_p+temperature", "top_k+top_p"])
@pytest.mark.parametrize("shape", ["ascending", "descending", "narrow", "one_peak"])
def test_hard_rows(lib, rng, shape, name):
    row = normal(rng, 70_000)
    rows = {
        "ascending": np.sort(row),
        "descending": -np.sort(row),
        "narrow": 1 + row / 2**16,
        "one_peak": np.append(row / 100, np.float32(11)),  # it holds about half of the mass
    }
    lib.check(Call("sample", logits=np.tile(rows[shape], (5, 1)), seed=5, **FILTERS[name]))


def without_a_head(call):
    """A GPU keeps no head for a row with a min_p, and this one removes no weight."""
    return call.but(min_p=1e-37)


@pytest.mark.gpu
@pytest.mark.parametrize("top_p", [0.9, 1.0])
@pytest.mark.parametrize("copies", [1, 20])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_the_head_of_a_row_changes_no_token(lib, rng, dtype, copies, top_p):
    rows, columns = normal(rng, (8, 70_001), deviation=4), np.arange(70_001)
    rows[1] += columns / 14_000  # The head fills up.
    rows[2] += 20 * (columns > 50_000)  # It overflows.
    rows[3] -= 20 * (columns > 9000)  # It starts high.
    rows[4, 30_000], rows[5, ::3] = np.nan, -np.inf
    rows[6] += 1e5
    rows[7, :35_000] = 1
    call = Call("sample", logits=np.tile(rows, (copies, 1)).astype(FLOAT_TYPES[dtype]), top_p=top_p, seed=7)
    assert_same_bits(lib.check(call, rows=range(8)), lib.run(without_a_head(call)))


@pytest.mark.gpu
def test_a_nucleus_that_ends_within_the_rounding_of_the_tail_s_sum(lib, rng):
    row = normal(rng, 20_000)
    row[[5, 9000, 19_000]] = 10.5, 10, 9.5
    weights = np.exp(row.astype(np.float64))
    boundary = np.float32(weights[5] / weights.sum())
    top_p = (boundary.view(np.int32) + np.arange(-60, 60, dtype=np.int32)).view(np.float32)
    beyond = Call("sample", logits=row[None], top_p=float(top_p[-1]))
    seed = next(seed for seed in range(99) if beyond.but(seed=seed).expected()[0][0] == 9000)
    call = Call("sample", logits=np.tile(row, (len(top_p), 1)), top_p=top_p, seed=np.full(len(top_p), seed))
    results = lib.run(call)
    assert set(results[0]) == {5, 9000}
    assert_same_bits(results, lib.run(without_a_head(call)))


@pytest.mark.parametrize("top_p", [0.001, 0.01, 0.5])
@pytest.mark.parametrize("deviation", [0.01, 0.3])
def test_the_last_weight_of_a_flat_nucleus_moves_the_draw(lib, rng, deviation, top_p):
    lib.check(sample_call(rng, 150, 3000, deviation=deviation, top_p=top_p))


@pytest.mark.parametrize("name", ["top_p", "top_k+top_p"])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_misaligned_rows(lib, rng, dtype, name):
    call = sample_call(rng, 5, 50_257, dtype, **FILTERS[name])
    assert_same_bits(lib.run(call.but(logits=with_gaps(call["logits"], 6, 1))), lib.check(call))


@every_filter
def test_back_ends_agree_away_from_boundaries(lib, rng, name):
    call = sample_call(rng, 100, 400, **FILTERS[name])
    acceptable = oracle.acceptable_tokens(**call.arguments, slack=SAMPLING_SLACK)
    is_clear = np.array([len(tokens) == 1 for tokens in acceptable.values()])
    assert is_clear.mean() > 0.9
    assert_same_bits(lib.run(call)[0][is_clear], call.expected()[0][is_clear])


def chi_square_excess(counts, expected):
    """Pearson's statistic as a standard normal deviate (Wilson and Hilferty's cube root)."""
    is_rare = expected < 10
    counts = np.append(counts[~is_rare], counts[is_rare].sum())
    expected = np.append(expected[~is_rare], expected[is_rare].sum())
    counts, expected = counts[expected > 0], expected[expected > 0]
    freedom = len(counts) - 1
    mean_square = (np.square(counts - expected) / expected).sum() / freedom
    return (np.cbrt(mean_square) - 1 + 2 / (9 * freedom)) / np.sqrt(2 / (9 * freedom))


@every_filter
@pytest.mark.parametrize("varying", ["row", "seed", "offset"])
def test_frequencies(lib, rng, varying, name):
    draws, row = 8000, normal(rng, 96, deviation=1.5)
    counter = np.arange(draws, dtype=np.int64)
    randomness = {
        "row": {"seed": 11},
        "seed": {"seed": counter},
        "offset": {"seed": np.full(draws, 11, np.int64), "offset": counter},
    }
    call = Call("sample", logits=np.tile(row, (draws, 1)), **randomness[varying], **FILTERS[name])
    counts = np.bincount(lib.run(call)[0], minlength=len(row))
    probabilities = oracle.token_probabilities(row, **FILTERS[name])
    assert not counts[probabilities == 0].any()
    assert chi_square_excess(counts, draws * probabilities) < 4.5


@pytest.mark.parametrize(("temperature", "deviation"), [(1e-44, 3e-44), (1e-38, 3e-38), (1e-35, 1), (1e38, 3e38)])
def test_logits_as_small_or_large_as_the_temperature(lib, rng, temperature, deviation):
    logits = np.clip(rng.standard_normal((40, 3000)) * deviation, -3.4e38, 3.4e38).astype(np.float32)
    temperature = np.full(40, temperature, np.float32)
    min_p, top_p = rng.choice(np.float32([0, 0.02]), 40), rng.choice(np.float32([0.9, 1]), 40)
    lib.check(Call("sample", logits=logits, temperature=temperature, min_p=min_p, top_p=top_p, seed=5))
