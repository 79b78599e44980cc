// The index arithmetic of pools.
#pragma once

#include <cstdint>

#include "core/batch_view.h"
#include "core/portable.h"

namespace sparsemla {

// The positions that a pool covers; none for an id that is negative or whose positions leave the int32 range.
SPARSEMLA_PORTABLE Range pool_positions(int32_t id, int32_t kpool) {
  if (id < 0 || (int64_t{id} + 1) * kpool > INT32_MAX) return {};
  return {id * kpool, (id + 1) * kpool};
}

// The visible positions after the last complete pool.
SPARSEMLA_PORTABLE Range tail_positions(const Token& token, int32_t kpool) {
  if (token.is_padding()) return {};
  return {token.visible() - token.visible() % kpool, token.visible()};
}

// The positions of a request's new tokens that are not padding and lie within tensors of `rows` rows.
SPARSEMLA_PORTABLE Range new_positions(const Request& request, int32_t rows) {
  if (!request.valid()) return {};
  const int32_t present = clamp_to(rows - request.first_row, 0, request.new_tokens);
  return {max_of(request.cached, 0), max_of(request.cached + present, 0)};
}

}  // namespace sparsemla
