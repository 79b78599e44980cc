// The online softmax of one line, in base 2, whose logits lie in the four lanes of a quad.
#pragma once

#include "backends/cuda/common/attention/totals.cuh"
#include "backends/cuda/common/launch.cuh"

namespace sparsemla::sm90::wide {

class LineSoftmax {
 public:
  // Takes the largest of this thread's new logits, and tells whether the line must make room for its weight.
  __device__ __forceinline__ bool meet(float largest) {
    totals_.peak = fmaxf(totals_.peak, largest);
    return largest - totals_.reference > gpu::attention::kLargestWeightLog;
  }

  // For a whole warp. Returns what the sums so far must be multiplied by.
  __device__ __forceinline__ float make_room() {
    const float before = totals_.reference;
    totals_.reference = fmaxf(before, largest_in_quad(totals_.peak) - gpu::attention::kFreshWeightLog);
    const float factor = gpu::attention::fast_exp2(before - totals_.reference);
    totals_.mass *= factor;
    return factor;
  }

  // The logit is `sum * scale`.
  __device__ __forceinline__ float weigh(float sum, float scale) {
    const float weight = gpu::attention::fast_exp2(fmaf(sum, scale, -totals_.reference));
    totals_.mass += weight;
    return weight;
  }

  __device__ __forceinline__ gpu::attention::SoftmaxTotals finish() {
    totals_.peak = largest_in_quad(totals_.peak);
    totals_.mass += __shfl_xor_sync(gpu::kAllLanes, totals_.mass, 1);
    totals_.mass += __shfl_xor_sync(gpu::kAllLanes, totals_.mass, 2);
    return totals_;
  }

 private:
  __device__ __forceinline__ static float largest_in_quad(float value) {
    value = fmaxf(value, __shfl_xor_sync(gpu::kAllLanes, value, 1));
    return fmaxf(value, __shfl_xor_sync(gpu::kAllLanes, value, 2));
  }

  gpu::attention::SoftmaxTotals totals_{gpu::attention::kNoReference, 0.0F, -kInfinity};
};

}  // namespace sparsemla::sm90::wide
