// The Walsh-Hadamard rotation of index keys and queries.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/numbers.h"
#include "core/portable.h"

namespace sparsemla {

SPARSEMLA_PORTABLE float hadamard_factor(int32_t width) { return 1.0F / sqrtf(static_cast<float>(width)); }

// In place, for a width that is a power of two. The results are rounded to `dtype`.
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
  for (int32_t channel = 0; channel < width; ++channel) values[channel] = round_to(dtype, values[channel] * factor);
}

}  // namespace sparsemla
