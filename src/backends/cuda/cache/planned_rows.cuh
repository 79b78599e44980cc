#pragma once

#include <bit>
#include <cstdint>

#include "backends/cuda/runtime/launch.cuh"
#include "core/portable.h"

namespace sparsemla::gpu::rowwise {

// A block of one planner warp, with a lane for each of the block's rows, and workers, of which each row has the same
// number, a power of two. The last block may have rows past the end.
class PlannedRows {
 public:
  static constexpr int kMostRows = kWarpSize;
  static constexpr int kMostWorkers = 128;
  static constexpr int kMostThreads = kWarpSize + kMostWorkers;

  explicit PlannedRows(int row_workers)
      : shift_(std::countr_zero(static_cast<unsigned>(row_workers))),
        block_rows_(min_of(kMostWorkers / row_workers, kMostRows)) {}

  Grid grid(int32_t rows) const {
    return {.blocks = dim3(ceil_div(rows, block_rows_)), .threads = kWarpSize + (block_rows_ << shift_)};
  }

  __device__ __forceinline__ static bool is_planner() { return threadIdx.x < kWarpSize; }
  __device__ __forceinline__ uint32_t block_rows() const { return block_rows_; }
  __device__ __forceinline__ int32_t row_at(uint32_t place) const {
    return static_cast<int32_t>(blockIdx.x * block_rows_ + place);
  }

  // Of a worker: its row's place in the block, and its own among the row's workers.
  __device__ __forceinline__ uint32_t place() const { return (threadIdx.x - kWarpSize) >> shift_; }
  __device__ __forceinline__ uint32_t member() const { return threadIdx.x & ((1U << shift_) - 1); }

 private:
  int shift_;
  int block_rows_;
};

}  // namespace sparsemla::gpu::rowwise
