"""JAX arrays, concrete or traced. An operation on them becomes a custom call to a handler in the extension."""

import math
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sparsemla import _native
from sparsemla._frameworks import INT32_MAX, INT32_MIN, Description

KIND = "JAX array"

# NumPy gives each element of these a byte, but XLA may pack them.
_UNDER_A_BYTE = re.compile(r"(u?int|float)[1-7](_.*)?")

if jax.__version_info__ < (0, 6, 2):
    raise ImportError(f"sparsemla needs JAX 0.6.2 or later for JAX arrays, but found {jax.__version__}")


def _target(operation: str) -> str:
    return f"sparsemla_{operation}"


for _operation, _handlers in _native.xla_handlers().items():
    for _platform, _handler in _handlers.items():
        jax.ffi.register_ffi_target(_target(_operation), _handler, platform=_platform)


def outline(array: jax.Array) -> Description:
    shape, name = tuple(array.shape), array.dtype.name
    size = 0 if _UNDER_A_BYTE.fullmatch(name) else array.dtype.itemsize
    strides = tuple(size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Description(0, name, size, shape, strides)


def describe(array: jax.Array) -> Description:
    if isinstance(array, jax.core.Tracer):
        raise RuntimeError("it is traced, so make this call outside jax.jit")
    device, *others = array.devices()
    if others:
        raise RuntimeError("it is spread over several devices")
    return outline(array)._replace(
        address=array.block_until_ready().unsafe_buffer_pointer(),
        device="cuda" if device.platform == "gpu" else device.platform,
        device_index=device.local_hardware_id or 0,
    )


def current_stream(device_index: int) -> int:
    return 0  # `describe` has waited for the values.


def first_gpu() -> int | None:
    try:
        return jax.local_devices(backend="cuda")[0].local_hardware_id
    except RuntimeError:
        return None


def copy(array: jax.Array, dtype: str) -> jax.Array:
    if dtype != "int64":
        return array.astype(dtype)
    # JAX has no int64 unless 64-bit mode is on, so the halves are put side by side.
    high = array >> 31 if array.dtype == np.int32 else jnp.zeros_like(array)
    return jnp.stack([array, high], axis=-1)


def saturate_to_int32(array: jax.Array) -> jax.Array:
    return jnp.clip(array, max(INT32_MIN, jnp.iinfo(array.dtype).min), INT32_MAX).astype(np.int32)


def custom_call(
    operation: str,
    arguments: Sequence[int],
    operands: Sequence[jax.Array],
    results: Sequence[tuple[Sequence[int], str]],
    updated: Sequence[int],
    workspace_bytes: int,
) -> list[jax.Array]:
    """Return the results, and then the operands at the places `updated`, whose buffers the handler writes to."""
    outputs = [*results, *((operands[place].shape, operands[place].dtype) for place in updated)]
    call = jax.ffi.ffi_call(
        _target(operation),
        [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in [*outputs, ((workspace_bytes,), "uint8")]],
        input_output_aliases={place: len(results) + index for index, place in enumerate(updated)},
        vmap_method="sequential",
    )
    return list(call(*operands, arguments=np.array(arguments, np.int64))[:-1])
