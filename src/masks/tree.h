// The mask of tree-shaped speculative decoding.
#pragma once

#include <cstdint>

#include "core/batch_view.h"
#include "core/portable.h"

namespace sparsemla::masks {

// A request with more new tokens than this is causal.
inline constexpr int32_t kMaxTreeTokens = 64;

// Bit t is set if new token t is the query or one of its ancestors. The request has at most kMaxTreeTokens.
SPARSEMLA_PORTABLE uint64_t tree_lineage(const Token& query, const int32_t* parents) {
  uint64_t lineage = 0;
  for (int32_t token = query.index;;) {
    lineage |= uint64_t{1} << token;
    const int32_t parent = parents[query.request.first_row + token];
    if (parent < 0 || parent >= token) return lineage;
    token = parent;
  }
}

}  // namespace sparsemla::masks
