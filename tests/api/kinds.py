"""Moves NumPy arrays to and from each kind of tensor that the library takes."""

import functools

import numpy as np
import pytest

import sparsemla
from conformance.harness import TorchMemory
from conformance.harness.call import arrays_in, map_arrays, tensors_of
from conformance.harness.staging import to_library
from sparsemla import _device


def require_gpu():
    if "sm80" not in sparsemla.backends():
        pytest.skip("needs a GPU")


class Kind:
    def place(self, call, put=None):
        """The call's arguments, with each array passed through `put`, which by default is `self.put`."""
        return {name: to_library(value) for name, value in map_arrays(call.arguments, put or self.put).items()}

    def run(self, call, put=None, **options):
        """What the call returns or updates, as NumPy arrays."""
        return self.fetch(getattr(sparsemla, call.op)(**self.place(call, put), **options))

    def fetch(self, results):
        results = tensors_of(results)
        parts = [(each.data, each.values) if isinstance(each, sparsemla.PagedCache) else (each,) for each in results]
        tensors = [tensor for part in parts for tensor in part]
        return [self.get(tensor) for tensor in tensors if tensor is not None]

    def outputs(self, call, put=None):
        """A value for `out=`."""
        tensors = tuple((put or self.put)(np.ones_like(array)) for array in call.empty_outputs())
        return tensors[0] if len(tensors) == 1 else tensors


class NumpyArrays(Kind):
    def put(self, array):
        return array.copy()

    def get(self, tensor):
        assert type(tensor) is np.ndarray
        return tensor.copy()


class TorchTensors(Kind):
    def __init__(self, device, exchange_table=True):
        self.torch, self.device = pytest.importorskip("torch"), device
        if device == "cuda":
            require_gpu()
            if not self.torch.cuda.is_available():
                pytest.skip("needs PyTorch with CUDA")
        self.tensor_class = self.torch.Tensor if exchange_table else _class_without_table(self.torch)

    def put(self, array):
        raw = self.torch.from_numpy(array.flatten().view(np.uint8)).to(self.device, copy=True)
        return raw.view(getattr(self.torch, array.dtype.name)).reshape(array.shape).as_subclass(self.tensor_class)

    def get(self, tensor):
        assert tensor.device.type == self.device
        return TorchMemory(self.device).read(tensor)


@functools.cache
def _class_without_table(torch):
    """Stands for the tensors of PyTorch releases before DLPack's C exchange table."""
    return type("TensorWithoutTable", (torch.Tensor,), {"__dlpack_c_exchange_api__": None})


class DeviceArrays(Kind):
    def __init__(self):
        require_gpu()

    def put(self, array):
        return _device.to_device(array)

    def get(self, tensor):
        return _device.to_host(tensor)


def except_caches(call, put, otherwise):
    """A `put` for all of the call's arrays but its caches' data, which is never copied."""
    caches = [getattr(value, "cache", value) for value in call.arguments.values()]
    data = arrays_in([[cache.data, cache.scales, cache.values] for cache in caches if hasattr(cache, "format")])
    return lambda array: otherwise(array) if any(array is item for item in data) else put(array)
