// The sampler's integers: a sort key for each logit, which gives the order of the walk through a row, and its
// unnormalised probability mass in fixed point.
#pragma once

#include <cfloat>
#include <cstdint>

#include "backends/cuda/ptx/math.cuh"
#include "backends/problems/sample.h"
#include "core/numbers.h"
#include "core/portable.h"

namespace sparsemla::gpu::sampling {

// The number of floats from +inf down to a value that is not NaN, plus a constant. Unlike top-k's keys these have no
// gap at -0, so a range of keys is a range of floats and the passes over a row can compare floats.
using Key = uint32_t;

// Turns a float's bits into its key, and back.
__device__ __forceinline__ uint32_t flip_order(uint32_t bits) { return bits >= 0x80000000 ? bits : 0x80000000 - bits; }
__device__ __forceinline__ Key key_of(float value) { return flip_order(__float_as_uint(value)); }
__device__ __forceinline__ float value_of(Key key) { return __uint_as_float(flip_order(key)); }

// A Key in the high word and a position in the low word. A position is a column plus the row's offset from 16-byte
// alignment. The lowest sort key comes first.
using SortKey = uint64_t;

inline constexpr uint32_t kLastPosition = UINT32_MAX;
inline constexpr SortKey kNotFound = UINT64_MAX;

__device__ __forceinline__ SortKey make_sort_key(Key key, uint32_t position) { return SortKey{key} << 32 | position; }
__device__ __forceinline__ Key key_at(SortKey sort_key) { return static_cast<Key>(sort_key >> 32); }
__device__ __forceinline__ float value_at(SortKey sort_key) { return value_of(key_at(sort_key)); }
__device__ __forceinline__ uint32_t position_at(SortKey sort_key) { return static_cast<uint32_t>(sort_key); }

// A closed interval of sort keys. The logits within it are its members.
struct Window {
  SortKey first;
  SortKey last;

  __device__ bool contains(SortKey sort_key) const { return first <= sort_key && sort_key <= last; }
  __device__ bool is_one_value() const { return key_at(first) == key_at(last); }
  __device__ Window intersect(Window other) const { return {max_of(first, other.first), min_of(last, other.last)}; }
  __device__ Window up_to(SortKey sort_key) const { return {first, min_of(last, sort_key)}; }
};

// Bounds on the keys and positions of some logits. Upper bounds are kept inverted, so that every field is a minimum.
struct KeyBounds {
  uint4 minima = {UINT32_MAX, UINT32_MAX, UINT32_MAX, UINT32_MAX};

  __device__ void include(SortKey sort_key) {
    minima = {min(minima.x, key_at(sort_key)), min(minima.y, position_at(sort_key)), min(minima.z, ~key_at(sort_key)),
              min(minima.w, ~position_at(sort_key))};
  }
  __device__ Window window() const { return {make_sort_key(minima.x, minima.y), make_sort_key(~minima.z, ~minima.w)}; }
};

// Integer sums are exact, so a token depends neither on the order of additions nor on how a row is divided among
// threads.
using Mass = uint64_t;

// The mass of the best logit, in a vocabulary of under 2^23.
inline constexpr float kUnitMass = 0x1p40F;

// A mass of up to 2^42 in two parts, so that hundreds add up in 32-bit registers.
struct Limbs {
  static constexpr int kBits = 20;

  uint32_t high = 0;
  uint32_t low = 0;

  // The bits of a subnormal float count its multiples of 2^-149. Scaling into that range converts to integers on the
  // multiply-add units, which are many times faster than conversions to 64 bits.
  __device__ static Limbs of_subnormal(float scaled) {
    const float high = __fmul_rz(scaled, power_of_two(-kBits));
    return {__float_as_uint(high), __float_as_uint(__fmaf_rn(high, -power_of_two(kBits), scaled))};
  }

  __device__ Mass mass() const { return (Mass{high} << kBits) + low; }

  // Of one logit's mass, whose `low` has no more than kBits.
  __device__ uint32_t low_word() const { return (high << kBits) + low; }
  __device__ uint32_t high_word() const { return high >> (32 - kBits); }
};

// A number in [0, 1), times 2^64.
using Fraction = uint64_t;

// Rounded up, so that a whole sum reaches the result exactly when it reaches the real product, and at least 1.
__device__ __forceinline__ Mass fraction_of(Mass total, Fraction fraction) {
  return max_of<Mass>(__umul64hi(total, fraction) + (total * fraction != 0 ? 1 : 0), 1);
}

class MassFunction {
 public:
  // Every logit has mass 1, so a search by mass is a search by count.
  __device__ static MassFunction counting() { return {0.0F, {}, FLT_TRUE_MIN}; }

  // The best logit has mass 2^40, or less where the vocabulary's sum could pass 2^63.
  __device__ static MassFunction softmax(float temperature, int32_t vocabulary) {
    const int unit_bits = min(2 * Limbs::kBits, 31 + __clz(vocabulary));
    return {0.0F, Tempering::of(temperature), power_of_two(unit_bits - 149)};
  }

  __device__ MassFunction relative_to(float best) const {
    const Tempering tempering = tempering_.given_best(best);
    return {best * tempering.gain, tempering, unit_};
  }

  __device__ Tempering tempering() const { return tempering_; }

  // 1 for the best logit. The minimum turns the NaN of inf - inf and of 0 * inf into that too.
  __device__ float weight(float value) const {
    return ptx::exp2_approx(fminf(__fmul_rn(__fmaf_rn(value, tempering_.gain, -best_), tempering_.rate), 0.0F));
  }

  __device__ Limbs limbs(float value, bool counts = true) const {
    return Limbs::of_subnormal(__fmul_rn(weight(value), counts ? unit_ : 0.0F));
  }

  __device__ Mass mass(float value) const { return limbs(value).mass(); }

 private:
  __device__ MassFunction(float best, Tempering tempering, float unit)
      : best_(best), tempering_(tempering), unit_(unit) {}

  float best_;  // Times the gain.
  Tempering tempering_;
  float unit_;
};

}  // namespace sparsemla::gpu::sampling
