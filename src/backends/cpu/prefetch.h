#pragma once

#include <algorithm>
#include <cstddef>

#include "formats/cache_view.h"

namespace sparsemla::cpu {

// Starts to load `bytes` from memory. Pages and chosen keys are scattered, so the hardware cannot foresee them.
inline void prefetch(const void* address, int bytes) {
  constexpr int kCacheLine = 64;
  const auto* first = static_cast<const std::byte*>(address);
  for (int offset = 0; offset < bytes; offset += kCacheLine) {
    __builtin_prefetch(first + offset);
    asm volatile("");  // GCC deletes calls to a function that only prefetches.
  }
}

inline void prefetch_entry(const CacheView& cache, Entry entry) {
  const auto& [quantized, plain, scales, value_width] = cache.layout;
  const int bytes = std::max(quantized.offset + quantized.bytes(), plain.offset + plain.bytes());
  prefetch(cache.row(entry), bytes);
  if (scales.bytes > 0) prefetch(cache.row_scales(entry), scales.bytes);
}

}  // namespace sparsemla::cpu
