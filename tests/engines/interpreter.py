"""Makes Triton's interpreter behave as a GPU does."""

import torch
import triton.language as tl
from triton.runtime import interpreter


def round_to_nearest(monkeypatch):
    convert = interpreter._convert_float

    def to_nearest(values, source, target, rounding):
        """As a GPU rounds. The interpreter truncates to bf16, and breaks e4m3's ties upwards."""
        dtype = {tl.bfloat16.name: torch.bfloat16, tl.float8e4nv.name: torch.float8_e4m3fn}.get(target.name)
        if source != tl.float32 or dtype is None:
            return convert(values, source, target, rounding)
        return torch.from_numpy(values.copy()).to(dtype).view(getattr(torch, f"uint{8 * dtype.itemsize}")).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", to_nearest)


def take_integer_masks(monkeypatch):
    """The interpreter gives a scalar comparison its operands' type, and then refuses it as a mask."""
    load, store = interpreter.InterpreterBuilder.create_masked_load, interpreter.InterpreterBuilder.create_masked_store

    def as_bool(mask):
        return interpreter.TensorHandle(mask.data.astype(bool), tl.int1)

    def masked_load(builder, pointers, mask, *options):
        return load(builder, pointers, as_bool(mask), *options)

    def masked_store(builder, pointers, values, mask, *options):
        return store(builder, pointers, values, as_bool(mask), *options)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_load", masked_load)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_store", masked_store)


def multiply_bf16(monkeypatch):
    """The interpreter takes the bits of a dot product's bf16 operands for integers."""
    dot = interpreter.InterpreterBuilder.create_dot

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype("uint32") << 16).view("float32"), tl.float32)

    def create_dot(builder, a, b, *rest):
        return dot(builder, widened(a), widened(b), *rest)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", create_dot)
