// A block starts on its first item before it knows whether its plan holds. planner.cuh says why.
#pragma once

#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace sparsemla::gpu::sm90::scores {

// The planner's word on whether the plan fits the batch as earlier kernels left it.
class Verdict {
 public:
  __device__ __forceinline__ void init() { given_.init(1); }

  // By one thread.
  __device__ __forceinline__ void give(bool holds) {
    holds_ = holds;
    given_.arrive();
  }

  __device__ __forceinline__ bool await() const {
    given_.wait(0);
    return holds_;
  }

 private:
  gpu::Mbarrier given_;
  bool holds_;
};

// Lets one warp work on the plan's first item as far as it can before the verdict.
class Gate {
 public:
  __device__ __forceinline__ explicit Gate(const Verdict& verdict) : verdict_(verdict) {}

  // Comes before an item's first read of global memory.
  __device__ __forceinline__ void await_inputs() const {
    if (passed_) return;
    ptx::pdl_wait();
    ptx::pdl_launch_dependents();
  }

  // Comes before an item's first lasting effect. If it is false, the item is dropped.
  __device__ __forceinline__ bool admits_item() {
    if (passed_) return true;
    passed_ = true;
    return verdict_.await();
  }

  __device__ __forceinline__ void pass_without_item() {
    await_inputs();
    admits_item();
  }

 private:
  const Verdict& verdict_;
  bool passed_ = false;
};

}  // namespace sparsemla::gpu::sm90::scores
