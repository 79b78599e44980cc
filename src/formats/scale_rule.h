#pragma once

#include <cstdint>

#include "core/numbers.h"
#include "sparsemla/cache.h"

namespace sparsemla {

// A value's contribution to its group's amax: non-finite ones have none.
SPARSEMLA_PORTABLE float finite_magnitude(float value) {
  const float magnitude = fabsf(value);
  return magnitude < kInfinity ? magnitude : 0.0F;
}

inline constexpr float kLeastAmax = 1e-4F;

SPARSEMLA_PORTABLE float rounded_scale(float scale, ScaleRule rule) {
  if (rule == ScaleRule::kAmax) return scale;
  constexpr uint32_t kMantissa = 0x7FFFFF;
  return bits_as<float>((bits_as<uint32_t>(scale) + kMantissa) & ~kMantissa);
}

SPARSEMLA_PORTABLE float group_scale_for(float amax, ScaleRule rule) {
  return rounded_scale(max_of(amax, kLeastAmax) / kE4m3Max, rule);
}

}  // namespace sparsemla
