// Finds the request that owns a row or a task. A kernel can do that before pdl_wait, while the batch may still change,
// and confirm the result afterwards with one more read. request_lookup.cuh has the look-ups that only a GPU can run.
#pragma once

#include <cstdint>

#include "core/batch_view.h"
#include "core/portable.h"

namespace sparsemla::gpu {

// A request's values as memory holds them, unchecked.
struct RequestWords {
  int32_t first_row = -1;
  int32_t end_row = 0;
  int32_t length = 0;

  SPARSEMLA_PORTABLE static RequestWords read(const BatchView& batch, int32_t index) {
    return {batch.row_offsets[index], batch.row_offsets[index + 1], batch.cache_lengths[index]};
  }

  SPARSEMLA_PORTABLE Request request(const BatchView& batch, int32_t index) const {
    return batch.request_from(index, first_row, end_row, length);
  }

  // Zero if all are equal. It has no branch, or nvcc 13.0 would delay the loads until the branch is decided.
  SPARSEMLA_PORTABLE int32_t differences(const RequestWords& other) const {
    return (first_row ^ other.first_row) | (end_row ^ other.end_row) | (length ^ other.length);
  }
};

struct Owner {
  int32_t index = 0;
  RequestWords words;
  bool proven = false;  // Whether these values alone show that the request is the owner.

  SPARSEMLA_PORTABLE Request request(const BatchView& batch) const { return words.request(batch, index); }

  SPARSEMLA_PORTABLE bool is_unchanged(const BatchView& batch) const {
    return (RequestWords::read(batch, index).differences(words) | static_cast<int32_t>(!proven)) == 0;
  }
};

// A request owns the items from `first_item(request, first_row)` up to the next request's first, and the last request
// owns all that follow. If `guess` is right this takes one round trip to memory, and otherwise a binary search. The
// batch must have a request.
template <class FirstItem>
SPARSEMLA_PORTABLE Owner find_owner(const BatchView& batch, int32_t item, int32_t guess, const FirstItem& first_item) {
  const auto consider = [&](int32_t request) {
    const RequestWords words = RequestWords::read(batch, request);
    const int32_t end = request + 1 == batch.requests ? INT32_MAX : first_item(request + 1, words.end_row);
    return Owner{request, words, first_item(request, words.first_row) <= item && item < end};
  };
  if (const Owner guessed = consider(min_of(guess, batch.requests - 1)); guessed.proven) return guessed;
  int32_t low = 0;
  for (int32_t high = batch.requests; high - low > 1;) {
    const int32_t middle = low + (high - low) / 2;
    (first_item(middle, batch.row_offsets[middle]) <= item ? low : high) = middle;
  }
  return consider(low);
}

}  // namespace sparsemla::gpu
