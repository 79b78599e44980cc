// Splits a key's group scales into one power of two, applied in f32 after the MMAs, and a remainder for each group
// that f16 can hold. The split is exact where the scales are powers of two.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/attention/general/config.cuh"
#include "backends/cuda/ptx/pairs.cuh"

namespace sparsemla::gpu::attention {

template <class Config>
class KeyScales {
  using Row = typename Config::Row;

 public:
  __device__ __forceinline__ explicit KeyScales(const std::byte* row) {
    if constexpr (Row::kGroupScales) {
      const uint4 words = *reinterpret_cast<const uint4*>(row + Row::kScaleOffset);
      words_[0] = words.x;
      words_[1] = words.y;
      words_[2] = words.z;
      words_[3] = words.w;
      float largest = 0x1p-60F;  // Keeps the inverse, and the softmax's row_sum with it, well within f32.
#pragma unroll
      for (int group = 0; group < Row::kGroups; ++group) largest = fmaxf(largest, fabsf(scale(group)));
      exponent_ = static_cast<int>(__float_as_uint(largest) >> 23) - 127 - kHeadroom;
    }
  }

  __device__ __forceinline__ int exponent() const { return exponent_; }

  // What puts a group's sum in the units of the accumulators. It undoes what upconverting e4m3 divides by, as
  // `remainder` does.
  __device__ __forceinline__ float whole(int group) const {
    return scale(group) * power_of_two(Config::Traits::kUpconvertShift - Row::kAccShift);
  }

  // The same, but raised where it is negligible beside the largest, so that the groups' ratios are finite.
  __device__ __forceinline__ float nonzero(int group) const {
    const float least = power_of_two(exponent_ - 2 * Row::kAccShift - 8);
    return fabsf(whole(group)) < least ? least : whole(group);
  }

  __device__ __forceinline__ float remainder(int group) const {
    return scale(group) * power_of_two(Config::Traits::kUpconvertShift - exponent_);
  }

  // Twice in bf16: what puts plain values on the same footing, and with `shift` plain keys.
  __device__ __forceinline__ uint32_t inverse(int shift = 0) const { return ptx::bf16_power_twice(shift - exponent_); }

 private:
  // Remainders stay below 2^7, and 448 * 2^7 still fits in f16.
  static constexpr int kHeadroom = 6;
  static_assert(Row::kGroups <= (Row::kScaleType == ScaleType::kFloat32 ? 4 : 16));

  __device__ __forceinline__ float scale(int group) const {
    if constexpr (Row::kScaleType == ScaleType::kFloat32) return __uint_as_float(words_[group]);
    return __uint_as_float(((words_[group / 4] >> (group % 4 * 8)) & 0xFF) << 23);
  }

  uint32_t words_[4] = {};
  int exponent_ = 0;
};

// The factor that all keys share, where they have no scales of their own.
template <class Config>
__device__ __forceinline__ float shared_key_factor(const CacheView& cache) {
  if constexpr (Config::Row::kScaleType != ScaleType::kWholeCache) return 1.0F;
  return cache.whole_cache_scale * power_of_two(Config::Traits::kUpconvertShift);
}

}  // namespace sparsemla::gpu::attention
