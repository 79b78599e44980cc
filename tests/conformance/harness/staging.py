"""Places a call's arrays in a back end's memory, between guard bytes, with their strides."""

from dataclasses import is_dataclass

import numpy as np

import oracle
import sparsemla
from oracle import masks

from .call import arrays_in, map_arrays, members
from .report import fail, spans

GUARD = 4096
NAN_BYTE = 0xFF  # a NaN in every floating type, and as a cache byte
ODD_BYTE = 0xA5  # for integers, where all ones would be a plausible -1


def _poison_for(dtype):
    return ODD_BYTE if dtype.kind in "ib" else NAN_BYTE


def owner_of(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def bytes_of(owner):
    return owner.ravel(order="K").view(np.uint8)


def to_library(value):
    """The `sparsemla` twin of an oracle object whose arrays are already staged."""
    if not is_dataclass(value):
        return value
    given = {name: to_library(member) for name, member in members(value).items()}
    if isinstance(value, masks.Both):
        return given["a"] & given["b"]
    if isinstance(value, masks.Either):
        return given["a"] | given["b"]
    module = sparsemla.masks if isinstance(value, masks.Mask) else sparsemla
    first = [given.pop(name) for name in list(given)[:1]]
    return getattr(module, type(value).__name__)(*first, **given)


class Region:
    """`size` bytes between two guards."""

    def __init__(self, memory, size, guard_byte):
        self.memory, self.size, self.guard_byte = memory, size, guard_byte
        self.raw = memory.empty(size + 2 * GUARD)
        self.raw[:] = guard_byte
        self.inside = self.raw[GUARD : GUARD + size]

    def check_guards(self, name):
        for start, origin in ((0, -GUARD), (GUARD + self.size, self.size)):
            changed = self.memory.read(self.raw[start : start + GUARD]) != self.guard_byte
            if changed.any():
                where = spans(np.flatnonzero(changed) + origin)
                fail(f"{name} has {self.size} bytes, but bytes {where} were written")


class StagedArray(Region):
    """An array with all of the allocation that it is a view of, gaps included."""

    def __init__(self, memory, array):
        owner = owner_of(array)
        super().__init__(memory, owner.nbytes, _poison_for(array.dtype))
        if array.size:
            self.layout = (array.strides, array.ctypes.data - owner.ctypes.data)
        else:
            self.layout = (np.empty(np.maximum(array.shape, 1), array.dtype).strides, 0)
        strides, offset = self.layout
        self.tensor = memory.view(self.raw, array.dtype, array.shape, strides, GUARD + offset)
        self.load(array)

    def load(self, array):
        self.array, self.loaded = array, bytes_of(owner_of(array))
        self.memory.write(self.inside, self.loaded)

    def read(self, name, is_writable):
        """The array as it is now. Fails if anything changed that should not have."""
        self.check_guards(name)
        now, allowed = self.memory.read(self.inside), self.loaded
        result = self._array_in(now)
        if is_writable:
            allowed = allowed.copy()
            self._array_in(allowed)[...] = result
        if not np.array_equal(now, allowed):
            what = f"the gaps of {name} were" if is_writable else f"the input {name} was"
            fail(f"{what} written, at bytes {spans(np.flatnonzero(now != allowed))}")
        return result

    def _array_in(self, raw):
        strides, offset = self.layout
        if self.array.size == 0:
            return np.empty_like(self.array)
        return np.ndarray(self.array.shape, self.array.dtype, raw, offset, strides)


class StagedCall:
    """A call that is ready to launch any number of times."""

    def __init__(self, backend, memory, call, out=None):
        self.call, self.op = call, getattr(sparsemla, call.op)
        self.inputs = []
        self.arguments = {"backend": backend}
        for name, value in call.arguments.items():
            staged = map_arrays(value, lambda array, name=name: self._stage(memory, name, array))
            self.arguments[name] = to_library(staged)

        out = call.empty_outputs() if out is None else out
        for array in out:
            bytes_of(owner_of(array))[:] = _poison_for(array.dtype)
        self.outputs = [StagedArray(memory, array) for array in out]
        self.buffers = {}
        if out:
            tensors = tuple(output.tensor for output in self.outputs)
            self.buffers["out"] = tensors if len(tensors) > 1 else tensors[0]

        self.workspace = Region(memory, sparsemla.workspace_size(self.op, **self.arguments, **self.buffers), ODD_BYTE)
        self.buffers["workspace"] = self.workspace.inside
        self.fill_workspace(NAN_BYTE)

    def _stage(self, memory, name, array):
        self.inputs.append((name, StagedArray(memory, array)))
        return self.inputs[-1][1].tensor

    def fill_workspace(self, byte):
        self.workspace.inside[:] = byte

    def load(self, call):
        """Swaps in the arrays of a call with the same shapes, and poisons the outputs again."""
        self.call = call
        for (_, staged), array in zip(self.inputs, arrays_in(call.arguments), strict=True):
            assert (array.shape, array.dtype) == (staged.array.shape, staged.array.dtype)
            staged.load(array)
        for output in self.outputs:
            output.load(output.array)

    def launch(self):
        return self.op(**self.arguments, **self.buffers)

    def results(self):
        """The outputs, or else the arguments updated in place, as a list."""
        self.workspace.check_guards("the workspace")
        written = self.call.written()
        writable = set()
        for value in written:
            parts = (value.data, value.scales, value.values) if isinstance(value, oracle.PagedCache) else [value]
            writable.update(map(id, parts))
        now = {id(staged.array): staged.read(name, id(staged.array) in writable) for name, staged in self.inputs}
        outputs = [output.read(f"out[{i}]", True) for i, output in enumerate(self.outputs)]
        return outputs + map_arrays(written, lambda array: now[id(array)])
