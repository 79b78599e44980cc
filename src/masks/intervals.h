// The masks that show each query one interval of positions. These count from the cache's first entry.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "core/portable.h"

namespace sparsemla::masks {

inline constexpr int32_t kNoEnd = INT32_MAX;

SPARSEMLA_PORTABLE Range causal_keys(int32_t position) { return {0, position + 1}; }

SPARSEMLA_PORTABLE Range window_keys(int32_t position, int32_t window, bool causal) {
  return {max_of(position + 1 - window, 0), causal ? position + 1 : kNoEnd};
}

SPARSEMLA_PORTABLE Range chunk_keys(int32_t position, int32_t cache_start, const Divisor& chunk) {
  // Reducing each term first keeps all this in 32 bits, where a GPU needs few registers for it.
  const int32_t size = chunk.value();
  const int32_t start = cache_start < 0 ? size - 1 - chunk.remainder(~cache_start) : chunk.remainder(cache_start);
  const int32_t past_next = chunk.remainder(position) - (size - start);
  const int32_t begin = position - (past_next < 0 ? past_next + size : past_next);
  return {max_of(begin, 0), min_of(begin, kNoEnd - size) + size};
}

SPARSEMLA_PORTABLE Range unpadded_keys(int32_t cache_start, int32_t length) {
  return {0, static_cast<int32_t>(clamp_to<int64_t>(int64_t{length} - cache_start, 0, kNoEnd))};
}

}  // namespace sparsemla::masks
