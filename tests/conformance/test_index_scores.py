"""`quantize_index_queries` and `index_scores`."""

import numpy as np
import pytest

from oracle import E4M3

from .harness import Call
from .harness.caches import (
    INDEX_LAYOUTS,
    PAGE_SIZES,
    key_scales,
    normal,
    poison_all_but,
    punch_holes,
)
from .harness.cases import (
    FLOAT_TYPES,
    HEAD_COUNTS,
    INT32_MAX,
    INT32_MIN,
    awkward_rows,
    indexer_call,
    with_gaps,
)


@pytest.mark.parametrize("hadamard", [False, True])
@pytest.mark.parametrize("scale_rule", ["pow2", "amax"])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("heads", "width"), [(64, 128), (3, 64), (1, 32)])
def test_quantize(lib, rng, heads, width, dtype, scale_rule, hadamard):
    q, weights = normal(rng, (7, heads, width), FLOAT_TYPES[dtype], 5), normal(rng, (7, heads))
    options = {"scale_rule": scale_rule, "hadamard": hadamard}
    lib.check(Call("quantize_index_queries", q=with_gaps(q, 16, 8), weights=weights, **options))


@pytest.mark.parametrize("scale_rule", ["pow2", "amax"])
def test_quantize_awkward_values(lib, rng, scale_rule):
    q = awkward_rows(rng, 128)[:, None]
    weights = normal(rng, q.shape[:2])
    lib.check(Call("quantize_index_queries", q=q, weights=weights, scale_rule=scale_rule))


@pytest.mark.parametrize("heads", HEAD_COUNTS)
def test_heads(lib, rng, heads):
    lib.check(indexer_call(rng, [(700, 1), (250, 3), (120, 11)], heads=heads))


@pytest.mark.parametrize("page_size", [*PAGE_SIZES, 256])
@pytest.mark.parametrize("layout", INDEX_LAYOUTS)
def test_layouts(lib, rng, layout, page_size):
    lib.check(indexer_call(rng, layout=layout, page_size=page_size, scale_rule="amax"))


@pytest.mark.parametrize(
    "strides",
    [{"page_gap": 4}, {"page_gap": 4096, "head_axis": True}, {"offset": 4}],
    ids=["gap4", "gap4096", "offset4"],
)
@pytest.mark.parametrize("layout", ["index_128", "split_128"])
def test_page_strides(lib, rng, layout, strides):
    lib.check(indexer_call(rng, layout=layout, **strides))


@pytest.mark.parametrize("include_new", [False, True])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("kpool", [1, 3, 4])
@pytest.mark.parametrize("heads", [16, 64])
def test_candidates(lib, rng, heads, kpool, causal, include_new):
    call = indexer_call(rng, heads=heads, kpool=kpool, include_new=include_new)
    lib.check(call.but(causal=causal))


@pytest.mark.parametrize("new", [1, 2, 3, 4, 5, 7, 8])
@pytest.mark.parametrize("heads", [32, 64])
def test_drafts(lib, rng, heads, new):
    lib.check(indexer_call(rng, [(1021, new), (126, new), (2500, new)], heads=heads))


@pytest.mark.parametrize("heads", [16, 32, 64])
def test_prefill(lib, rng, heads):
    lib.check(indexer_call(rng, [(0, 135), (500, 70)], heads=heads))


@pytest.mark.parametrize("given", [("starts",), ("ends",), ("starts", "ends")], ids="+".join)
def test_ranges(lib, rng, given):
    bounds = {
        "starts": np.int32([0, 1, 64, 129, 300, -5, INT32_MIN, INT32_MAX, 200, 511]),
        "ends": np.int32([1, 600, 128, 131, 300, 77, INT32_MAX, INT32_MAX, 100, -1]),
    }
    lib.check(indexer_call(rng, [(520, 10)]).but(**{name: bounds[name] for name in given}))


@pytest.mark.parametrize("page_size", PAGE_SIZES)
def test_holes(lib, rng, page_size):
    call = indexer_call(rng, page_size=page_size)
    punch_holes(rng, call["cache"])
    lib.check(call)


def test_padding_rows(lib, rng):
    call = indexer_call(rng, [(70, 2), (5, 2), (5, 3), (5, 1)], include_new=True, spare_rows=3)
    call["batch"].cache_lengths[1:] = -1, 1, 0
    for causal in (True, False):
        (scores,) = lib.check(call.but(causal=causal))
        assert np.isfinite(scores[:, 0]).nonzero()[0].tolist() == [0, 1, 6]


def test_columns_far_past_the_context_are_written(lib, rng):
    lib.check(indexer_call(rng, capacity=20_000, pages=9, page_size=61))


def test_stale_memory(lib, rng):
    call = indexer_call(rng, [(130, 2), (0, 1)])
    cache = call["cache"]
    poison_all_but(cache, np.append(cache.slots_of(0, np.arange(132)), cache.slots_of(1, [0])))
    lib.check(call)


def test_nan_in_one_row_stays_there(lib, rng):
    call = indexer_call(rng, [(130, 4), (70, 1)], heads=20)
    call["q"][1] = call["weights"][1] = np.nan
    lib.check(call, rows=[0, 2, 3, 4])


def test_strided_arguments_and_output(lib, rng):
    call = indexer_call(rng)
    call["cache"].page_table = with_gaps(call["cache"].page_table)
    call = call.but(q=with_gaps(call["q"], 32, 16), weights=with_gaps(call["weights"]))
    lib.check(call, out=[with_gaps(*call.empty_outputs())])


@pytest.mark.parametrize(("weight", "scale"), [(1e-20, 1e12), (1e20, 1e-12), (1e-9, -1e-9)])
def test_huge_and_tiny_weights_and_scales(lib, rng, weight, scale):
    call = indexer_call(rng, [(300, 2)], heads=64)
    key_scales(call["cache"])[...] *= np.float32(scale)
    lib.check(call.but(weights=call["weights"] * np.float32(weight)))


@pytest.mark.parametrize("value", [448, 2**-9])
def test_products_at_the_ends_of_e4m3(lib, rng, value):
    call = indexer_call(rng, [(300, 2)], heads=64)
    codes = call["cache"].planes()["codes"]
    codes[...] = rng.choice([value, value, -value], codes.shape).astype(E4M3).view(np.uint8)
    call["q"][...] = value
    lib.check(call)
