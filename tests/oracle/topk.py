"""Exact top-k by a stable sort."""

import numpy as np


def is_integer(dtype):
    return np.issubdtype(dtype, np.integer)


def padding_value(dtype, largest):
    if is_integer(dtype):
        return np.iinfo(dtype).min if largest else np.iinfo(dtype).max
    return -np.inf if largest else np.inf


def ranked_columns(row, largest=True, start=0, end=None):
    """The competing columns of one row, best first and lowest first among equals."""
    columns = np.arange(len(row))
    competes = (columns >= start) & (columns < (len(row) if end is None else end))
    if is_integer(row.dtype):
        keys = ~row if largest else row  # unlike negation, the complement cannot overflow
    else:
        with np.errstate(invalid="ignore"):  # signalling NaN
            keys = row.astype(np.float64) * (-1 if largest else 1)
        competes &= keys < np.inf
    columns = columns[competes]
    return columns[np.argsort(keys[columns], kind="stable")]


def top_k(x, k, *, row_k=None, starts=None, ends=None, largest=True, order="value"):
    values = np.full((*x.shape[:-1], k), padding_value(x.dtype, largest), x.dtype)
    indices = np.full(values.shape, -1, np.int32)
    for at in np.ndindex(x.shape[:-1]):
        start = 0 if starts is None else int(starts[at])
        end = None if ends is None else int(ends[at])
        keep = k if row_k is None or row_k[at] < 0 else min(int(row_k[at]), k)
        columns = ranked_columns(x[at], largest, start, end)[:keep]
        if order == "index":
            columns = np.sort(columns)
        values[at][: len(columns)] = x[at][columns]
        indices[at][: len(columns)] = columns
    return values, indices
