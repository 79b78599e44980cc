"""`top_k` is exact."""

import numpy as np
import pytest

from oracle.topk import is_integer

from .harness import Call
from .harness.caches import normal
from .harness.cases import FLOAT_TYPES, INT32_MAX, INT32_MIN, with_gaps
from .harness.hard_rows import HARD_ROWS

TYPES = FLOAT_TYPES | {"int32": np.dtype(np.int32), "int64": np.dtype(np.int64)}

both_orders = pytest.mark.parametrize("order", ["value", "index"])
both_directions = pytest.mark.parametrize("largest", [True, False], ids=["largest", "smallest"])


def random_values(rng, shape, dtype):
    if is_integer(dtype):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return normal(rng, shape, dtype, 3)


def test_example(lib):
    call = Call("top_k", x=np.float32([[1, 3, 2, 3, 0]]), k=4, row_k=np.int32([2]))
    values, indices = lib.run(call)
    assert values.tolist() == [[3, 3, -np.inf, -np.inf]]
    assert indices.tolist() == [[1, 3, -1, -1]]


@both_orders
@both_directions
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("columns", "k"), [(100, 7), (5000, 300), (40_001, 2048)])
def test_types(lib, rng, columns, k, dtype, largest, order):
    x = random_values(rng, (3, columns), TYPES[dtype])
    lib.check(Call("top_k", x=x, k=k, largest=largest, order=order))


@both_orders
@pytest.mark.parametrize("k", [0, 1, 2, 31, 33, 50, 1024, 2049, 4097, 19_999, 20_000, 25_000])
def test_any_k(lib, rng, k, order):
    lib.check(Call("top_k", x=normal(rng, (2, 20_000)), k=k, order=order))


@pytest.mark.parametrize("columns", [0, 1, 2, 31, 32, 33, 255, 1023, 1025, 8193, 129_280, 2**20 + 3])
def test_any_number_of_columns(lib, rng, columns):
    lib.check(Call("top_k", x=normal(rng, (2, columns)), k=50))


def test_a_whole_long_row_in_order(lib, rng):
    lib.check(Call("top_k", x=normal(rng, (2, 163_840), FLOAT_TYPES["bf16"]), k=163_840))


@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (2, 1, 4), (0,), (300,), (70_000,)], ids=str)
def test_any_rank(lib, rng, shape):
    columns = 4 if shape == (70_000,) else 300
    call = Call("top_k", x=normal(rng, (*shape, columns)), k=3)
    lib.check(call, rows=[0, 65_535, 65_536, 69_999] if shape == (70_000,) else None)


@both_orders
@pytest.mark.parametrize("columns", [200, 30_000])
def test_row_k(lib, rng, columns, order):
    row_k = np.int32([[0, 1, 17, 64], [65, INT32_MAX, -1, INT32_MIN]])
    lib.check(Call("top_k", x=normal(rng, (2, 4, columns)), k=64, row_k=row_k, order=order))


@pytest.mark.parametrize("dtype", ["f32", "bf16", "int64"])
@pytest.mark.parametrize("given", [("starts",), ("ends",), ("starts", "ends")], ids="+".join)
def test_ranges(lib, rng, given, dtype):
    bounds = {
        "starts": np.int32([0, 1, 63, 9001, 300, -5, INT32_MIN, INT32_MAX, 200, 19_990]),
        "ends": np.int32([1, 20_000, 129, 19_003, 300, 77, INT32_MAX, INT32_MAX, -1, 20_001]),
    }
    x = random_values(rng, (10, 20_000), TYPES[dtype])
    lib.check(Call("top_k", x=x, k=100, **{name: bounds[name] for name in given}))


@both_orders
@both_directions
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("columns", "k"), [(60, 50), (20_000, 3000), (20_000, 15_000)])
def test_zeros_infinities_nan_and_subnormals(lib, rng, columns, k, dtype, largest, order):
    tiny = 2.0**-24 if dtype == "fp16" else 2.0**-130
    special = np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1, -1, tiny, -tiny])
    x = rng.choice(special, (4, columns)).astype(TYPES[dtype])
    x[2] = rng.choice(special[:2], columns)
    x[3] = np.nan
    lib.check(Call("top_k", x=x, k=k, largest=largest, order=order))


@both_directions
@pytest.mark.parametrize("dtype", ["f32", "fp16"])
def test_every_bit_pattern(lib, rng, dtype, largest):
    x = rng.integers(0, 256, (2, 60_000), np.uint8).view(TYPES[dtype])
    lib.check(Call("top_k", x=x, k=9000, largest=largest))


@both_directions
@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(("columns", "k"), [(40, 50), (9000, 8500), (9000, 1500)])
def test_the_limits_of_integers_compete(lib, rng, columns, k, dtype, largest):
    limits = np.iinfo(TYPES[dtype])
    values = np.array([limits.min, limits.min + 1, -1, 0, 1, limits.max - 1, limits.max], dtype)
    lib.check(Call("top_k", x=rng.choice(values, (3, columns)), k=k, largest=largest))


@both_orders
@pytest.mark.parametrize("name", HARD_ROWS)
def test_hard_rows(lib, rng, name, order):
    lib.check(Call("top_k", x=HARD_ROWS[name](rng), k=2048, order=order))


@pytest.mark.parametrize("name", HARD_ROWS)
def test_hard_rows_with_a_small_k(lib, rng, name):
    lib.check(Call("top_k", x=HARD_ROWS[name](rng)[:3], k=50))


def spreads_of_values(rng, shape):
    """Results that are even, tied in runs, crowded beside outliers, or on both sides of zero."""
    even = rng.uniform(1000, 2000, shape)
    crowded = 1000 + rng.integers(0, 700, shape) / 64
    crowded[:, ::997] = 60_000
    both_signs = rng.standard_normal(shape) * np.exp2(rng.integers(-9, 12, shape)) - 1
    return np.concatenate([even, np.sort(even // 100), even // 8, crowded, both_signs])


@both_directions
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("k", [101, 513, 2047, 4096])
def test_sorting_any_spread_of_values(lib, rng, k, dtype, largest):
    x = spreads_of_values(rng, (2, 9000)).astype(TYPES[dtype])
    row_k = np.int32([k, k // 3] * (len(x) // 2))
    lib.check(Call("top_k", x=x, k=k, row_k=row_k, largest=largest))


@both_directions
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("k", [2049, 4097, 8192, 8193, 16_384, 16_385])
def test_merging_sorted_runs(lib, rng, k, dtype, largest):
    x = spreads_of_values(rng, (1, 17_000)).astype(TYPES[dtype])
    lib.check(Call("top_k", x=x, k=k, row_k=np.int32([k, k - 1, k // 2 + 1, k, 1]), largest=largest))


@pytest.mark.parametrize("dtype", ["bf16", "int64"])
@pytest.mark.parametrize("k", [4099, 20_001, 65_537])
def test_merging_into_strided_rows_of_int64_indices(lib, rng, k, dtype):
    call = Call("top_k", x=random_values(rng, (3, 66_000), TYPES[dtype]), k=k, row_k=np.int32([k, 0, 4097]))
    lib.check(call, out=[with_gaps(np.empty((3, k), kind)) for kind in (TYPES[dtype], np.int64)])


@pytest.mark.parametrize("rows", [48, 67])
def test_a_large_k_in_many_long_rows(lib, rng, rows):
    lib.check(Call("top_k", x=normal(rng, (rows, 151_936)), k=4097), rows=[0, 33, rows - 1])


@pytest.mark.gpu
def test_more_rows_to_merge_than_a_workspace_holds(lib, rng):
    x = np.tile(normal(rng, (7, 4100)), (1171, 1))
    lib.check(Call("top_k", x=x, k=4100), rows=[0, 8183, 8184, len(x) - 1])


@pytest.mark.parametrize("bits", [1, 8, 9, 31, 32, 33, 62])
@pytest.mark.parametrize("step", [1, 2**20])
def test_sorting_any_range_of_integers(lib, rng, bits, step):
    x = rng.integers(0, 2**bits, (3, 2048), np.int64) // step * step - 5
    lib.check(Call("top_k", x=x, k=2048, row_k=np.int32([2048, 1, 2])))


@pytest.mark.parametrize("dtype", ["f32", "int64"])
@pytest.mark.parametrize(("columns", "k"), [(5000, 1100), (70_000, 1100), (70_000, 5000)])
def test_any_number_of_close_values_at_the_cut(lib, rng, columns, k, dtype):
    sizes = [1, 31, 32, 33, 511, 513, 1023, 1024, 1025]
    x = rng.integers(0, 2**20, (3 * len(sizes), columns))
    for row, size in zip(x, 3 * sizes, strict=True):
        places = rng.permutation(columns)
        row[places[: k - 1025]] += 2**23
        row[places[k : k + size]] = 2**22 + rng.integers(0, 200, size)
    row_k = k - 1025 + np.int32([1] * len(sizes) + [s * 2 // 3 for s in sizes] + sizes)
    lib.check(Call("top_k", x=x.astype(TYPES[dtype]), k=k, row_k=row_k))


def test_64_rows_in_a_narrow_band(lib, rng):
    x = (np.int32(0x3F800000) + rng.integers(0, 2**14, (64, 262_144), np.int32)).view(np.float32)
    lib.check(Call("top_k", x=x, k=2048), rows=[0, 1, 31, 63])


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("offset", [0, 1, 3])
def test_misaligned_rows(lib, rng, offset, dtype):
    call = Call("top_k", x=with_gaps(normal(rng, (5, 50_257), TYPES[dtype]), 6, offset), k=51)
    lib.check(call, out=[with_gaps(output) for output in call.empty_outputs()])


def test_leading_axes_with_unrelated_strides(lib, rng):
    lib.check(Call("top_k", x=normal(rng, (4, 6, 500))[::2, 1:4].transpose(1, 0, 2), k=9))


@both_orders
def test_int64_indices(lib, rng, order):
    call = Call("top_k", x=normal(rng, (3, 3000)), k=40, row_k=np.int32([40, 3, 0]), order=order)
    lib.check(call, out=[np.empty((3, 40), np.float32), np.empty((3, 40), np.int64)])
