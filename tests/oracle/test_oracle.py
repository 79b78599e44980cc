"""The oracle against worked examples, published vectors and first principles."""

import numpy as np
import pytest

import oracle
from oracle import masks
from oracle.numbers import E2M1_VALUES, E4M3_VALUES, encode_e2m1, encode_e4m3, group_scales, walsh_hadamard
from oracle.philox import philox4x32, uniform

EXAMPLE = np.float32([[1, 3, 2, 3, 0]])


def one_request(cached, new):
    return oracle.Batch(np.int32([0, new]), np.int32([cached]))


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((2**32 - 1,) * 4, (2**32 - 1,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_philox_gives_the_known_answers_of_random123(counter, key, expected):
    assert philox4x32(counter, key) == expected


@pytest.mark.parametrize(
    ("top_p", "seed", "u", "token"),
    [(0.8, 0, 0.798093, 3), (0.8, 42, 0.225920, 1), (0.9, 2, 0.850895, 2)],
)
def test_sampling_example(top_p, seed, u, token):
    assert uniform(seed, 0, 0) == pytest.approx(u, abs=1e-6)
    tokens, valid = oracle.sample(EXAMPLE, top_k=4, min_p=0.2, top_p=top_p, seed=np.int64([seed]))
    assert (tokens[0], valid[0]) == (token, True)


@pytest.mark.parametrize(("rule", "kept"), [("min_p_first", 1), ("top_p_first", 2), ("joint", 3)])
def test_the_rules_differ_in_their_total(rule, kept):
    logits = np.log(np.float32([8, 4, 3, 2, 2, 2, 2, 2]))  # Z is 15, 17 or 25
    filters = {"top_k": 4, "min_p": 0.3, "top_p": 0.5, "rule": rule}
    assert np.count_nonzero(oracle.token_probabilities(logits, **filters)) == kept


def test_top_k_example():
    values, indices = oracle.top_k(EXAMPLE, 4, row_k=np.int32([2]))
    assert values.tolist() == [[3, 3, -np.inf, -np.inf]]
    assert indices.tolist() == [[1, 3, -1, -1]]


@pytest.mark.parametrize(
    ("packed", "expected"),
    [
        (False, [4, 5, 6, 7, 0, 1, 2, 3, -1, -1, -1, -1, 8, 9, -1]),
        (True, [4, 5, 6, 7, 0, 1, 2, 3, 8, 9, -1, -1, -1, -1, -1]),
    ],
)
def test_expansion_example(packed, expected):
    ids, batch = np.int32([[1, 0, -1]]), one_request(9, 1)
    result = oracle.expand_pools(ids, batch, 4, always_select_tail=True, packed=packed)
    assert result.tolist() == [expected]


def test_e4m3_rounds_ties_to_even_and_saturates():
    codes = np.arange(126)
    midpoints = (E4M3_VALUES[codes] + E4M3_VALUES[codes + 1]) / 2
    assert encode_e4m3(midpoints).tolist() == (codes + codes % 2).tolist()
    special = np.float32([448, 1e9, -1e9, -np.inf, -np.nan, -0.0, 2**-9])
    assert encode_e4m3(special).tolist() == [0x7E, 0x7E, 0xFE, 0x7F, 0x7F, 0x80, 0x01]


def test_scales_round_up_and_ignore_what_is_not_finite():
    groups = np.float32([[448, np.inf], [np.nextafter(np.float32(448), 500), np.nan], [0, 0]])
    assert group_scales(groups, "pow2").tolist() == [1, 2, 2**-22]


def test_hadamard_is_sylvesters_matrix():
    signs = [[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)]
    assert (walsh_hadamard(np.eye(64, dtype=np.float32)) * 8).tolist() == signs


@pytest.mark.parametrize(
    ("name", "row", "width", "codes_at", "scale_at", "scale_bytes"),
    [
        ("deepseek_v32", 656, 576, 656, 656 + 512, np.float32([2] * 4).tobytes()),
        ("glm5_nope", 528, 512, 528, 528 + 512, np.float32([2] * 4).tobytes()),
        ("deepseek_v4", 584, 512, 576, 3 * 576 + 8, bytes([128] * 7 + [0])),
        ("deepseek_v41", 528, 512, 528, 528 + 512, bytes([128] * 16 + [0])),
        ("index_fp8", 132, 128, 128, 3 * 128 + 4, np.float32(2).tobytes()),
    ],
)
def test_layouts(name, row, width, codes_at, scale_at, scale_bytes):
    cache = oracle.PagedCache(np.zeros((1, 3, row), np.uint8), name)
    oracle.append(cache, np.full((1, width), 896, np.float32), slots=np.int32([1]))
    page = cache.data.tobytes()
    assert page[codes_at - 1 : codes_at + 2] == b"\x00\x7e\x7e"
    assert page[scale_at : scale_at + len(scale_bytes)] == scale_bytes
    assert oracle.gather(cache, [1, 0, 3]).tolist() == [[896] * width, [0] * width, [0] * width]


def test_e2m1_rounds_ties_to_even_and_saturates():
    ties = np.float32([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    assert E2M1_VALUES[encode_e2m1(ties)].tolist() == [0, 1, 1, 2, 2, 4, 4]
    assert encode_e2m1(np.float32([0.5, 6, 1e9, -7, -0.1, np.nan])).tolist() == [1, 7, 7, 15, 8, 0]


@pytest.mark.parametrize(
    ("name", "row", "width", "codes_at", "scale_at", "scale_bytes"),
    [
        ("deepseek_v41_fp4", 288, 512, 288, 288 + 256, bytes([0x40] * 32)),
        ("index_fp4", 68, 128, 64, 3 * 64 + 4, bytes([128] * 4)),
    ],
)
def test_fp4_layouts(name, row, width, codes_at, scale_at, scale_bytes):
    cache, values = oracle.PagedCache(np.zeros((1, 3, row), np.uint8), name), [12, -1] * (width // 2)
    oracle.append(cache, np.float32([values]), slots=np.int32([1]))
    page = cache.data.tobytes()
    assert page[codes_at - 1 : codes_at + 2] == b"\x00\x97\x97"
    assert page[scale_at : scale_at + len(scale_bytes) + 1] == scale_bytes + b"\x00"
    assert oracle.gather(cache, [1]).tolist() == [values]


def test_attention_with_equal_logits_is_a_mean():
    rows = np.arange(4)[:, None] * np.ones(512)
    cache = oracle.PagedCache(rows.astype(np.float16)[None], "fp16", np.int32([[0]]))
    q, sinks = np.zeros((2, 1, 512)), np.float32([0])
    out, lse, _ = oracle.attention(q, cache, one_request(2, 2), scale=1, sinks=sinks)
    assert out[:, 0, 0] == pytest.approx([3 / 4, 6 / 5])
    assert lse[:, 0] == pytest.approx(np.log([3, 4]))


def test_a_tree_shows_the_cache_and_the_ancestors():
    tree = masks.Tree(np.int32([-1, 0, 0, 2]))
    last = one_request(2, 4).tokens_by_row()[3]
    assert np.flatnonzero(tree.bias(last, np.arange(6))[0] == 0).tolist() == [0, 1, 2, 4, 5]
