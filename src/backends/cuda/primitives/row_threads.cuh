#pragma once

#include <bit>
#include <cstdint>

#include "backends/cuda/runtime/launch.cuh"
#include "core/portable.h"

namespace sparsemla::gpu {

// Gives each row the same number of neighbouring threads, a power of two. The last CTA may have rows past the end.
class RowThreads {
 public:
  static constexpr int kCtaThreads = 128;

  explicit RowThreads(int threads) : shift_(std::countr_zero(static_cast<unsigned>(threads))) {}

  Grid grid(int32_t rows) const {
    return {.blocks = dim3(ceil_div(rows, kCtaThreads >> shift_)), .threads = kCtaThreads};
  }

  __device__ __forceinline__ int count() const { return 1 << shift_; }
  __device__ __forceinline__ int thread_in_row() const { return static_cast<int>(threadIdx.x) & (count() - 1); }
  __device__ __forceinline__ int32_t row() const {
    return static_cast<int32_t>(blockIdx.x * (kCtaThreads >> shift_) + (threadIdx.x >> shift_));
  }

 private:
  int shift_;
};

}  // namespace sparsemla::gpu
