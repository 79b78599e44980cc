// Divides a ragged batch among CTAs that each take several tokens of one request, with no planning kernel.
#pragma once

#include <cstdint>

#include "core/batch_view.h"
#include "core/divisor.h"

namespace sparsemla::gpu {

// Consecutive rows of one request.
struct TokenTile {
  Request request;
  Range rows;

  SPARSEMLA_PORTABLE Token token(int32_t row) const { return {request, row - request.first_row}; }
};

// Cuts each request's part of `rows` into tiles. Request r's tiles are numbered from `r + its first row / tokens` on.
// That leaves them room, so a binary search of `row_offsets` finds a tile, and at most one number a request is unused.
struct TokenTiles {
  Range rows;
  Divisor tokens;

  // If not, tile t is simply the t-th row, even if that is padding.
  SPARSEMLA_PORTABLE bool folds() const { return tokens.value() > 1; }

  SPARSEMLA_PORTABLE int32_t count(const BatchView& batch) const {
    return folds() ? tokens.quotient(rows.size()) + batch.requests : rows.size();
  }

  // Only if it folds, and for a batch with a request.
  SPARSEMLA_PORTABLE TokenTile at(const BatchView& batch, int32_t number) const {
    int32_t low = 0;
    for (int32_t high = batch.requests; high - low > 1;) {
      const int32_t middle = low + (high - low) / 2;
      (first_number(batch, middle) <= number ? low : high) = middle;
    }
    const Request request = batch.request(low);
    const Range own = rows_of(request);
    const int32_t earlier = number - first_number(batch, low);
    if (earlier < 0 || own.empty() || earlier > tokens.quotient(own.size() - 1)) return {};
    const int32_t first = own.begin + earlier * tokens.value();
    return {request, {first, min_of(first + tokens.value(), own.end)}};
  }

  // Whether a tile has the row. None has a row outside all requests, and offsets that do not ascend may leave out more.
  SPARSEMLA_PORTABLE bool has(const BatchView& batch, int32_t row) const {
    if (!folds()) return true;
    const Request request = batch.token(row).request;
    if (!request.valid()) return false;
    const int32_t number = first_number(batch, request.index) + tokens.quotient(row - rows_of(request).begin);
    return at(batch, number).rows.contains(row);
  }

 private:
  SPARSEMLA_PORTABLE Range rows_of(const Request& request) const {
    return rows.intersect({request.first_row, request.first_row + request.new_tokens});
  }

  SPARSEMLA_PORTABLE int32_t first_number(const BatchView& batch, int32_t request) const {
    return request + tokens.quotient(clamp_to(batch.row_offsets[request], rows.begin, rows.end) - rows.begin);
  }
};

}  // namespace sparsemla::gpu
