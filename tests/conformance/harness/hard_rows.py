"""Rows of scores that break inexact top-k algorithms. Each is hard for k = 2048."""

import numpy as np

from .caches import normal

COLUMNS = 40_000


def _distinct_in_one_binade(rng):
    """All share their leading bits, so they overflow a buffer for one radix bucket."""
    row = np.linspace(1, 1.245, 16_385, endpoint=False, dtype=np.float32)
    return np.stack([rng.permutation(row) for _ in range(33)])


def _last_bits_only(rng):
    return (np.int32(0x3F800000) + rng.integers(0, 300, (2, COLUMNS), np.int32)).view(np.float32)


def _plateau(rng):
    rows = np.zeros((2, 8320), np.float32)
    for row in rows:
        row[rng.choice(len(row), 100, replace=False)] = rng.uniform(0.1, 5, 100)
    return rows


def _monotonic(rng):
    row = np.sort(normal(rng, COLUMNS))
    return np.stack([row, row[::-1], np.arange(COLUMNS, dtype=np.float32)])


def _periodic(rng):
    """A strided sample sees none of the large values, or nothing else."""
    rows = normal(rng, (8, COLUMNS))
    columns = np.arange(COLUMNS)
    for i, period in enumerate((8, 16, 64, 1024)):
        rows[2 * i, columns % period == period - 1] += 50
        rows[2 * i + 1, columns % period == 0] += 50
    return rows


def _clustered(rng):
    rows = normal(rng, (3, COLUMNS))
    rows[0, :2100] += 50
    rows[1, 17_001:19_049] += 50
    rows[2, -2047:] += 50
    return rows


def _constant(rng):
    return np.float32([[0], [-3], [np.inf], [-np.inf]]) * np.ones(COLUMNS, np.float32)


def _mostly_nan(rng):
    rows = normal(rng, (3, COLUMNS))
    for row, count in zip(rows, (10, 2047, 2049), strict=True):
        row[rng.permutation(COLUMNS)[count:]] = np.nan
    return rows


def _all_magnitudes(rng):
    return normal(rng, (2, COLUMNS)) * np.exp2(rng.integers(-100, 100, COLUMNS)).astype(np.float32)


HARD_ROWS = {
    function.__name__.lstrip("_"): function
    for function in (
        _distinct_in_one_binade,
        _last_bits_only,
        _plateau,
        _monotonic,
        _periodic,
        _clustered,
        _constant,
        _mostly_nan,
        _all_magnitudes,
    )
}
