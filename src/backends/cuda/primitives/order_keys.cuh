// Unsigned keys that order values as top-k does: the better value has the larger key, and equal values equal keys.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <limits>
#include <type_traits>

#include "core/portable.h"

namespace sparsemla::gpu {

// Every float above -inf has at least this key.
inline constexpr uint32_t kLowestFiniteKey = 0x00800000;

// -0 gets the key of +0, and NaN that of -inf. A `sign` of -1 makes the smallest value the best.
__device__ __forceinline__ uint32_t float_key(float value, float sign = 1.0F) {
  const int32_t bits = __float_as_int(fmaxf(__fmaf_rn(value, sign, 0.0F), -kInfinity));
  return static_cast<uint32_t>(bits ^ ((bits >> 31) | INT32_MIN));
}

// For float, __nv_bfloat16 and __half.
template <class T>
class FloatOrder {
 public:
  using Key = uint32_t;
  static constexpr Key kLowestEligible = kLowestFiniteKey;

  __device__ explicit FloatOrder(bool largest) : sign_(largest ? 1.0F : -1.0F) {}

  __device__ Key key(T value) const { return float_key(static_cast<float>(value), sign_); }
  __device__ T worst() const { return static_cast<T>(-sign_ * kInfinity); }

  // A float that never falls as the key rises.
  __device__ float approx(T value) const { return sign_ * static_cast<float>(value); }

  // Ignores NaN.
  template <int kCount>
  __device__ T best_of(const T (&values)[kCount]) const {
    float best = -kInfinity;
#pragma unroll
    for (const T value : values) best = fmaxf(best, approx(value));
    return static_cast<T>(sign_ * best);
  }

 private:
  float sign_;
};

template <class T>
class IntegerOrder {
 public:
  using Key = std::make_unsigned_t<T>;
  static constexpr Key kLowestEligible = 0;

  __device__ explicit IntegerOrder(bool largest)
      : flip_(static_cast<Key>(largest ? std::numeric_limits<T>::min() : std::numeric_limits<T>::max())) {}

  __device__ Key key(T value) const { return static_cast<Key>(value) ^ flip_; }
  __device__ T worst() const { return static_cast<T>(flip_); }
  __device__ float approx(T value) const { return static_cast<float>(static_cast<T>(key(value) ^ kSignBit)); }

  template <int kCount>
  __device__ T best_of(const T (&values)[kCount]) const {
    Key best = 0;
#pragma unroll
    for (const T value : values) best = max(best, key(value));
    return static_cast<T>(best ^ flip_);
  }

 private:
  static constexpr Key kSignBit = static_cast<Key>(std::numeric_limits<T>::min());

  Key flip_;
};

template <class T>
using Order = std::conditional_t<std::is_integral_v<T>, IntegerOrder<T>, FloatOrder<T>>;

}  // namespace sparsemla::gpu
