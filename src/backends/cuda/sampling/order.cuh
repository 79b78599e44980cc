// The order in which the sampler walks a row, as one integer for each logit.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace sparsemla::gpu::sampling {

// The steps from +inf down to a value that is not NaN, plus a constant. Unlike top-k's keys these have no gap at -0,
// so a range of keys is a range of floats and the passes over a row can compare floats.
using Key = uint32_t;

// Turns a float's bits into its key, and back.
__device__ __forceinline__ uint32_t fold(uint32_t bits) { return bits >= 0x80000000 ? bits : 0x80000000 - bits; }
__device__ __forceinline__ Key key_of(float value) { return fold(__float_as_uint(value)); }
__device__ __forceinline__ float value_of(Key key) { return __uint_as_float(fold(key)); }

// A key above a position, which is a column plus the row's offset from 16-byte alignment. The lowest comes first.
using Place = uint64_t;

inline constexpr uint32_t kLastPosition = UINT32_MAX;

__device__ __forceinline__ Place place_of(Key key, uint32_t position) { return Place{key} << 32 | position; }
__device__ __forceinline__ Key key_at(Place place) { return static_cast<Key>(place >> 32); }
__device__ __forceinline__ float value_at(Place place) { return value_of(key_at(place)); }
__device__ __forceinline__ uint32_t position_at(Place place) { return static_cast<uint32_t>(place); }

// A stretch of the order, both ends included. The logits within it are its members.
struct Window {
  Place first;
  Place last;

  __device__ bool contains(Place place) const { return first <= place && place <= last; }
  __device__ bool is_one_value() const { return key_at(first) == key_at(last); }
  __device__ Window intersect(Window other) const { return {max_of(first, other.first), min_of(last, other.last)}; }
  __device__ Window up_to(Place place) const { return {first, min_of(last, place)}; }
};

// Bounds on the keys and positions of some logits. Upper bounds are kept inverted, so that every field is a minimum.
struct Extent {
  uint4 minima = {UINT32_MAX, UINT32_MAX, UINT32_MAX, UINT32_MAX};

  __device__ void include(Place place) {
    minima = {min(minima.x, key_at(place)), min(minima.y, position_at(place)), min(minima.z, ~key_at(place)),
              min(minima.w, ~position_at(place))};
  }
  __device__ Window window() const { return {place_of(minima.x, minima.y), place_of(~minima.z, ~minima.w)}; }
};

}  // namespace sparsemla::gpu::sampling
