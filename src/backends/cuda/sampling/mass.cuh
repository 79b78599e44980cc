// Weights as integers. Their sums are exact, so a token depends neither on the order of additions nor on how a row is
// divided among threads.
#pragma once

#include <cfloat>
#include <cstdint>

#include "backends/cuda/ptx/math.cuh"
#include "backends/problems/sample.h"
#include "core/numbers.h"

namespace sparsemla::gpu::sampling {

using Mass = uint64_t;

// A mass of up to 2^40 in two parts, so that thousands add up in 32-bit registers.
struct Limbs {
  static constexpr int kBits = 20;

  uint32_t high = 0;
  uint32_t low = 0;

  __device__ Mass mass() const { return (Mass{high} << kBits) + low; }

  // Of one logit's mass, whose `low` has no more than kBits.
  __device__ uint32_t low_word() const { return (high << kBits) + low; }
  __device__ uint32_t high_word() const { return high >> (32 - kBits); }
};

// A number in [0, 1), times 2^64.
using Fraction = uint64_t;

// Rounded up, so that a whole sum reaches the result exactly when it reaches the real product, and at least 1.
__device__ __forceinline__ Mass share_of(Mass total, Fraction fraction) {
  return max_of<Mass>(__umul64hi(total, fraction) + (total * fraction != 0 ? 1 : 0), 1);
}

class Weigher {
 public:
  // Every logit weighs 1, so a search by mass is a search by count.
  __device__ static Weigher counting() { return {0.0F, {}, FLT_TRUE_MIN}; }

  // The best logit weighs 2^40, or less where the vocabulary's sum could pass 2^63.
  __device__ static Weigher softmax(float temperature, int32_t vocabulary) {
    const int unit_bits = min(2 * Limbs::kBits, 31 + __clz(vocabulary));
    return {0.0F, Tempering::of(temperature), power_of_two(unit_bits - 149)};
  }

  __device__ Weigher relative_to(float best) const {
    const Tempering tempering = tempering_.given_best(best);
    return {best * tempering.gain, tempering, unit_};
  }

  // The bits of a subnormal float count its multiples of 2^-149. Scaling into that range converts to integers on the
  // multiply-add units, which are many times faster than conversions to 64 bits.
  __device__ Limbs limbs(float value, bool counts = true) const {
    // The minimum turns the NaN of inf - inf and of 0 * inf into a full weight.
    const float exponent = __fmul_rn(__fmaf_rn(value, tempering_.gain, -best_), tempering_.rate);
    const float scaled = __fmul_rn(ptx::exp2_approx(fminf(exponent, 0.0F)), counts ? unit_ : 0.0F);
    const float high = __fmul_rz(scaled, power_of_two(-Limbs::kBits));
    return {__float_as_uint(high), __float_as_uint(__fmaf_rn(high, -power_of_two(Limbs::kBits), scaled))};
  }

  __device__ Mass mass(float value) const { return limbs(value).mass(); }

 private:
  __device__ Weigher(float best, Tempering tempering, float unit) : best_(best), tempering_(tempering), unit_(unit) {}

  float best_;  // Times the gain.
  Tempering tempering_;
  float unit_;
};

}  // namespace sparsemla::gpu::sampling
