"""`append` writes exact bytes, and `gather` reads them back."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import oracle

from .harness import Call, assert_same_bits
from .harness.caches import (
    INDEX_LAYOUTS,
    LAYOUTS,
    PAGE_SIZES,
    punch_holes,
    random_cache,
    uneven_rows,
)
from .harness.cases import (
    E4M3_VALUES,
    FLOAT_TYPES,
    INT32_MAX,
    INT32_MIN,
    append_call,
    awkward_rows,
    with_gaps,
)

QUANTISED = [name for name in LAYOUTS if not name.startswith(("bf16", "fp16"))]
WITH_F32_SCALES = [name for name in QUANTISED if name != "deepseek_v4"]

every_layout = pytest.mark.parametrize("layout", LAYOUTS)


@every_layout
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_formats(lib, rng, layout, dtype):
    lib.check(append_call(rng, layout=layout, dtype=FLOAT_TYPES[dtype]))


@pytest.mark.parametrize("layout", WITH_F32_SCALES)
def test_scales_that_are_no_power_of_two(lib, rng, layout):
    lib.check(append_call(rng, [(3, 200)], layout=layout, scale_rule="amax").but(scale_rule="amax"))


@pytest.mark.parametrize(
    ("layout", "scale_rule"),
    [(name, "pow2") for name in QUANTISED] + [(name, "amax") for name in WITH_F32_SCALES],
)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_rounding_saturation_and_nan(lib, rng, layout, scale_rule, dtype):
    with np.errstate(over="ignore"):
        rows = awkward_rows(rng, LAYOUTS[layout].width).astype(FLOAT_TYPES[dtype])
    call = append_call(rng, [(0, len(rows))], layout=layout).but(rows=rows, scale_rule=scale_rule)
    if call["cache"].format == "fp8":
        call["cache"].scale = 1.0
        call["rows"][14:17, 448:] = np.nan
    lib.check(call)


@pytest.mark.parametrize("scale", [2.0**-100, 3e-19, 0.37, 3e18, 1e30])
def test_any_scale_for_the_whole_cache(lib, rng, scale):
    call = append_call(rng, layout="fp8_576")
    call["cache"].scale = scale = float(np.float32(scale))
    lib.check(call.but(rows=(call["rows"].astype(np.float32) * scale).astype(call["rows"].dtype)))


def read_back(lib, rng, layout, rows, scale=None, **options):
    """`rows`, as `gather` finds them after `append`."""
    cache, slots = random_cache(rng, layout, [len(rows)]), np.arange(len(rows), dtype=np.int32)
    cache.scale = scale or cache.scale
    (cache,) = lib.check(Call("append", cache=cache, rows=rows, slots=slots, **options))
    return lib.run(Call("gather", cache=cache, slots=slots))[0]


def test_an_fp8_cache_is_written_only_with_a_scale(lib, rng):
    call = append_call(rng, layout="fp8_576")
    call["cache"].scale = None
    staged = lib.stage(call.but(cache=replace(call["cache"], scale=1.0)))
    staged.arguments["cache"].scale = None
    with pytest.raises(ValueError, match=r"cache\.scale is required"):
        staged.launch()
    assert_same_bits(staged.results()[0].data, call["cache"].data)
    lib.check(Call("gather", cache=call["cache"], slots=np.int32([0, 5])))


@pytest.mark.parametrize("layout", QUANTISED)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_infinity_reads_back_as_nan(lib, rng, layout, dtype):
    rows = np.ones((4, LAYOUTS[layout].width), FLOAT_TYPES[dtype])
    rows[0, 3], rows[1, -1], rows[2] = np.inf, -np.inf, np.inf
    np.testing.assert_array_equal(read_back(lib, rng, layout, rows), np.where(rows == 1, 1, np.nan))


@pytest.mark.parametrize("layout", ["fp8_512", "glm5_528", "deepseek_v4", "index_128"])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_the_largest_values_read_back_finite(lib, rng, layout, dtype):
    """Their nearest e4m3 number, times the scale, is past the range of f32."""
    rows = np.zeros((2, LAYOUTS[layout].width), FLOAT_TYPES[dtype])
    rows[:, :100] = np.outer([1, -1], np.linspace(0.9, 1, 100)) * float(ml_dtypes.finfo(rows.dtype).max)
    got = read_back(lib, rng, layout, rows, scale=2.0**120 if layout == "fp8_512" else None)
    np.testing.assert_allclose(got.astype(np.float64), rows.astype(np.float64), rtol=2**-4)


def test_a_quotient_past_the_range_of_f32_saturates(lib, rng):
    got = read_back(lib, rng, "fp8_512", np.full((1, 512), -1e30, np.float32), scale=2.0**-100)
    assert (got == -448 * 2.0**-100).all()


@pytest.mark.parametrize("scale_rule", ["pow2", "amax"])
@pytest.mark.parametrize("layout", ["index_128", "index_32"])
def test_a_rotation_may_pass_the_range_of_fp16(lib, rng, layout, scale_rule):
    width = LAYOUTS[layout].width
    rows = rng.uniform(-60_000, 60_000, (9, width)).astype(np.float16)
    rows[0], rows[1], rows[2, 5] = 60_000, 1e-3, np.inf
    got = read_back(lib, rng, layout, rows, hadamard=True, scale_rule=scale_rule)
    np.testing.assert_allclose(got[0], np.eye(width)[0] * 60_000 * width**0.5, rtol=2**-4)
    assert np.isnan(got[2]).all()
    assert np.isfinite(np.delete(got, 2, axis=0)).all()
    weights = np.ones((3, 3), np.float32)
    queries = Call("quantize_index_queries", q=rows.reshape(3, 3, width), weights=weights)
    lib.check(queries.but(hadamard=True, scale_rule=scale_rule))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_infinity_in_an_index_query_becomes_nan(lib, dtype):
    q = np.ones((2, 3, 128), FLOAT_TYPES[dtype])
    q[0, 1, 7], q[1, 2, 100] = np.inf, -np.inf
    codes, _ = lib.check(Call("quantize_index_queries", q=q, weights=np.ones((2, 3), np.float32)))
    np.testing.assert_array_equal(np.isnan(codes.astype(np.float32)), q != 1)


def test_quotients_next_to_a_rounding_boundary(lib, rng):
    """Multiplying by the scale's reciprocal would get some of these wrong."""
    amax = rng.uniform(1, 2, (200, 1)).astype(np.float32)
    midpoints = np.float32(E4M3_VALUES[:126] + E4M3_VALUES[1:127]) / 2
    rows = np.hstack([amax, np.full_like(amax, -0.0), midpoints * (amax / np.float32(448))])
    lib.check(append_call(rng, [(0, 200)], layout="index_128").but(rows=rows, scale_rule="amax"))


@pytest.mark.parametrize("page_size", PAGE_SIZES)
@pytest.mark.parametrize("layout", ["bf16_576", "deepseek_v32", "deepseek_v4", "index_128", "split_32"])
def test_page_sizes_and_strides(lib, rng, layout, page_size):
    call = append_call(rng, layout=layout, page_size=page_size, page_gap=4, offset=4, head_axis=True)
    lib.check(call.but(rows=with_gaps(call["rows"])))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("layout", ["fp8_576", "deepseek_v32", "index_128"])
def test_a_misaligned_cache_takes_rows_of_every_type(lib, rng, layout, dtype):
    lib.check(append_call(rng, layout=layout, dtype=FLOAT_TYPES[dtype], offset=4))


@pytest.mark.parametrize("layout", ["fp16_512", "glm5_528"])
def test_row_strides(lib, rng, layout):
    lib.check(append_call(rng, layout=layout, row_gap=20))


@pytest.mark.parametrize("dtype", [np.int8, oracle.E4M3], ids=["int8", "e4m3"])
def test_packed_formats_take_any_one_byte_type(lib, rng, dtype):
    call = append_call(rng)
    call["cache"].data = call["cache"].data.view(dtype)
    lib.check(call)


@pytest.mark.parametrize("scale_rule", ["pow2", "amax"])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("layout", INDEX_LAYOUTS)
def test_hadamard(lib, rng, layout, dtype, scale_rule):
    call = append_call(rng, layout=layout, dtype=FLOAT_TYPES[dtype])
    lib.check(call.but(hadamard=True, scale_rule=scale_rule))


def test_padding_rows_write_nothing(lib, rng):
    call = append_call(rng, [(70, 2), (5, 2), (5, 3), (5, 1)], include_new=True, spare_rows=3)
    call["batch"].cache_lengths[1:] = -1, 1, 0
    lib.check(call)


def test_holes_are_not_written(lib, rng):
    call = append_call(rng, [(5, 100), (0, 50)], page_size=8)
    punch_holes(rng, call["cache"])
    lib.check(call)


def test_rows_past_the_page_table_are_dropped(lib, rng):
    call = append_call(rng, [(60, 4), (0, 3)], capacity=64)
    call["batch"].cache_lengths[0] = 62
    lib.check(call)


@every_layout
def test_slots(lib, rng, layout):
    cache = random_cache(rng, layout, [100], 7)
    cache.page_table = None
    invalid = [-1, -7, cache.slot_count, INT32_MAX, INT32_MIN]
    slots = np.int32([0, *invalid, cache.slot_count - 1, *rng.permutation(np.arange(1, 100))[:20]])
    lib.check(Call("append", cache=cache, rows=uneven_rows(rng, 27, cache.width), slots=slots))


def test_a_slot_given_twice_harms_no_other(lib, rng):
    cache = random_cache(rng, "deepseek_v32", [10], 4)
    call = Call("append", cache=cache, rows=uneven_rows(rng, 4, 576), slots=np.int32([5, 2, 5, 6]))
    (written,) = lib.run(call)
    written.write_parts(np.array([5]), call.expected().read_parts(np.array([5])))
    lib.compare(call, [written])


@every_layout
@pytest.mark.parametrize("page_size", [1, 61])
def test_gather(lib, rng, layout, page_size):
    cache = random_cache(rng, layout, [130], page_size, scale_rule="amax", page_gap=4)
    invalid = [-1, cache.slot_count, INT32_MAX, INT32_MIN]
    slots = np.int32([0, *invalid, cache.slot_count - 1, *rng.integers(0, 130, 40)])
    lib.check(Call("gather", cache=cache, slots=slots))


@pytest.mark.parametrize("layout", ["fp8_512", "deepseek_v4", "index_128"])
def test_gather_decodes_every_byte(lib, rng, layout):
    cache = random_cache(rng, layout, [200], 8)
    planes = cache.planes()
    planes["codes"][...] = rng.integers(0, 256, planes["codes"].shape)
    if "e8m0" in planes:
        planes["e8m0"][...] = rng.integers(0, 246, planes["e8m0"].shape)
    call = Call("gather", cache=cache, slots=np.arange(200, dtype=np.int32))
    lib.check(call, out=[with_gaps(*call.empty_outputs())])
