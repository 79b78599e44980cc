#pragma once

#include <cstdint>

#include "core/numbers.h"
#include "formats/codecs.h"
#include "sparsemla/cache.h"

namespace sparsemla {

// A value's contribution to its group's amax: non-finite ones have none.
SPARSEMLA_PORTABLE float finite_magnitude(float value) {
  const float magnitude = fabsf(value);
  return magnitude < kInfinity ? magnitude : 0.0F;
}

// What an FP8 format stores in place of `value`. e4m3 has no infinity, and saturating would hide one.
SPARSEMLA_PORTABLE float nan_if_infinite(float value) { return value * 0.0F + value; }

// The code of `value` under `scale`. A finite value reads back finite.
template <QuantizingCodec Codec = E4m3Codec>
SPARSEMLA_PORTABLE uint8_t quantize_value(float value, float scale) {
  const uint8_t code = Codec::encode(nan_if_infinite(value) / scale);
  const bool overflows = fabsf(value) >= 0x1p127F && fabsf(Codec::decode(code) * scale) == kInfinity;
  return overflows ? code - 1 : code;
}

SPARSEMLA_PORTABLE float rounded_scale(float scale, ScaleRule rule) {
  if (rule == ScaleRule::kAmax) return scale;
  constexpr uint32_t kMantissa = 0x7FFFFF;
  return bits_as<float>((bits_as<uint32_t>(scale) + kMantissa) & ~kMantissa);
}

template <QuantizingCodec Codec = E4m3Codec>
SPARSEMLA_PORTABLE float group_scale_for(float amax, ScaleRule rule) {
  return rounded_scale(max_of(amax, Codec::kLeastAmax) / Codec::kMax, rule);
}

// The nearest e4m3 number that is not 0. No ScaleRule applies.
template <QuantizingCodec Codec>
float e4m3_scale_for(float amax) {
  constexpr float kLeastE4m3 = 0x1p-9F;
  return e4m3_to_float(float_to_e4m3(max_of(amax / Codec::kMax, kLeastE4m3)));
}

}  // namespace sparsemla
