"""Raw memory in the framework that a back end is tested through."""

import contextlib
import mmap

import numpy as np
import pytest

ALIGNMENT = 256


class NumpyMemory:
    def empty(self, size):
        raw = np.empty(size + ALIGNMENT, np.uint8)
        return raw[-raw.ctypes.data % ALIGNMENT :][:size]

    def huge(self, size):
        """Address space that costs nothing until it is touched."""
        try:
            return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)
        except OSError:
            pytest.skip(f"cannot map {size >> 30} GiB")

    def view(self, raw, dtype, shape, strides, offset=0):
        return np.ndarray(shape, dtype, raw, offset, strides)

    def write(self, raw, host_bytes):
        raw[...] = host_bytes

    def read(self, tensor):
        return np.array(tensor)

    def own_stream(self):
        return contextlib.nullcontext()

    def release(self):
        pass

    def synchronize(self):
        pass


class TorchMemory:
    def __init__(self, device):
        import torch

        self.torch, self.device = torch, device

    def empty(self, size):
        return self.torch.empty(size, dtype=self.torch.uint8, device=self.device)

    def huge(self, size):
        try:
            return self.empty(size)
        except self.torch.OutOfMemoryError:
            pytest.skip(f"the GPU has less than {size >> 30} GiB free")

    def view(self, raw, dtype, shape, strides, offset=0):
        size = np.dtype(dtype).itemsize
        whole = raw[offset : offset + (len(raw) - offset) // size * size]
        typed = whole.view(getattr(self.torch, np.dtype(dtype).name))
        return typed.as_strided(shape, [stride // size for stride in strides])

    def write(self, raw, host_bytes):
        raw.copy_(self.torch.from_numpy(host_bytes))

    def read(self, tensor):
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        flat = tensor.to("cpu", copy=True).contiguous().flatten()
        if flat.numel() == 0:
            return np.empty(tensor.shape, dtype)
        return flat.view(self.torch.uint8).numpy().view(dtype).reshape(tensor.shape)

    def own_stream(self):
        return self.torch.cuda.stream(self.torch.cuda.Stream())

    def release(self):
        self.torch.cuda.empty_cache()

    def synchronize(self):
        self.torch.cuda.synchronize()
