// Where a row goes in a cache. One lane of a block's first warp, the planner, finds that out for all lanes of the row.
#pragma once

#include <cstddef>
#include <cstdint>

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

}  // namespace sparsemla::gpu::rowwise
