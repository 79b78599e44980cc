"""Quantisation and the Hadamard transform. These are defined in f32, bit for bit."""

import ml_dtypes
import numpy as np

BF16 = np.dtype(ml_dtypes.bfloat16)
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
E2M1 = np.dtype(ml_dtypes.float4_e2m1fn)

E4M3_MAX = np.float32(448)
E4M3_NAN = 0x7F
E4M3_VALUES = np.arange(256, dtype=np.uint8).view(E4M3).astype(np.float32)
E2M1_MAX = np.float32(6)
E2M1_VALUES = np.arange(16, dtype=np.uint8).view(E2M1).astype(np.float32)
E8M0_NAN = 0xFF


def encode_e4m3(x, scale=1.0):
    """Bytes of `x / scale` in f32: rounded to nearest even, saturating, and finite when multiplied by `scale` again."""
    with np.errstate(over="ignore"):
        codes = np.clip(x / scale, -E4M3_MAX, E4M3_MAX).astype(E4M3).view(np.uint8)
        codes = codes - np.isinf(E4M3_VALUES[codes] * scale)
    return np.where(np.isfinite(x), codes, np.uint8(E4M3_NAN))


def _next_power_of_two(x):
    return np.exp2(np.ceil(np.log2(x.astype(np.float64)))).astype(np.float32)


def group_scales(groups, rule):
    """The scale of each group along the last axis."""
    amax = np.where(np.isfinite(groups), np.abs(groups), np.float32(0)).max(axis=-1)
    scales = np.maximum(amax, np.float32(1e-4)) / E4M3_MAX
    return _next_power_of_two(scales) if rule == "pow2" else scales


def quantize(x, group, rule):
    """(e4m3 bytes, f32 scales), with one scale for each `group` channels of the last axis."""
    groups = x.astype(np.float32).reshape(*x.shape[:-1], x.shape[-1] // group, group)
    scales = group_scales(groups, rule)
    return encode_e4m3(groups, scales[..., None]).reshape(x.shape), scales


def dequantize(codes, scales, table=E4M3_VALUES):
    """float64 values of codes whose last axis is divided evenly among `scales`."""
    group = codes.shape[-1] // scales.shape[-1]
    values = table[codes].reshape(*scales.shape, group)
    with np.errstate(invalid="ignore"):
        return (values * scales.astype(np.float64)[..., None]).reshape(codes.shape)


def encode_e2m1(x, scale=1.0):
    """Codes of `x / scale` in f32, one a byte, rounded as `encode_e4m3` rounds. A NaN quotient gives 0."""
    with np.errstate(over="ignore", invalid="ignore"):
        quotients = x / scale
        codes = np.clip(np.nan_to_num(quotients), -E2M1_MAX, E2M1_MAX).astype(E2M1).view(np.uint8)
        return codes - np.isinf(E2M1_VALUES[codes] * scale)


def e2m1_scales(groups, scale_type):
    """The "e8m0" or "e4m3" scale of each group along the last axis, in f32. It is NaN unless the group is finite."""
    amax = np.abs(np.nan_to_num(groups)).max(axis=-1)
    if scale_type == "e4m3":
        scales = np.clip(amax / E2M1_MAX, np.float32(2**-9), E4M3_MAX).astype(E4M3).astype(np.float32)
    else:
        scales = _next_power_of_two(np.maximum(amax, E2M1_MAX * np.float32(2**-126)) / E2M1_MAX)
    return np.where(np.isfinite(groups).all(axis=-1), scales, np.float32(np.nan))


def encode_e8m0(scales):
    return np.nan_to_num(np.log2(scales.astype(np.float64)) + 127, nan=E8M0_NAN).astype(np.uint8)


def pack_pairs(codes):
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_pairs(pairs):
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])


def walsh_hadamard(x):
    """f32 values with the precision of `x`, which may pass the range of fp16."""
    width = x.shape[-1]
    y = x.astype(np.float32)
    stride = 1
    while stride < width:
        pairs = y.reshape(-1, 2, stride)
        y = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], axis=1)
        stride *= 2
    y = y.reshape(x.shape) * np.float32(width**-0.5)
    with np.errstate(over="ignore"):
        overflows = np.isfinite(y) & np.isinf(y.astype(x.dtype)) & (x.dtype == np.float16)
        headroom = np.where(overflows.any(axis=-1, keepdims=True), np.float32(16), np.float32(1))
        return (y / headroom).astype(x.dtype).astype(np.float32) * headroom
