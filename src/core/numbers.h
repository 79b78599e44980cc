// Scalar conversions between the number formats, with the same bits on the host and the device.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "sparsemla/tensor.h"

namespace sparsemla {

inline constexpr float kE4m3Max = 448.0F;
inline constexpr uint8_t kE4m3Nan = 0x7F;

SPARSEMLA_PORTABLE constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
    case DType::kFloat16: return 2;
    case DType::kFloat32:
    case DType::kInt32: return 4;
    case DType::kInt64: return 8;
    default: return 1;
  }
}

SPARSEMLA_PORTABLE float power_of_two(int exponent) { return bits_as<float>((exponent + 127) << 23); }

namespace numbers_detail {

// The code of a finite, non-negative f32 in a narrower format, rounded to nearest even. It may pass that format's
// range.
template <int kMantissaBits, int kBias>
SPARSEMLA_PORTABLE uint32_t narrow_magnitude(uint32_t bits) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr uint32_t kRebias = static_cast<uint32_t>(127 - kBias) << 23;
  if (bits < kRebias + (1U << 23)) {
    // Adding a number whose last place is the smallest subnormal makes the hardware round.
    const float anchor = power_of_two(1 - kBias + kDropped);
    return bits_as<uint32_t>(bits_as<float>(bits) + anchor) - bits_as<uint32_t>(anchor);
  }
  return (bits - kRebias + (1U << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1)) >> kDropped;
}

template <int kMantissaBits, int kBias>
SPARSEMLA_PORTABLE float widen_magnitude(uint32_t code) {
  if (code < (1U << kMantissaBits)) return static_cast<float>(code) * power_of_two(1 - kBias - kMantissaBits);
  return bits_as<float>((code << (23 - kMantissaBits)) + (static_cast<uint32_t>(127 - kBias) << 23));
}

inline constexpr uint32_t kMagnitude = 0x7FFFFFFF;
inline constexpr uint32_t kInfinityBits = 0x7F800000;

}  // namespace numbers_detail

SPARSEMLA_PORTABLE float bf16_to_float(uint16_t bits) { return bits_as<float>(uint32_t{bits} << 16); }

SPARSEMLA_PORTABLE uint16_t float_to_bf16(float value) {
  const auto bits = bits_as<uint32_t>(value);
  if ((bits & numbers_detail::kMagnitude) > numbers_detail::kInfinityBits) return 0x7FFF;
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

SPARSEMLA_PORTABLE float fp16_to_float(uint16_t bits) {
  const uint32_t code = bits & 0x7FFFU;
  const float magnitude = code >= 0x7C00 ? bits_as<float>(numbers_detail::kInfinityBits | (code << 13))
                                         : numbers_detail::widen_magnitude<10, 15>(code);
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

SPARSEMLA_PORTABLE uint16_t float_to_fp16(float value) {
  const auto bits = bits_as<uint32_t>(value);
  const uint32_t magnitude = bits & numbers_detail::kMagnitude;
  if (magnitude > numbers_detail::kInfinityBits) return 0x7FFF;
  const uint32_t code = min_of(numbers_detail::narrow_magnitude<10, 15>(magnitude), 0x7C00U);
  return static_cast<uint16_t>(code | ((bits >> 16) & 0x8000));
}

SPARSEMLA_PORTABLE float e4m3_to_float(uint8_t bits) {
  const uint32_t code = bits & 0x7FU;
  const float magnitude = code == kE4m3Nan ? NAN : numbers_detail::widen_magnitude<3, 7>(code);
  return (bits & 0x80) != 0 ? -magnitude : magnitude;
}

// Saturates at 448.
SPARSEMLA_PORTABLE uint8_t float_to_e4m3(float value) {
  const auto bits = bits_as<uint32_t>(value);
  const uint32_t magnitude = bits & numbers_detail::kMagnitude;
  if (magnitude > numbers_detail::kInfinityBits) return kE4m3Nan;
  const uint32_t code = min_of(numbers_detail::narrow_magnitude<3, 7>(magnitude), 0x7EU);
  return static_cast<uint8_t>(code | ((bits >> 24) & 0x80));
}

SPARSEMLA_PORTABLE float e2m1_to_float(uint8_t bits) {
  const float magnitude = numbers_detail::widen_magnitude<1, 1>(bits & 0x7U);
  return (bits & 0x8) != 0 ? -magnitude : magnitude;
}

// Saturates at 6. The type has no NaN, which becomes 0.
SPARSEMLA_PORTABLE uint8_t float_to_e2m1(float value) {
  const auto bits = bits_as<uint32_t>(value);
  const uint32_t magnitude = bits & numbers_detail::kMagnitude;
  if (magnitude > numbers_detail::kInfinityBits) return 0;
  const uint32_t code = min_of(numbers_detail::narrow_magnitude<1, 1>(magnitude), 0x7U);
  return static_cast<uint8_t>(code | ((bits >> 28) & 0x8));
}

SPARSEMLA_PORTABLE float e8m0_to_float(uint8_t bits) {
  return bits_as<float>(bits == 0 ? 0x00400000U : uint32_t{bits} << 23);
}

// `scale` is a normal power of two, or NaN.
SPARSEMLA_PORTABLE uint8_t float_to_e8m0(float scale) { return static_cast<uint8_t>(bits_as<uint32_t>(scale) >> 23); }

// Element `index` of an array of a floating type.
SPARSEMLA_PORTABLE float load_float(const void* data, DType dtype, int64_t index) {
  switch (dtype) {
    case DType::kFloat8E4M3: return e4m3_to_float(static_cast<const uint8_t*>(data)[index]);
    case DType::kBFloat16: return bf16_to_float(static_cast<const uint16_t*>(data)[index]);
    case DType::kFloat16: return fp16_to_float(static_cast<const uint16_t*>(data)[index]);
    default: return static_cast<const float*>(data)[index];
  }
}

SPARSEMLA_PORTABLE void store_float(void* data, DType dtype, int64_t index, float value) {
  switch (dtype) {
    case DType::kFloat8E4M3: static_cast<uint8_t*>(data)[index] = float_to_e4m3(value); break;
    case DType::kBFloat16: static_cast<uint16_t*>(data)[index] = float_to_bf16(value); break;
    case DType::kFloat16: static_cast<uint16_t*>(data)[index] = float_to_fp16(value); break;
    default: static_cast<float*>(data)[index] = value;
  }
}

// `value` as it reads back after a store in f32, bf16 or fp16.
SPARSEMLA_PORTABLE float round_to(DType dtype, float value) {
  if (dtype == DType::kBFloat16) return bf16_to_float(float_to_bf16(value));
  return dtype == DType::kFloat16 ? fp16_to_float(float_to_fp16(value)) : value;
}

}  // namespace sparsemla
