"""`append` writes exact bytes, and `gather` reads them back."""

import numpy as np
import pytest

import oracle

from .harness import Call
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
