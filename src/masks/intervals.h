// The masks that show each query one interval of keys. Results are logical indices, so `cache_start` is taken out.
#pragma once

#include <cstdint>

#include "core/batch_view.h"
#include "core/portable.h"

namespace sparsemla::masks {

inline constexpr int32_t kNoEnd = INT32_MAX;

SPARSEMLA_PORTABLE int32_t to_index(int64_t index) { return static_cast<int32_t>(clamp_to<int64_t>(index, 0, kNoEnd)); }

SPARSEMLA_PORTABLE Range causal_keys(const Token& query) { return {0, query.visible()}; }

SPARSEMLA_PORTABLE Range window_keys(const Token& query, int32_t window, bool causal) {
  return {to_index(int64_t{query.visible()} - window), causal ? query.visible() : kNoEnd};
}

SPARSEMLA_PORTABLE Range chunk_keys(const Token& query, int32_t cache_start, int32_t chunk) {
  // Reducing each term first keeps the division in 32 bits, which a GPU does inline.
  int64_t into_chunk = int64_t{query.position() % chunk} + cache_start % chunk;
  if (into_chunk < 0) into_chunk += chunk;
  if (into_chunk >= chunk) into_chunk -= chunk;
  const int64_t begin = query.position() - into_chunk;
  return {to_index(begin), to_index(begin + chunk)};
}

SPARSEMLA_PORTABLE Range unpadded_keys(int32_t cache_start, int32_t length) {
  return {0, to_index(int64_t{length} - cache_start)};
}

}  // namespace sparsemla::masks
