"""NumPy arrays. They are described by hand because NumPy exports no DLPack for the types of ml_dtypes."""

import functools

import ml_dtypes  # noqa: F401 - teaches NumPy the names of bfloat16 and float8_e4m3fn
import numpy as np

from sparsemla._frameworks import INT32_MAX, INT32_MIN, Description

KIND = "NumPy array"


@functools.cache
def dtype_name(dtype: np.dtype) -> str:
    return dtype.name if dtype.isnative else dtype.str


def describe(array: np.ndarray) -> Description:
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise RuntimeError("it is a masked array, so pass its filled()")
    address, read_only = array.__array_interface__["data"]
    return Description(
        address, dtype_name(array.dtype), array.itemsize, array.shape, array.strides, writable=not read_only
    )


def empty(like: np.ndarray, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return np.empty(shape, dtype)


def copy(array: np.ndarray, dtype: str) -> np.ndarray:
    return np.array(array, dtype, order="C")


def saturate_to_int32(array: np.ndarray) -> np.ndarray:
    return copy(np.clip(array.astype(np.int64, copy=False), INT32_MIN, INT32_MAX), "int32")


def assign(destination: np.ndarray, source: np.ndarray) -> None:
    destination[...] = source


def random_seed(like: object) -> np.ndarray:
    return np.array(np.random.randint(2**63, dtype=np.int64))
