"""`validate` names each wrong value, and accepts all that is legal."""

import re

import numpy as np
import pytest

import oracle
import sparsemla

from .harness.caches import blank_cache
from .harness.cases import INT32_MAX, INT32_MIN


def sound_step():
    """Requests of 9 and 6 tokens that share a page, then a padding request and a padding row full of junk."""
    return {
        "row_offsets": np.int32([0, 3, 5, 6]),
        "cache_lengths": np.int32([6, 4, -1]),
        "page_table": np.int32([[3, 1, 5, 99], [3, 2, -1, -7], [99, 99, 99, 99]]),
        "indices": np.int32([[0, 6, 2], [7, -1, -1], [8, 99, 8], [4, 0, 1], [5, 0, 1], [99, 99, 99], [-9, 0, 0]]),
        "lengths": np.int32([3, 3, 1, 3, 0, 99, -9]),
        "slots": np.int32([6, -1, 23, -1, 0, 6, 99]),
        "tail_slots": np.int32([1, 0, 1]),
        "parents": np.int32([-1, 0, 0, -1, -1, 5, -9]),
    }


def cache_of(page_table=None, pages=6):
    cache = blank_cache("index_32", pages, 4)
    cache.page_table = page_table
    return cache


def validate(lib, batch, cache, **options):
    placed = {name: lib.place(value) for name, value in options.items()}
    sparsemla.validate(lib.place(batch), lib.place(cache), **placed, backend=lib.backend)


def validate_step(lib, step, **options):
    keys = oracle.Keys(cache_of(step["page_table"]), step["indices"], step["lengths"])
    others = {name: step[name] for name in ("slots", "tail_slots", "parents")}
    batch = oracle.Batch(step["row_offsets"], step["cache_lengths"])
    validate(lib, batch, keys, tail=np.zeros((2, 2, 4, 32), np.float32), **others, **options)


def test_a_sound_step_passes(lib):
    validate_step(lib, sound_step(), require_pages=True)


@pytest.mark.parametrize(
    ("array", "at", "value", "message"),
    [
        ("row_offsets", 0, -1, "row_offsets[0] is -1"),
        ("row_offsets", 2, 0, "row_offsets[2] is 0"),
        ("row_offsets", 2, 8, "row_offsets[2] is 8, but indices has 7 rows"),
        ("cache_lengths", 1, 15, "cache_lengths[1] is 15"),
        ("cache_lengths", 1, INT32_MAX, f"cache_lengths[1] is {INT32_MAX}"),
        ("page_table", (1, 0), 6, "page_table[1, 0] is 6"),
        ("page_table", (0, 2), -2, "page_table[0, 2] is -2"),
        ("indices", (3, 1), 6, "indices[3, 1] is 6, but must be -1 or below 6"),
        ("indices", (0, 0), -2, "indices[0, 0] is -2"),
        ("indices", (0, 2), 0, "indices[0, 2] is 0, but an earlier column"),
        ("lengths", 1, 4, "lengths[1] is 4"),
        ("lengths", 1, -1, "lengths[1] is -1"),
        ("slots", 1, 24, "slots[1] is 24"),
        ("slots", 1, INT32_MIN, f"slots[1] is {INT32_MIN}"),
        ("slots", 4, 23, "slots[4] is 23, but an earlier row"),
        ("tail_slots", 0, 2, "tail_slots[0] is 2"),
        ("tail_slots", 0, -1, "tail_slots[0] is -1"),
        ("tail_slots", 1, 1, "tail_slots[1] is 1, but an earlier request"),
        ("parents", 1, 1, "parents[1] is 1"),
        ("parents", 2, -2, "parents[2] is -2"),
        ("parents", 4, 3, "parents[4] is 3, but the row is new token 1 of request 1"),
    ],
    ids=str,
)
def test_a_wrong_value_is_named(lib, array, at, value, message):
    step = sound_step()
    step[array][at] = value
    with pytest.raises(ValueError, match=re.escape(message)):
        validate_step(lib, step)


@pytest.mark.parametrize(
    ("at", "page", "message"),
    [
        ((0, 2), -1, "page_table[0, 2] is a hole, but the request's 9 entries need 3 pages"),
        ((0, 2), 3, "page_table[0, 2] is 3, but an earlier column"),
        ((1, 1), 5, "puts a new entry of request 1 in slot 20"),
    ],
    ids=["hole", "twice", "shared"],
)
def test_a_forgotten_page_is_wrong_if_pages_are_required(lib, at, page, message):
    step = sound_step()
    step["page_table"][at] = page
    validate_step(lib, step)
    with pytest.raises(ValueError, match=re.escape(message)):
        validate_step(lib, step, require_pages=True)


def test_rows_before_the_first_position_are_padding(lib):
    batch = oracle.Batch(np.int32([0, 3, 4]), np.int32([1, 0]), lengths_include_new=True)
    validate(lib, batch, cache_of(np.int32([[1], [99]])), require_pages=True, slots=np.int32([99, 4, 4, 4]))


def test_entries_are_pools(lib):
    batch, cache = oracle.Batch(np.int32([0, 1]), np.int32([18])), cache_of(np.int32([[1, -1]]))
    validate(lib, batch, oracle.Keys(cache, np.int32([[3]])), kpool=4, require_pages=True)
    validate(lib, batch, oracle.Keys(cache, lengths=np.int32([4])), kpool=4)
    with pytest.raises(ValueError, match=re.escape("indices[0, 0] is 4")):
        validate(lib, batch, oracle.Keys(cache, np.int32([[4]])), kpool=4)
    with pytest.raises(ValueError, match=re.escape("lengths[0] is 5")):
        validate(lib, batch, oracle.Keys(cache, lengths=np.int32([5])), kpool=4)


def test_a_request_past_the_tail_has_no_slot(lib):
    step = sound_step()
    batch, tail = oracle.Batch(step["row_offsets"], step["cache_lengths"]), np.zeros((1, 2, 4, 32), np.float32)
    with pytest.raises(ValueError, match=re.escape("tail_slots[1] is 1 by default, but tail has 1 slot")):
        validate(lib, batch, cache_of(step["page_table"]), tail=tail)


@pytest.mark.parametrize("name", ["slots", "indices"])
def test_many_slots_far_apart_need_no_batch(lib, rng, name):
    cache = cache_of(pages=150_000)
    slots = rng.choice(cache.slot_count, 5000, replace=False).astype(np.int32)
    placed = lib.place(cache)

    def check():
        if name == "slots":
            sparsemla.validate(None, placed, slots=lib.place(slots), backend=lib.backend)
        else:
            keys = sparsemla.Keys(placed, lib.place(slots[None]), physical=True)
            sparsemla.validate(None, keys, backend=lib.backend)

    check()
    for wrong in (slots[:-1].min(), slots[:-1].max(), cache.slot_count):
        slots[-1] = wrong
        with pytest.raises(ValueError, match=rf"{name}\[(0, )?4999\] is {wrong},"):
            check()
