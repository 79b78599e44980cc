"""`copy_entries` moves whole entries, scales included, and nothing else."""

import numpy as np
import pytest

import sparsemla

from .harness import Call
from .harness.caches import LAYOUTS, random_cache
from .harness.cases import INT32_MAX, INT32_MIN
from .harness.prepared import copy_call
from .test_calls import launch_after_a_late_write

both_ways = pytest.mark.parametrize("disjoint", [False, True])


@both_ways
@pytest.mark.parametrize("layout", LAYOUTS)
def test_formats(lib, rng, layout, disjoint):
    lib.check(copy_call(rng, layout, disjoint=disjoint))
    lib.check(copy_call(rng, layout, 7, disjoint=disjoint, page_size=3, page_gap=4, offset=4, head_axis=True))


def test_padding_stays_as_it_is(lib, rng):
    call = copy_call(rng, "glm5_656", row_gap=16)
    call["cache"].data[..., 528:] = rng.integers(0, 256, call["cache"].data[..., 528:].shape)
    lib.check(call)


@both_ways
def test_a_pair_with_an_invalid_slot_is_skipped(lib, rng, disjoint):
    call = copy_call(rng, "deepseek_v4", disjoint=disjoint)
    invalid = [-1, -7, call["cache"].slot_count, INT32_MAX, INT32_MIN]
    call["sources"][:5], call["destinations"][3:8] = invalid, invalid
    lib.check(call)


def test_every_source_is_read_before_any_destination_is_written(lib, rng):
    """A cycle through more entries than a GPU works on at once."""
    cache, slots = random_cache(rng, "index_32", [100_000]), np.arange(100_000, dtype=np.int32)
    (moved,) = lib.check(Call("copy_entries", cache=cache, sources=slots, destinations=np.roll(slots, -1)))
    np.testing.assert_array_equal(moved.read(slots[:50] + 1), cache.read(slots[:50]))


def test_no_entries(lib, rng):
    lib.check(copy_call(rng).but(sources=np.int32([]), destinations=np.int32([])))


def test_only_overlapping_slots_need_a_workspace(lib, rng):
    arguments = lib.stage(copy_call(rng, "deepseek_v4")).arguments
    assert sparsemla.workspace_size(sparsemla.copy_entries, **arguments) == 40 * 584
    assert sparsemla.workspace_size(sparsemla.copy_entries, **(arguments | {"disjoint": True})) == 0


@pytest.mark.gpu
@both_ways
@pytest.mark.parametrize("name", ["sources", "destinations"])
def test_slots_that_the_kernel_just_before_writes(lib, rng, name, disjoint):
    call = copy_call(rng, count=9, disjoint=disjoint)
    staged = lib.stage(call)
    launch_after_a_late_write(lib, staged, staged.arguments[name])
    lib.compare(call, staged.results())
