// From a key's index to its place in the cache, without a branch, so that the loads start as early as they can.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/params.h"
#include "backends/cuda/primitives/request_lookup.cuh"
#include "backends/cuda/ptx/cp_async.cuh"
#include "backends/cuda/ptx/memory.cuh"

namespace sparsemla::gpu::attention {

__device__ __forceinline__ int32_t guess_request(const Params& params, int32_t row) {
  return min(static_cast<int32_t>((static_cast<float>(row) + 0.5F) * params.requests_per_row),
             params.problem.batch.requests - 1);
}

// For a whole warp. It takes one trip to memory if the guess is right.
__device__ __forceinline__ Token token_of_row(const AttentionProblem& problem, int32_t row, int32_t guessed_request) {
  const BatchView& batch = problem.batch;
  const Token token = find_token_near(batch, row, guessed_request);
  return batch.given() ? token : problem.token(row);
}

__device__ __forceinline__ bool names_a_key(const KeysView& keys, const Request& request, int32_t index) {
  const int32_t slots = keys.cache.slots();
  const int32_t logical_limit = keys.index_limit(request);
  return (index >= 0) & (index < (keys.physical ? slots : logical_limit));
}

// The page is -1 unless `wanted`, which needs `names_a_key`. Otherwise it is as the table has it, and may not exist.
__device__ __forceinline__ Entry read_entry(const KeysView& keys, const Request& request, int32_t index, bool wanted) {
  const CacheView& cache = keys.cache;
  const int32_t safe_index = wanted ? index : 0;
  const int32_t column = cache.page_size.quotient(safe_index);
  const int32_t* page_id = cache.page_table + request.index * cache.table_stride + column;
  return {ptx::load_or(wanted & !keys.physical, page_id, wanted ? column : -1), cache.page_size.remainder(safe_index)};
}

}  // namespace sparsemla::gpu::attention
