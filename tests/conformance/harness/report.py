"""Failure messages that say where a result is wrong, and by how much."""

import numpy as np
import pytest

from .call import arrays_in

Mismatch = pytest.fail.Exception


def fail(message):
    """Fails without a traceback, which would only show the harness."""
    raise Mismatch(message, pytrace=False) from None


def spans(numbers, limit=12):
    """Sorted integers as runs: '0-3, 7, 9-10'."""
    numbers = np.unique(numbers)
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1) if len(numbers) else []
    shown = [f"{run[0]}" if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:limit]]
    return ", ".join(shown) + (f", ... {numbers[-1]}" if len(runs) > limit else "")


def describe(name, got, want, wrong, axes=()):
    """Where `wrong` is set along each axis, and the first few values there."""
    got, want, wrong = np.atleast_1d(got, want, wrong)
    places = np.nonzero(wrong)
    names = [*axes, *(f"axis {i}" for i in range(len(axes), wrong.ndim))]
    lines = [f"{name}: {len(places[0])} of {wrong.size} elements are wrong, shape {wrong.shape}"]
    lines += [f"  {axis}: {spans(place)}" for axis, place in zip(names, places, strict=False)]
    if got.dtype.kind not in "iub":
        values = got[wrong].astype(np.float64)
        counts = (np.isnan(values).sum(), np.isinf(values).sum(), (values == 0).sum())
        lines.append("  {} NaN (unwritten outputs are NaN), {} infinite, {} zero".format(*counts))
    for at in list(zip(*(place[:5].tolist() for place in places), strict=True)):
        lines.append(f"  {list(at)}: got {got[at]}, expected {want[at]}")
    return "\n".join(lines)


def assert_equal(name, got, want, axes=("rows", "columns")):
    """Equal values, with NaN equal to NaN."""
    assert got.shape == want.shape, name
    wrong = (got != want) & ~((got != got) & (want != want))
    if wrong.any():
        fail(describe(name, got, want, wrong, axes))


def assert_same_bits(got, want):
    """For arrays, or for lists of results."""
    for number, (a, b) in enumerate(zip(arrays_in(got), arrays_in(want), strict=True)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        bits = np.dtype(f"u{a.dtype.itemsize}")
        wrong = a.view(bits) != b.view(bits)
        if wrong.any():
            fail(describe(f"the bits of result {number}", a, b, wrong))
