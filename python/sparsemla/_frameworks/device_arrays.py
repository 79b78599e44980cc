"""The arrays of `sparsemla._device`. Their rare conversions go through the host."""

from sparsemla import _device
from sparsemla._device import DeviceArray, to_device, to_host
from sparsemla._frameworks import Description, numpy_arrays

KIND = "device array"


def describe(array: DeviceArray) -> Description:
    dtype = numpy_arrays.dtype_name(array.dtype)
    return Description(array.address, dtype, array.dtype.itemsize, array.shape, array.strides, device="cuda")


def current_stream(device_index: int) -> int:
    return 0


def empty(like: DeviceArray, shape: tuple[int, ...], dtype: str) -> DeviceArray:
    return _device.empty(shape, dtype)


def copy(array: DeviceArray, dtype: str) -> DeviceArray:
    return to_device(numpy_arrays.copy(to_host(array), dtype))


def saturate_to_int32(array: DeviceArray) -> DeviceArray:
    return to_device(numpy_arrays.saturate_to_int32(to_host(array)))


def assign(destination: DeviceArray, source: DeviceArray) -> None:
    destination.upload(to_host(source))


def random_seed(like: DeviceArray) -> DeviceArray:
    return to_device(numpy_arrays.random_seed(like))
