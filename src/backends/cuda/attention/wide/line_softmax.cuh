// The online softmax of one line, in base 2, whose logits lie in the four lanes of a quad.
#pragma once

#include "backends/cuda/attention/totals.cuh"
#include "backends/cuda/ptx/math.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace sparsemla::gpu::sm90::wide {

// `largest` is always the largest of this thread's new logits.
template <DType kWeightType>
class LineSoftmax {
  static constexpr float kShift = kWeightType == DType::kBFloat16 ? gpu::attention::kWeightShift : 0;

 public:
  __device__ __forceinline__ bool has_room_for(float largest) const {
    return largest - totals_.reference <= gpu::attention::kLargestWeightLog;
  }

  // The largest logit whose scaling and `offset` may be one fused multiply-add, or -inf. That does not round the logit
  // as the reference was, and the difference grows with both.
  __device__ __forceinline__ float fusing_limit(bool wanted) const {
    const bool fuses = wanted & (fabsf(totals_.reference) < 0x1p16F);
    return fuses ? totals_.reference + gpu::attention::kLargestWeightLog : -kInfinity;
  }

  __device__ __forceinline__ void meet(float largest) { totals_.peak = fmaxf(totals_.peak, largest); }

  // For a whole warp. Returns what the mass and the sums so far must be multiplied by.
  __device__ __forceinline__ float make_room() {
    const float before = totals_.reference;
    const float typical = -largest_in_quad(-totals_.peak);
    totals_.reference = fmaxf(before, gpu::attention::fresh_reference(largest_in_quad(totals_.peak), typical));
    return ptx::exp2_approx(before - totals_.reference);
  }

  // What turns a logit into its weight's exponent: added to it, or else applied with each step rounded.
  __device__ __forceinline__ float offset() const { return -totals_.reference - kShift; }
  __device__ __forceinline__ float exponent_of(float logit) const { return logit - totals_.reference - kShift; }

  __device__ __forceinline__ float weigh(float exponent) {
    const float weight = ptx::exp2_approx(exponent);
    totals_.mass += weight;
    return weight;
  }

  __device__ __forceinline__ float& mass() { return totals_.mass; }

  __device__ __forceinline__ gpu::attention::SoftmaxTotals finish() const {
    float mass = totals_.mass + __shfl_xor_sync(gpu::kAllLanes, totals_.mass, 1);
    mass += __shfl_xor_sync(gpu::kAllLanes, mass, 2);
    return {totals_.reference + kShift, mass, largest_in_quad(totals_.peak)};
  }

 private:
  __device__ __forceinline__ static float largest_in_quad(float value) {
    value = fmaxf(value, __shfl_xor_sync(gpu::kAllLanes, value, 1));
    return fmaxf(value, __shfl_xor_sync(gpu::kAllLanes, value, 2));
  }

  gpu::attention::SoftmaxTotals totals_{gpu::attention::kNoReference, 0.0F, -kInfinity};
};

}  // namespace sparsemla::gpu::sm90::wide
