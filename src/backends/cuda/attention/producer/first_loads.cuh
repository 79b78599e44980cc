// Four loads lie between an item and its first keys: its request, its length, its indices and their pages. Guessing
// that requests are alike, lists full and indices evenly spread lets a CTA fetch all of them at once.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/producer/key_lookup.cuh"

namespace sparsemla::gpu::attention {

// One word that a lane expects the producers to read for an item of an even partition, or null. The first lanes take
// single values, the next 32-byte sectors of the list, and the rest sectors of the page table.
__device__ __forceinline__ const int32_t* guess_first_load(const Params& params, const WorkItem& item, int lane) {
  constexpr int kSectorWords = 8;
  constexpr int kFirstListLane = 5;
  constexpr int kFirstTableLane = kFirstListLane + 16;
  const AttentionProblem& problem = params.problem;
  if (lane < 2) {
    const int32_t* lengths = lane == 0 ? problem.keys.lengths : problem.extra.lengths;
    return lengths != nullptr ? lengths + item.first_row : nullptr;
  }
  if (lane >= kFirstListLane && lane < kFirstTableLane) {
    const int32_t place = item.share.begin * params.usual_split_keys + (lane - kFirstListLane) * kSectorWords;
    const bool extra = place >= problem.keys.columns;
    const KeysView& keys = extra ? problem.extra : problem.keys;
    const int32_t column = extra ? place - problem.keys.columns : place;
    return column < keys.columns ? keys.indices.row(item.first_row) + column : nullptr;
  }
  if (!problem.batch.given() || problem.batch.requests == 0) return nullptr;
  const int32_t request = guess_request(params, item.first_row);
  if (lane < kFirstListLane)
    return lane == 2 ? problem.batch.cache_lengths + request : problem.batch.row_offsets + request + lane % 2;
  const CacheView& cache = problem.keys.cache;
  const int32_t column = item.share.begin * params.usual_split_pages + (lane - kFirstTableLane - 2) * kSectorWords;
  return column >= 0 && column < cache.table_width ? cache.page_table + request * cache.table_stride + column : nullptr;
}

}  // namespace sparsemla::gpu::attention
