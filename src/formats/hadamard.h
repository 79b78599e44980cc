// The Walsh-Hadamard rotation of index keys and queries.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/numbers.h"
#include "core/portable.h"

namespace sparsemla {

SPARSEMLA_PORTABLE float hadamard_factor(int32_t width) { return 1.0F / sqrtf(static_cast<float>(width)); }

// A rotation can take fp16 values past fp16's range, by a factor of at most sqrt(128). A row whose largest rotated
// magnitude is `amax` is divided by this while it is in fp16.
SPARSEMLA_PORTABLE float fp16_headroom(float amax) {
  constexpr float kRoundsToInfinity = 65520.0F;
  return amax >= kRoundsToInfinity && amax < kInfinity ? 16.0F : 1.0F;
}

// In place, for a width that is a power of two. The results are rounded to the precision of `dtype`.
inline void hadamard_transform(float* values, int32_t width, DType dtype) {
  for (int32_t stride = 1; stride < width; stride *= 2) {
    for (int32_t block = 0; block < width; block += 2 * stride) {
      for (int32_t low = block; low < block + stride; ++low) {
        const float first = values[low];
        const float second = values[low + stride];
        values[low] = first + second;
        values[low + stride] = first - second;
      }
    }
  }
  const float factor = hadamard_factor(width);
  float amax = 0.0F;
  for (int32_t channel = 0; channel < width; ++channel) amax = max_of(amax, fabsf(values[channel]));
  const float headroom = dtype == DType::kFloat16 ? fp16_headroom(amax * factor) : 1.0F;
  for (int32_t channel = 0; channel < width; ++channel) {
    values[channel] = round_to(dtype, values[channel] * (factor / headroom)) * headroom;
  }
}

}  // namespace sparsemla
