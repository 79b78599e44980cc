// The online softmax of one Q row, in base 2, whose logits lie in the four lanes of a quad.
#pragma once

#include "backends/cuda/attention/totals.cuh"
#include "backends/cuda/ptx/math.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace sparsemla::gpu::sm90::wide {

// `largest` is always the largest of this thread's new logits.
template <DType kProbType>
class Softmax {
  static constexpr float kShift = kProbType == DType::kBFloat16 ? gpu::attention::kProbShift : 0;

 public:
  __device__ __forceinline__ bool has_room_for(float largest) const {
    return largest - state_.row_max <= gpu::attention::kMaxProbLog;
  }

  // The largest logit whose scaling and `offset` may be one fused multiply-add, or -inf. That does not round the logit
  // as the row_max was, and the difference grows with both.
  __device__ __forceinline__ float fusing_limit(bool wanted) const {
    const bool fuses = wanted & (fabsf(state_.row_max) < 0x1p16F);
    return fuses ? state_.row_max + gpu::attention::kMaxProbLog : -kInfinity;
  }

  __device__ __forceinline__ void track_max(float largest) { state_.max_logit = fmaxf(state_.max_logit, largest); }

  // For a whole warp. Returns what the row_sum and the accumulators so far must be multiplied by.
  __device__ __forceinline__ float raise_row_max() {
    const float before = state_.row_max;
    const float typical = -largest_in_quad(-state_.max_logit);
    state_.row_max = fmaxf(before, gpu::attention::new_row_max(largest_in_quad(state_.max_logit), typical));
    return ptx::exp2_approx(before - state_.row_max);
  }

  // What turns a logit into its prob's exponent: added to it, or else applied with each step rounded.
  __device__ __forceinline__ float offset() const { return -state_.row_max - kShift; }
  __device__ __forceinline__ float exponent_of(float logit) const { return logit - state_.row_max - kShift; }

  __device__ __forceinline__ float compute_probs(float exponent) {
    const float prob = ptx::exp2_approx(exponent);
    state_.row_sum += prob;
    return prob;
  }

  __device__ __forceinline__ float& row_sum() { return state_.row_sum; }

  __device__ __forceinline__ gpu::attention::SoftmaxState finish() const {
    float row_sum = state_.row_sum + __shfl_xor_sync(gpu::kAllLanes, state_.row_sum, 1);
    row_sum += __shfl_xor_sync(gpu::kAllLanes, row_sum, 2);
    return {state_.row_max + kShift, row_sum, largest_in_quad(state_.max_logit)};
  }

 private:
  __device__ __forceinline__ static float largest_in_quad(float value) {
    value = fmaxf(value, __shfl_xor_sync(gpu::kAllLanes, value, 1));
    return fmaxf(value, __shfl_xor_sync(gpu::kAllLanes, value, 2));
  }

  gpu::attention::SoftmaxState state_{gpu::attention::kNoRowMax, 0.0F, -kInfinity};
};

}  // namespace sparsemla::gpu::sm90::wide
