// What the first pass finds for raw logprobs: each tile's best logit before the adjustments, and most of the softmax's
// sum. The best logit is not known yet, so the terms are relative to a pivot, a little above a sample of the row.
// Each is an integer that depends on the row's values alone, so the sum's bits do too. The few logits above the pivot
// are read again with the best tokens.
#pragma once

#include <cstdint>

#include "backends/cuda/sampling/adjusted_storage.cuh"
#include "backends/cuda/sampling/tiles.cuh"

namespace sparsemla::gpu::sampling {

// For all threads. The columns depend on nothing but the vocabulary.
template <class Element>
__device__ __forceinline__ float sample_for_pivot(const Element* logits, int32_t vocabulary) {
  constexpr int kRun = 8;
  const int32_t first = static_cast<int32_t>(threadIdx.x) / kRun * (vocabulary / (kThreads / kRun));
  const int32_t column = first + lane_index() % kRun;
  return column < vocabulary ? static_cast<float>(logits[column]) : -kInfinity;
}

// A barrier must follow.
__device__ __forceinline__ void offer_for_pivot(float sample) {
  const Key key = Minimum::of_warp(key_of(fmaxf(sample, -kInfinity)));
  if (lane_index() == 0) atomicMin(&adjusted_storage().best_sample, key);
}

class Pivot {
 public:
  // A pivot of -inf leaves every logit to be read again. It stands in for one that would leave an exponent too few
  // bits.
  __device__ Pivot() : value_(value_of(adjusted_storage().best_sample) + kAboveSample) {
    const bool usable = fabsf(value_) < 0x1p16F;
    offset_ = usable ? -value_ * kLog2E : -kInfinity;
    value_ = usable ? value_ : -kInfinity;
  }

  __device__ float value() const { return value_; }

  // 2^42 at the pivot and above it, and 0 for NaN.
  __device__ Limbs term(float logit) const {
    const float weight = __saturatef(ptx::exp2_approx(__fmaf_rn(logit, kLog2E, offset_)));
    return Limbs::of_subnormal(__fmul_rn(weight, power_of_two(kUnitBits - 149)));
  }

  // A sum of terms, as a multiple of the weight of `best`.
  __device__ float relative_to(float best, Mass terms) const {
    const float exponent = __fmaf_rn(value_ - best, kLog2E, -__fmaf_rn(value_, kLog2E, offset_));
    return terms != 0 ? static_cast<float>(terms) * power_of_two(-kUnitBits) * exp2f(exponent) : 0.0F;
  }

 private:
  static constexpr float kAboveSample = 3.0F;
  static constexpr float kLog2E = 1.442695041F;
  static constexpr int kUnitBits = 42;
  static_assert(kMaxAdjustedVocabulary < 1 << (63 - kUnitBits));

  float value_;
  float offset_;
};

// One thread's share. It does nothing in the plain kernel, or without raw logprobs.
template <class T, bool = kIsAdjusted<T>>
struct RawSums {
  __device__ void add(const PackedTile<T>& /*tile*/, int /*local*/) {}
  __device__ void finish() const {}
};

template <class T>
class RawSums<T, true> {
 public:
  __device__ void add(const PackedTile<T>& tile, int local) {
    if (!wanted_) return;
    float best = -kInfinity;
    Limbs sum;
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      best = fmaxf(best, tile.value(i));
      const Limbs term = pivot_.term(tile.value(i));
      sum = {sum.high + term.high, sum.low + term.low};
    }
    terms_ += sum.mass();
    const Key key = Minimum::of_warp(key_of(best));
    if (lane_index() == 0) adjusted_storage().raw_tile_keys()[local] = key;
    best_key_ = min(best_key_, key);
  }

  __device__ void finish() const {
    if (!wanted_) return;
    add_to_fields(adjusted_storage().terms, terms_);
    if (lane_index() == 0) atomicMin(&adjusted_storage().raw_stats.x, best_key_);
  }

 private:
  bool wanted_ = adjusted_storage().sums_raw_tiles;
  Pivot pivot_;
  Mass terms_ = 0;
  Key best_key_ = key_of(-kInfinity);
};

}  // namespace sparsemla::gpu::sampling
