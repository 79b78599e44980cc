"""Contiguous arrays on the first GPU, so that the command line can use one without a framework.

Every operation takes them and then returns them. All their work goes to the default stream.
"""

import math
from collections import defaultdict
from typing import Any

import ml_dtypes  # noqa: F401 - teaches NumPy the names of bfloat16 and float8_e4m3fn
import numpy as np
from numpy.typing import DTypeLike

from sparsemla import _native

_DLPACK_CUDA = 2

# Freed memory by size. cudaFree waits for the device, whereas reuse on the one stream is safe at once.
_spare: defaultdict[int, list[_native.DeviceMemory]] = defaultdict(list)


def free_spare_memory() -> None:
    """Give the memory of deleted arrays back to the driver."""
    for blocks in _spare.values():
        blocks.clear()


def _allocate(size: int) -> _native.DeviceMemory:
    if _spare[size]:
        return _spare[size].pop()
    try:
        return _native.DeviceMemory(size)
    except MemoryError:
        free_spare_memory()
    try:
        return _native.DeviceMemory(size)
    except MemoryError:
        raise MemoryError(f"the GPU has no room for {size:,} more bytes") from None


class DeviceArray:
    """A row-major array in GPU memory, which other libraries can take through DLPack."""

    device = "cuda:0"

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.shape = tuple(shape)
        self.dtype = np.dtype(dtype)
        self.strides = tuple(self.dtype.itemsize * math.prod(self.shape[axis + 1 :]) for axis in range(len(shape)))
        self.nbytes = self.dtype.itemsize * math.prod(self.shape)
        self._memory = _allocate(self.nbytes)
        self._spare = _spare[self.nbytes]
        self.address = self._memory.address

    def __del__(self) -> None:
        if hasattr(self, "_spare"):
            self._spare.append(self._memory)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, 0

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        synchronize()  # So any stream may read it.
        return self._memory.as_dlpack(self.shape, self.dtype.name, self).__dlpack__(**options)

    def upload(self, array: np.ndarray) -> None:
        """Overwrite the contents with a host array of the same shape and type."""
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise ValueError(f"cannot upload {array.dtype} {array.shape} to {self}")
        packed = np.asarray(array, order="C")
        self._memory.upload(packed.ctypes.data, self.nbytes)

    def download(self) -> np.ndarray:
        """Wait for earlier work, and return a copy of the contents."""
        array = np.empty(self.shape, self.dtype)
        self._memory.download(array.ctypes.data, self.nbytes)
        return array


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
    """Return an array on the GPU that may hold anything."""
    return DeviceArray(shape, dtype)


def to_device(array: np.ndarray) -> DeviceArray:
    """Copy an array to the GPU."""
    result = DeviceArray(array.shape, array.dtype)
    result.upload(array)
    return result


def to_host(array: DeviceArray) -> np.ndarray:
    """Copy an array from the GPU, once earlier work is done."""
    return array.download()


def synchronize() -> None:
    """Wait for all work on the GPU."""
    _native.synchronize()
