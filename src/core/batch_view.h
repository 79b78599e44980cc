// The one place that turns a batch's device values, which may be anything, into positions that are safe to use.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace sparsemla {

struct Request {
  int32_t index = -1;  // -1 if the request's values make all its rows padding.
  int32_t first_row = 0;
  int32_t new_tokens = 0;  // S. Its rows may run past the end of the tensors.
  int32_t cached = 0;      // L. It is negative where lengths_include_new leaves leading rows as padding.

  SPARSEMLA_PORTABLE bool valid() const { return index >= 0; }
  SPARSEMLA_PORTABLE int32_t length() const { return cached + new_tokens; }
};

struct Token {
  Request request;
  int32_t index = 0;  // Among the request's new tokens.

  SPARSEMLA_PORTABLE int32_t row() const { return request.first_row + index; }
  SPARSEMLA_PORTABLE int32_t position() const { return request.cached + index; }
  SPARSEMLA_PORTABLE int32_t visible() const { return position() + 1; }
  SPARSEMLA_PORTABLE bool is_padding() const { return !request.valid() || position() < 0; }
};

struct BatchView {
  const int32_t* row_offsets = nullptr;
  const int32_t* cache_lengths = nullptr;
  const int32_t* cache_starts = nullptr;
  int32_t requests = 0;
  bool lengths_include_new = false;

  SPARSEMLA_PORTABLE bool given() const { return row_offsets != nullptr; }

  SPARSEMLA_PORTABLE Request request(int32_t index) const {
    return request_from(index, row_offsets[index], row_offsets[index + 1], cache_lengths[index]);
  }

  // For callers that have loaded the request's two offsets and its length themselves.
  SPARSEMLA_PORTABLE Request request_from(int32_t index, int32_t first_row, int32_t end_row, int32_t length) const {
    if (first_row < 0 || end_row < first_row || length < 0) return {};
    const int32_t new_tokens = end_row - first_row;
    if (lengths_include_new) return {index, first_row, new_tokens, length - new_tokens};
    if (length > INT32_MAX - new_tokens) return {};
    return {index, first_row, new_tokens, length};
  }

  SPARSEMLA_PORTABLE static Token token_in(const Request& request, int32_t row) {
    const int32_t index = row - request.first_row;
    return index >= 0 && index < request.new_tokens ? Token{request, index} : Token{};
  }

  SPARSEMLA_PORTABLE Token token(int32_t row) const {
    if (requests == 0) return {};
    int32_t low = 0;
    for (int32_t high = requests; high - low > 1;) {
      const int32_t middle = low + (high - low) / 2;
      (row_offsets[middle] <= row ? low : high) = middle;
    }
    return token_in(request(low), row);
  }

  SPARSEMLA_PORTABLE int32_t cache_start(const Request& request) const {
    return cache_starts != nullptr ? cache_starts[request.index] : 0;
  }
};

}  // namespace sparsemla
