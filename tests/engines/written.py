"""Rows for an engine's cache writers, and the bytes that the library writes for them."""

import numpy as np
import torch

import sparsemla
from oracle.numbers import E2M1_VALUES

PAGES, PAGE_SIZE = 3, 8


def varied_rows(rng, width, count=PAGES * PAGE_SIZE, exponents=(-6, 6)):
    """bf16 rows whose groups of 32 channels differ in size. The first few lie on e2m1's ties."""
    sizes = np.exp2(rng.uniform(*exponents, (count, width // 32))).repeat(32, axis=1)
    rows = rng.standard_normal((count, width)) * sizes
    ties = (E2M1_VALUES[:7] + E2M1_VALUES[1:8]) / 2
    rows[:4] = np.outer([1, 0.25, 1.5, 1.0625], np.resize([6, -6, *ties, *-ties], width))
    return torch.from_numpy(rows).bfloat16()


def shuffled_slots(rng):
    slots = torch.from_numpy(rng.permutation(PAGES * PAGE_SIZE))
    slots[-1] = -1
    return slots


def blank_pages(row_bytes):
    return torch.zeros(PAGES, PAGE_SIZE, row_bytes, dtype=torch.uint8)


def appended(cache_format, row_bytes, rows, slots):
    return sparsemla.append(sparsemla.PagedCache(blank_pages(row_bytes), cache_format), rows, slots=slots).data
