// The online softmax of one line, in base 2, whose logits lie in the four lanes of a quad.
#pragma once

#include "backends/cuda/common/attention/totals.cuh"
#include "backends/cuda/common/launch.cuh"

namespace sparsemla::sm90::wide {

class LineSoftmax {
 public:
  // Takes the largest of this thread's new logits, and returns what the sums so far must be multiplied by.
  __device__ __forceinline__ float make_room(float largest) {
    largest = fmaxf(largest, __shfl_xor_sync(gpu::kAllLanes, largest, 1));
    largest = fmaxf(largest, __shfl_xor_sync(gpu::kAllLanes, largest, 2));
    totals_.peak = fmaxf(totals_.peak, largest);
    const float before = totals_.reference;
    if (largest - before > gpu::attention::kLargestWeightLog)
      totals_.reference = largest - gpu::attention::kFreshWeightLog;
    const float factor = gpu::attention::fast_exp2(before - totals_.reference);
    totals_.mass *= factor;
    return factor;
  }

  __device__ __forceinline__ float weigh(float logit) {
    const float weight = gpu::attention::fast_exp2(logit - totals_.reference);
    totals_.mass += weight;
    return weight;
  }

  __device__ __forceinline__ gpu::attention::SoftmaxTotals finish() {
    totals_.mass += __shfl_xor_sync(gpu::kAllLanes, totals_.mass, 1);
    totals_.mass += __shfl_xor_sync(gpu::kAllLanes, totals_.mass, 2);
    return totals_;
  }

 private:
  gpu::attention::SoftmaxTotals totals_{gpu::attention::kNoReference, 0.0F, -kInfinity};
};

}  // namespace sparsemla::sm90::wide
