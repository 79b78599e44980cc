// Rows of numbers: reading, multiplying and storing them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/problems/norm_rope.h"
#include "core/numbers.h"
#include "formats/cache_view.h"

namespace sparsemla::reference {

inline void load_floats(const void* source, DType dtype, int32_t count, float* values) {
  for (int32_t index = 0; index < count; ++index) values[index] = load_float(source, dtype, index);
}

// The channels of a segment of `row`, without their scales.
inline void load_segment(const std::byte* row, const Segment& segment, float* values) {
  with_codec(segment.dtype, [&]<class Codec>(Codec) {
    for (int32_t channel = 0; channel < segment.channels; ++channel) {
      values[channel] = Codec::decode(load_code<Codec>(row + segment.offset, channel));
    }
  });
}

// The dequantised channels of a valid entry.
void load_entry(const CacheView& cache, Entry entry, float* values);

// Quantises `values` into a valid entry.
void store_entry(const CacheView& cache, Entry entry, const float* values, ScaleRule rule);

// In place, for one row. `table_row` is RotationView's.
void apply_norm_rope(const NormRopeView& norm_rope, int32_t table_row, float* values);

// The precision of a row of type `given` once apply_norm_rope is done with it.
inline DType type_after(const NormRopeView& norm_rope, DType given) {
  return norm_rope.given() ? DType::kFloat32 : given;
}

// `count` is a multiple of 4. Four sums keep the check of a long context from waiting on one chain of additions.
inline double dot(const float* a, const float* b, int32_t count) {
  double sums[4] = {};
  for (int32_t first = 0; first < count; first += 4) {
    for (int lane = 0; lane < 4; ++lane) sums[lane] += double{a[first + lane]} * b[first + lane];
  }
  return sums[0] + sums[1] + sums[2] + sums[3];
}

}  // namespace sparsemla::reference
