// Where a row of append goes, in EntryLookup's three steps.
#pragma once

#include <cstdint>

#include "backends/cuda/cache/addressing.cuh"
#include "backends/cuda/primitives/request_lookup.h"
#include "backends/problems/cache.h"

namespace sparsemla::gpu::cache {

// The request that owns a row. It first tries the one that would if all requests had equally many rows.
__device__ __forceinline__ Owner owner_of_row(const BatchView& batch, int32_t row, float requests_per_row) {
  if (batch.requests == 0) return {};
  const auto guess = static_cast<int32_t>((static_cast<float>(row) + 0.5F) * requests_per_row);
  return find_owner(batch, row, guess, [](int32_t, int32_t first_row) { return first_row; });
}

class AppendLookup {
 public:
  __device__ __forceinline__ AppendLookup(const AppendProblem& problem, const Token& token, int32_t row) : row_(row) {
    if (problem.batch.given() && token.is_padding()) return;
    entry_ = problem.slots.given() ? EntryLookup(problem.slots.low_word(row))
                                   : EntryLookup(problem.cache, token.request.index, token.position());
  }

  __device__ __forceinline__ void load(const AppendProblem& problem) {
    entry_.load();
    high_word_ = problem.slots.high_word(row_);
  }

  __device__ __forceinline__ Destination destination(const AppendProblem& problem) const {
    return high_word_ == 0 ? entry_.destination(problem.cache) : Destination{};
  }

 private:
  EntryLookup entry_;
  int32_t row_;
  int32_t high_word_ = 0;
};

}  // namespace sparsemla::gpu::cache
