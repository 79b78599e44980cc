// Where a row goes in a cache, and the shape of a CTA in which one warp finds that out for all the others.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "backends/cuda/runtime/launch.cuh"
#include "core/portable.h"
#include "formats/cache_view.h"

namespace sparsemla::gpu::rowwise {

struct alignas(16) Destination {
  std::byte* row;  // Null if there is no entry.
  std::byte* scales;

  __device__ __forceinline__ static Destination of(const CacheView& cache, Entry entry) {
    return entry.valid() ? Destination{cache.row(entry), cache.row_scales(entry)} : Destination{};
  }
};

// The compiler cannot tell where a pointer that has been through shared memory points, and would store more slowly.
__device__ __forceinline__ std::byte* in_global(std::byte* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// CacheView's look-ups in steps: the address is worked out early, and the load has time to arrive.
class EntryLookup {
 public:
  EntryLookup() = default;  // Of no entry.

  __device__ __forceinline__ EntryLookup(const CacheView& cache, int32_t request, int32_t index) {
    if (index < 0 || index >= cache.capacity()) return;
    source_ = cache.page_table + request * cache.table_stride + cache.page_size.quotient(index);
    row_ = cache.page_size.remainder(index);
  }

  __device__ __forceinline__ explicit EntryLookup(const int32_t* slot) : source_(slot), row_(kInSlot) {}

  __device__ __forceinline__ void load() { page_or_slot_ = source_ != nullptr ? __ldca(source_) : -1; }

  __device__ __forceinline__ Destination destination(const CacheView& cache) const {
    if (row_ == kInSlot) return Destination::of(cache, cache.slot_entry(page_or_slot_));
    return Destination::of(cache, cache.has_page(page_or_slot_) ? Entry{page_or_slot_, row_} : Entry{});
  }

 private:
  static constexpr int32_t kInSlot = -1;

  const int32_t* source_ = nullptr;
  int32_t row_ = 0;
  int32_t page_or_slot_ = -1;
};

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
