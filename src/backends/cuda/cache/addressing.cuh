// Where a row goes in a cache, and the shape of a CTA in which one warp finds that out for all the others.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "backends/cuda/runtime/launch.cuh"
#include "core/portable.h"
#include "formats/cache_view.h"

namespace sparsemla::gpu::cache {

struct alignas(16) Destination {
  std::byte* row;  // Null if there is no entry.
  std::byte* scales;

  __device__ __forceinline__ static Destination of(const CacheView& cache, Entry entry) {
    return entry.valid() ? Destination{cache.row(entry), cache.row_scales(entry)} : Destination{};
  }
};

// nvcc 13.0 loses the address space of a pointer that has been through shared memory, and would use generic loads and
// stores.
__device__ __forceinline__ std::byte* in_global(std::byte* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// CacheView's page look-up in three steps. The constructor computes an address and may run before pdl_wait, `load`
// issues the load, and only `destination` waits for it.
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

// A CTA of one address warp and up to four warps of workers. The address warp has a lane for each of the CTA's rows,
// which finds the row's Destination. The workers load, convert and store; each row has the same number of them, a power
// of two. The last CTA may have rows past the end.
class CtaRows {
 public:
  static constexpr int kMaxCtaRows = kWarpSize;
  static constexpr int kMaxWorkers = 128;
  static constexpr int kMaxThreads = kWarpSize + kMaxWorkers;

  explicit CtaRows(int row_workers)
      : shift_(std::countr_zero(static_cast<unsigned>(row_workers))),
        cta_rows_(min_of(kMaxWorkers / row_workers, kMaxCtaRows)) {}

  Grid grid(int32_t rows) const {
    return {.blocks = dim3(ceil_div(rows, cta_rows_)), .threads = kWarpSize + (cta_rows_ << shift_)};
  }

  __device__ __forceinline__ static bool is_address_warp() { return threadIdx.x < kWarpSize; }
  __device__ __forceinline__ uint32_t cta_rows() const { return cta_rows_; }
  __device__ __forceinline__ int32_t row_at(uint32_t local_row) const {
    return static_cast<int32_t>(blockIdx.x * cta_rows_ + local_row);
  }

  // For a worker: the index of its row in the CTA, and its own among the row's workers.
  __device__ __forceinline__ uint32_t local_row() const { return (threadIdx.x - kWarpSize) >> shift_; }
  __device__ __forceinline__ uint32_t thread_in_row() const { return threadIdx.x & ((1U << shift_) - 1); }

 private:
  int shift_;
  int cta_rows_;
};

}  // namespace sparsemla::gpu::cache
